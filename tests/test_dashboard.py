"""The dashboard in headless Chromium, against the real sidecar."""

import json
import re
import shutil
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from asyncrunner.cli.text import printable
from asyncrunner.model.outcome import IN_WORDS
from tests.support.helpers import PATIENCE_S, hold_memory, sidecar, write

TOKEN = "a-token-for-the-dashboard"
PAGE_SIZE = 50
HOSTILE = "<img src=x onerror=window.ran=1><script>window.ran=1</script>\x1b[31m\x07\u202e &amp; \"'/?#%2F+"
# Bounded, so that no job outlives a test that fails.
UNTIL_RELEASED = 'for _ in $(seq 2400); do [ -e "$RELEASE" ] && break; sleep 0.1; done'


@pytest.fixture(scope="module")
def browser():
    """Not for the whole run: Playwright keeps an event loop running, under which asyncio.run fails."""
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        pytest.skip("!!! THE DASHBOARD WAS NOT TESTED: there is no Chromium on PATH !!!")
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])
        yield browser
        browser.close()


@contextmanager
def serving(listen="127.0.0.1:0"):
    write("asyncrunner.yaml", "backends: {here: {type: local, max_active: 1}}")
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
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
        body = json.dumps([{"command": "true", **job} for job in jobs]).encode()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(urllib.request.Request(f"{self.url}/v1/jobs", body, headers)).close()

    def queries(self, path):
        return [parse_qs(url.query) for url in map(urlsplit, self.requests) if url.path == path]


@pytest.fixture
def board(browser):
    """Each test also checks that the page stays on its origin and logs no error."""
    with serving() as process, browser.new_context() as context:
        board = Dashboard(context.new_page(), process)
        yield board
        write("release", "")
    assert all(url.startswith(f"{board.url}/") and TOKEN not in url for url in board.requests)
    assert not [each for each in board.errors if not (board.expects_refusals and "Failed to load resource" in each)]


def held(name, before="true", after="true"):
    """A job that runs until there is a file `release`."""
    command = f"{before}; {UNTIL_RELEASED}; {after}"
    return {"name": name, "command": command, "env": {"RELEASE": str(Path("release").absolute())}}


def names(page):
    return page.locator("#jobs td.name")


def count_of(page, state):
    return page.locator(f".tile.is-{state} strong")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_it_asks_for_the_token_and_keeps_it_for_the_tab(board):
    board.expects_refusals = True
    page = board.page
    page.goto(board.url)
    expect(page.get_by_label("Token")).to_be_focused()
    expect(page.locator("#token-error")).to_be_hidden()
    page.get_by_label("Token").fill("wrong, and not Latin-1: 日本")
    page.keyboard.press("Enter")
    expect(page.locator("#token-error")).to_have_text("The sidecar refused that token.")
    expect(page.locator("#overview")).to_be_hidden()

    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.get_by_text("There are no jobs yet")).to_be_visible()
    page.reload()
    expect(page.get_by_text("There are no jobs yet")).to_be_visible()
    assert TOKEN not in page.url
    assert page.context.storage_state() == {"cookies": [], "origins": []}


def test_it_follows_changes_and_keeps_focus_and_selection(board):
    board.submit(held("first"))
    page = board.open()
    expect(page.locator("#jobs .badge")).to_have_text(["running"])
    expect(page.locator("#backends li")).to_have_text(["hereanswering"])
    first = page.get_by_role("link", name="first")
    first.focus()
    first.evaluate("link => getSelection().setBaseAndExtent(link.firstChild, 1, link.firstChild, 4)")

    board.submit({"name": "second", "tool": "sorter", "command": "exit 3"})
    write("release", "")
    expect(page.locator("#jobs .badge")).to_have_text(["failed", "succeeded"])
    expect(count_of(page, "failed")).to_have_text("1")
    expect(page.locator("#chart rect.cause-error")).to_have_count(1)
    expect(page.locator("#legend .swatch")).to_have_text(["error 1"])
    expect(first).to_be_focused()
    assert page.evaluate("getSelection().toString()") == "irs"

    page.get_by_role("link", name="7d").click()
    expect(page.get_by_role("img", name="1 failed attempt in the last 7 days")).to_be_visible()
    assert not board.queries("/v1/report")
    page.get_by_role("link", name="Tools").click()
    expect(page.locator("#tools tr", has_text="sorter")).to_contain_text("error 1")
    assert len(board.queries("/v1/report")) == 1


