"""One job's view, and what can be done there."""

import re
import signal

import pytest
from playwright.sync_api import expect

from asyncrunner.model.outcome import IN_WORDS
from tests.dashboard.board import button, fact, held, until_file
from tests.support.helpers import hold_memory, write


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


def test_a_waiting_job_shows_why_what_it_asks_for_and_what_it_comes_after(board):
    board.submit(held("index"), {"name": "in-line", "memory": "100M", "cores": 1})
    tasks = [{"name": f"s{n}", "tool": "align", "array": "samples", "after": ["index"]} for n in (1, 2)]
    board.submit(*tasks, {"name": "merge", "after": ["index", "ended:tool:align", "samples"]})
    page = board.open(job="in-line")
    expect(fact(page, "reason")).to_have_text("waiting for its turn on backend here")
    expect(fact(page, "asks for")).to_have_text("cores 1, memory 100M")
    expect(page.locator("#job-after")).to_be_hidden()

    page.goto(f"{board.url}/#job=merge")
    rows = page.locator("#after li")
    expect(rows).to_have_text(
        ["indexmust succeedrunning", "tool alignmust end2 waiting", "array samplesmust succeed2 waitings1s2"]
    )
    rows.get_by_role("link", name="s2").click()
    expect(rows).to_have_text(["indexmust succeedrunning"])
    write("release", "")
    expect(rows).to_have_text(["indexmust succeedsucceeded"])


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


def test_it_says_that_nothing_was_done_to_a_job_that_has_changed(board):
    board.submit({"name": "j", "command": f"{until_file('go$ASYNCRUNNER_ATTEMPT')}; false"})
    page = board.open(job="j")
    dialog = page.get_by_role("dialog")
    button(page, "Cancel job…").click()
    write("go1", "")
    board.wait_until("j", "failed")
    button(page, "Cancel the job").click()
    expect(dialog).to_contain_text("Nothing was done: the job has failed.")
    button(page, "Close").click()

    button(page, "Retry…").click()
    page.get_by_label("Memory").fill("2G")
    board.call("retry", {"names": ["j"]})
    board.wait_until("j", "running")
    button(page, "Retry").click()
    expect(dialog).to_contain_text("Nothing was done: the job is now running.")
    expect(page.get_by_label("Memory")).to_have_value("2G")


def test_a_cancel_that_has_left_offers_no_way_back(board):
    board.submit(held("long"))
    page = board.open(job="long")
    expect(page.locator("#job-state")).to_have_text("running")
    button(page, "Cancel job…").click()
    board.process.send_signal(signal.SIGSTOP)
    button(page, "Cancel the job").click()
    expect(button(page, "Cancelling…")).to_be_disabled()
    expect(button(page, "Keep it")).to_be_hidden()
    expect(page.get_by_role("dialog")).to_contain_text("Closing this does not stop it")
    button(page, "Close").click()
    button(page, "Cancel job…").click()
    expect(button(page, "Cancelling…")).to_be_visible()
    board.process.send_signal(signal.SIGCONT)
    expect(page.locator("#job-state")).to_have_text("cancelled")
    expect(page.get_by_role("dialog")).to_be_hidden()
