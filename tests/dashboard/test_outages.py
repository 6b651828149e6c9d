"""When the sidecar or a backend is away."""

import asyncio
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from playwright.sync_api import expect

from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.transport.ssh import needs_person
from tests.dashboard.board import button, fact, held, names, opened, serving
from tests.support.helpers import write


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


def test_the_report_catches_up_after_a_restart(board):
    board.expects_refusals = True
    board.submit(held("j", after="false") | {"tool": "qc"})
    board.wait_until("j", "running")
    page = board.open(view="report")
    failed = page.locator('#tools [data-title="Failed"]')
    expect(failed).to_have_text("0")
    board.process.kill()
    board.process.wait()
    expect(page.locator("#connection")).to_have_text("Offline")
    write("release", "")
    with serving(urlsplit(board.url).netloc):
        expect(failed).to_have_text("1")


def test_a_backend_that_does_not_answer_is_shown_and_its_job_can_be_cancelled(browser):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # and nothing listens
        ssh = {"host": "127.0.0.1", "port": closed.getsockname()[1]}
        with opened(browser, {"type": "slurm", "ssh": ssh}) as board:
            board.submit({"name": "j"})
            page = board.open()
            expect(page.locator("#backends li")).to_have_text(re.compile("herenot answering.*cannot connect"))
            expect(page.locator("#connection")).to_have_text("Live")
            names(page).get_by_role("link").click()
            expect(fact(page, "trouble")).to_contain_text("backend here does not answer: cannot connect")
            button(page, "Cancel job…").click()
            button(page, "Cancel the job").click()
            expect(page.locator("#job-state")).to_have_text("cancelled")


def test_a_bad_node_is_shown(board):
    def with_a_bad_node(route):
        status = route.fetch().json()
        status["backends"][0]["bad_nodes"] = [{"name": "<b>n7", "since": 0, "until": 3600, "failed_jobs": 5}]
        route.fulfill(json=status)

    board.page.route(re.compile("/v1/status"), with_a_bad_node)
    expect(board.open().locator("#backends li")).to_contain_text(re.compile("Avoiding node <b>n7 until.*5 jobs failed"))


def test_a_backend_that_needs_a_login_says_how(browser):
    host = SshSettings(host="login.invalid")
    with ThreadPoolExecutor() as thread:  # Playwright has this one's event loop
        credentials = thread.submit(asyncio.run, needs_person.credentials_at_hand(host)).result()
    needs_person.write(host, "it asks for a code", True, credentials)  # as a login that is then cut does
    with opened(browser, {"type": "slurm", "ssh": "login.invalid"}) as board:
        board.submit({"name": "j"})
        words = "hereneeds a login.*log in again with `asyncrunner login --state .* here`"
        expect(board.open().locator("#backends li")).to_have_text(re.compile(words))