def test_many_jobs_are_fetched_and_drawn_a_page_at_a_time(board):
    many = [{"name": f"job-{n:04}", "tool": "odd" if n % 2 else "even"} for n in range(1000)]
    newest_first = [job["name"] for job in reversed(many)]
    board.submit(held("blocker"))
    page = board.open()
    expect(count_of(page, "running")).to_have_text("1")
    board.submit(*many)
    expect(count_of(page, "waiting")).to_have_text("1,000")
    expect(names(page)).to_have_text(newest_first[:PAGE_SIZE])
    assert not any("cursor" in query for query in board.queries("/v1/jobs"))

    page.get_by_role("link", name="Older").click()
    expect(names(page)).to_have_text(newest_first[PAGE_SIZE : 2 * PAGE_SIZE])
    page.get_by_role("link", name="job-0900").click()
    expect(page.locator("#job-state")).to_have_text("waiting")
    page.go_back()
    expect(page.get_by_role("link", name="job-0900")).to_be_focused()
    expect(page.get_by_role("link", name="job-0900")).to_be_in_viewport()
    page.get_by_role("link", name="Newer").click()
    expect(names(page)).to_have_text(newest_first[:PAGE_SIZE])

    page.get_by_role("searchbox").fill("JOB-012")
    expect(names(page)).to_have_text([f"job-012{n}" for n in range(9, -1, -1)])
    page.get_by_role("link", name="odd").first.click()
    expect(names(page)).to_have_count(5)
    page.reload()
    expect(names(page)).to_have_text([f"job-012{n}" for n in (9, 7, 5, 3, 1)])
    expect(page.get_by_role("searchbox")).to_have_value("JOB-012")

    count_of(page, "running").click()
    page.get_by_role("link", name="Show all").click()
    expect(names(page)).to_have_count(PAGE_SIZE)
    count_of(page, "running").click()
    expect(names(page)).to_have_text(["blocker"])
    assert all(query["limit"] == [str(PAGE_SIZE)] for query in board.queries("/v1/jobs"))
    board.process.kill()  # or the release would start the thousand


def test_a_search_that_was_superseded_is_dropped(board):
    board.submit({"name": "slow"}, {"name": "quick"})
    page = board.open()
    unanswered = []
    page.route(re.compile("search=slow"), lambda route: unanswered.append(route))
    with page.expect_request(re.compile("search=slow")):
        page.get_by_role("searchbox").fill("slow")
    with page.expect_event("requestfailed", lambda request: "search=slow" in request.url):
        page.get_by_role("searchbox").fill("quick")
    expect(names(page)).to_have_text(["quick"])
    for route in unanswered:
        route.abort()


def test_attempts_are_shown_with_their_evidence(board):
    command = f'echo "try $ASYNCRUNNER_ATTEMPT" >&2; [ "$ASYNCRUNNER_ATTEMPT" = 2 ] || {hold_memory(200, 60)}; echo out'
    board.submit({"name": "grows", "command": command, "memory": "64M", "env": {"KEY": "hunter2"}})
    page = board.open(job="grows")
    expect(page.locator(".lane .swatch")).to_have_text(["memory", "succeeded"])
    first, second = page.locator(".stories > li").all()
    expect(first.get_by_role("heading")).to_contain_text("Attempt 1 ran out of memory")
    expect(first.locator(".evidence").first).to_contain_text("64M")
    expect(first.locator(".memory")).to_have_text(re.compile(r"request64Mpeakat least \d+M"))
    expect(first).to_contain_text("memory_limit_reached and failures <= 3")
    expect(first).to_contain_text("try again: memory 64M → 128M")
    requests = [each.locator(".memory .request").bounding_box()["width"] for each in (first, second)]
    assert requests[1] == pytest.approx(2 * requests[0], abs=2)
    earlier, later = (each.bounding_box() for each in page.locator(".lane .running").all())
    assert earlier["x"] < later["x"]

    expect(page.locator("#log")).to_have_text("try 2")
    page.get_by_label("Attempt", exact=True).select_option("1")
    expect(page.locator("#log")).to_contain_text("try 1")
    page.get_by_label("Attempt", exact=True).select_option("2")
    page.get_by_label("Stream").select_option("stdout")
    expect(page.locator("#log")).to_have_text("out")
    expect(page.locator("#job-facts")).to_contain_text("KEY")
    assert "hunter2" not in page.content()

    in_words = page.evaluate("import('./static/format.js').then(module => module.CAUSE_IN_WORDS)")
    assert in_words == IN_WORDS


def test_a_log_is_followed_and_says_when_it_is_cut(board):
    board.submit(held("talks", "echo early >&2", "seq 100000 >&2; seq 3000000"))
    page = board.open(job="talks")
    expect(page.locator("#log")).to_have_text("early")
    write("release", "")
    expect(page.locator("#job-state")).to_have_text("succeeded")
    expect(page.locator("#log")).to_contain_text("99999 100000")
    expect(page.locator("#log-note")).to_contain_text("its last 100,000 characters")
    assert len(page.locator("#log").text_content()) == 100_000
    page.get_by_label("Stream").select_option("stdout")
    expect(page.locator("#log-note")).to_contain_text("only the first 16 MiB were read")


