"""Driving the dashboard in headless Chromium, against the real sidecar."""

import json
import urllib.request
from contextlib import contextmanager
from urllib.parse import parse_qs, urlencode, urlsplit

from tests.support.helpers import PATIENCE_S, sidecar, wait_for, write

TOKEN = "a-token-for-the-dashboard"
ONE_AT_A_TIME = {"type": "local", "max_active": 1}


@contextmanager
def serving(listen="127.0.0.1:0", backend=ONE_AT_A_TIME):
    write("asyncrunner.yaml", json.dumps({"backends": {"here": backend}}))
    with sidecar("--listen", listen, "--token-file", write("token", TOKEN)) as process:
        yield process


class Dashboard:
    def __init__(self, page, process):
        self.page, self.process, self.url = page, process, process.url
        self.requests, self.errors = [], []
        self.expects_refusals = False
        page.set_default_timeout(PATIENCE_S * 1000)
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        page.on("pageerror", lambda error: self.errors.append(str(error)))

    def open(self, prefix="", **route):
        self.page.add_init_script(f"sessionStorage['asyncrunner token for {prefix}/'] = '{TOKEN}'")
        self.page.goto(f"{self.url}{prefix}/#{urlencode(route)}")
        return self.page

    def submit(self, *jobs):
        """Returns their names."""
        return [job["name"] for job in self.call("jobs", [{"command": "true", **job} for job in jobs])["jobs"]]

    def wait_until(self, name, state):
        wait_for(lambda: self.call(f"jobs/{name}")["state"] == state, pause=0.1)

    def call(self, path, body=None):
        """As someone else would, behind the page's back."""
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(urllib.request.Request(f"{self.url}/v1/{path}", data, headers)) as response:
            return json.load(response)

    def queries(self, path):
        return [parse_qs(url.query) for url in map(urlsplit, self.requests) if url.path == path]


@contextmanager
def opened(browser, backend=ONE_AT_A_TIME, **browser_settings):
    """It also checks that the page stays on its origin and logs no error."""
    with serving(backend=backend) as process, browser.new_context(**browser_settings) as context:
        board = Dashboard(context.new_page(), process)
        try:
            yield board
        finally:
            write("release", "")
    assert all(url.startswith(f"{board.url}/") and TOKEN not in url for url in board.requests)
    assert not [each for each in board.errors if not (board.expects_refusals and "Failed to load resource" in each)]


def until_file(name):
    """A line of shell. `release` ends every wait, and there is a bound too, so that no job outlives its test."""
    return f"for _ in $(seq 2400); do [ -e {name} -o -e release ] && break; sleep 0.1; done"


def held(name, before="true", after="true"):
    """A job that runs until there is a file `release`."""
    return {"name": name, "command": f"{before}; {until_file('release')}; {after}"}


def names(page):
    return page.locator("#jobs td.name")


def count_of(page, state):
    return page.locator(f".tile.is-{state} strong")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def fact(page, label):
    return page.locator(f'#job-facts [data-key="{label}"] dd')