def test_cancel_asks_first_and_retry_shows_a_refusal(board):
    board.expects_refusals = True
    board.submit(held("long"))
    page = board.open(job="long")
    expect(page.locator("#job-state")).to_have_text("running")
    expect(button(page, "Retry…")).to_be_hidden()
    button(page, "Cancel job…").click()
    button(page, "Keep it").click()
    button(page, "Cancel job…").click()
    assert not board.queries("/v1/cancel")
    button(page, "Cancel the job").click()
    expect(page.locator("#job-state")).to_have_text("cancelled")

    write("release", "")
    button(page, "Retry…").click()
    page.get_by_label("Memory").fill("lots")
    button(page, "Retry").click()
    expect(page.get_by_role("dialog")).to_contain_text("'lots' is not a size")
    page.get_by_label("Memory").fill("1.5G")
    page.get_by_label("Walltime").fill("90m")
    page.keyboard.press("Enter")
    expect(page.locator("#job-state")).to_have_text("succeeded")
    expect(page.locator(".stories > li").last).to_contain_text("memory 1.5G, walltime 1h30m")


def test_hostile_text_is_shown_as_text(board):
    shown = printable(HOSTILE)
    command = ["sh", "-c", 'printf "%s\\n" "$0" >&2; exit 1', HOSTILE]
    board.submit({"name": ".."}, {"name": HOSTILE, "tool": HOSTILE, "command": command, "labels": {HOSTILE: HOSTILE}})
    page = board.open()
    expect(page.locator("#jobs .badge")).to_have_text(["failed", "succeeded"])
    expect(names(page)).to_have_text([shown, ".."])
    page.locator("#jobs td.tool a").click()
    expect(names(page)).to_have_text([shown])
    page.get_by_role("link", name="Tools").click()
    expect(page.locator("#tools a")).to_have_text(shown)
    page.go_back()

    names(page).get_by_role("link").click()
    expect(page.locator("#job-name")).to_have_text(shown)
    expect(page.locator("#job-facts pre")).to_contain_text(printable(HOSTILE.partition("'")[0]))
    expect(page.locator("#log")).to_have_text(shown)
    button(page, "Retry…").click()
    expect(page.get_by_role("dialog")).to_contain_text("<script>window.ran=1</script>")
    # The views that were left are still in the document.
    expect(page.locator("main img, dialog img, body script")).to_have_count(0)
    assert not re.search("[\x1b\x07\u202e]", page.title() + page.locator("body").text_content())
    assert page.evaluate("window.ran") is None

    page.goto(f"{board.url}/#job=..")
    expect(page.locator("#job-state")).to_have_text("succeeded")
    expect(page.locator("#log-note")).to_contain_text("asyncrunner logs")


def test_it_fits_the_colour_scheme_and_a_phone(board):
    board.submit({"name": "long-" * 100, "command": f"true {'x' * 500}"})
    page = board.open()
    colours = "(({color, backgroundColor}) => [color, backgroundColor])(getComputedStyle(document.body))"
    brightness = {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        brightness[scheme] = [sum(map(int, re.findall(r"\d+", each))) for each in page.evaluate(colours)]
    assert brightness["light"][0] < brightness["light"][1]
    assert brightness["dark"][0] > brightness["dark"][1]

    page.set_viewport_size({"width": 360, "height": 700})
    for link, proof in (("#jobs td.name a", ".stories"), ("#views a >> nth=1", "#tools table"), (".brand", "#jobs td")):
        page.locator(link).click()
        expect(page.locator(proof).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_it_works_under_a_prefix_and_shows_a_backend_in_trouble(board):
    troubled = {"name": "hpc", "problem": "sbatch is not installed", "since": 1e9, "needs_repair": True}

    def proxy(route):
        response = route.fetch(url=route.request.url.replace("/runner/", "/"))
        if route.request.url.endswith("/status"):
            route.fulfill(json=response.json() | {"backends": [troubled]})
        else:
            route.fulfill(response=response)

    board.page.route("**/runner/**", proxy)
    page = board.open(prefix="/runner")
    expect(page.locator("#backends li")).to_have_text(re.compile("hpcneeds repair.*sbatch is not installed"))
    expect(page.get_by_text("There are no jobs yet")).to_be_visible()
    assert all(url.startswith(f"{board.url}/runner/") for url in board.requests)
    board.expects_refusals = True  # a poll may yet get past the proxy
    page.unroute_all(behavior="ignoreErrors")


def test_it_says_when_the_sidecar_is_away_and_recovers(board):
    board.expects_refusals = True
    board.submit({"name": "before"})
    page = board.open()
    expect(page.locator("#jobs .badge")).to_have_text(["succeeded"])
    board.process.kill()
    board.process.wait()
    expect(page.locator("#outage")).to_contain_text("The sidecar does not answer")
    expect(names(page)).to_have_text(["before"])

    with serving(urlsplit(board.url).netloc):
        board.submit({"name": "after"})
        expect(page.locator("#jobs .badge")).to_have_text(["succeeded", "succeeded"])
        expect(page.locator("#outage")).to_be_hidden()
        expect(page.locator("#connection")).to_have_text("Live")
