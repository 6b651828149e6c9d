"""What the overview and the report tell of a whole run."""

import re
from datetime import datetime, timedelta
from urllib.parse import parse_qs, urlsplit
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from tests.dashboard.board import button, count_of, fact, held, names, opened, until_file
from tests.support.helpers import hold_memory, write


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


def test_progress_has_the_time_left_once_a_job_of_the_tool_has_succeeded(board):
    first = {"name": "first", "tool": "qc", "command": until_file("go")}
    board.submit(first, held("second") | {"tool": "qc"}, {"name": "last", "tool": "qc", "after": ["second"]})
    page = board.open()
    expect(page.locator("#progress .headline strong")).to_have_text("0 of 3 jobs ended")
    expect(page.locator("#time-left")).to_have_text("No estimate of the time left yet")
    expect(page.locator("#reasons")).to_contain_text(re.compile("1 waiting for .*second"))
    write("go", "")
    expect(page.locator("#time-left")).to_have_text(re.compile(r"About \d.* left"))
    expect(page.locator("#progress tr", has_text="qc")).to_contain_text("1 of 3")
    write("release", "")
    expect(page.locator("#progress .headline")).to_have_text("3 of 3 jobs endedNothing is left to run")


def test_failures_are_grouped_and_a_group_is_retried(board):
    samples = [f"S{n:03}" for n in range(7)]
    missing = board.submit(*({"command": f"cat in/{sample}.fq"} for sample in samples))
    board.submit({"name": "corrupt", "command": "echo 'gzip: unexpected end of file' >&2; exit 1"})
    page = board.open()
    groups = page.locator("#groups li")
    expect(groups.locator("strong")).to_have_text(["7", "1"])
    expect(groups.locator("code")).to_contain_text(["cat: in/*.fq: No such file", "gzip: unexpected end of file"])
    button(page, "1 more job").click()
    expect(groups.first.get_by_role("link")).to_have_text(samples)
    expect(names(page)).to_have_text(["corrupt", *reversed(samples)])
    groups.get_by_role("link", name="S002").click()
    expect(page.locator("#job-name")).to_have_text("S002")
    expect(fact(page, "name")).to_have_text(missing[2])
    page.go_back()

    for sample in samples:
        write(f"in/{sample}.fq", "")
    groups.first.get_by_role("button", name="Retry…").click()
    board.call("retry", {"names": missing[:1]})
    page.get_by_label("Memory").fill("300M")
    button(page, "Retry").click()
    expect(page.get_by_role("dialog")).to_contain_text("Retried 6 of 7. 1 had changed meanwhile.")
    button(page, "Close").click()
    expect(count_of(page, "succeeded")).to_have_text("7")
    expect(groups.locator("code")).to_have_text(["gzip: unexpected end of file"])
    assert [each["memory_mb"] for each in board.call(f"jobs/{missing[1]}")["attempts"]] == [None, 300]
    assert len(board.call("jobs/corrupt")["attempts"]) == 1


def test_a_tool_has_its_own_counts_failures_and_peaks(board):
    command = f'if [ "$ASYNCRUNNER_ATTEMPT" = 1 ]; then {hold_memory(200, 60)}; else {hold_memory(30, 1)}; fi'
    board.submit({"name": "grows", "tool": "asm", "command": command, "memory": "64M"}, {"command": "false"}, {})
    page = board.open()
    expect(count_of(page, "succeeded")).to_have_text("2")
    expect(page.locator("#groups li")).to_have_count(1)
    page.get_by_role("link", name="Tools").click()
    page.locator("#tools").get_by_role("link", name="asm").click()
    expect(count_of(page, "succeeded")).to_have_text("1")
    expect(count_of(page, "failed")).to_have_text("0")
    expect(page.locator("#failures")).to_be_hidden()

    titles = ["grows, attempt 1: ran out, asked for 64M", re.compile("grows, attempt 2: .*, asked for 128M")]
    expect(page.locator("#peaks title")).to_have_text(titles)
    heights = page.locator("#peaks rect").evaluate_all("bars => bars.map(bar => bar.height.baseVal.value)")
    request, ran_out, doubled, *peak = heights  # a short attempt's peak may go unmeasured
    assert ran_out >= request == pytest.approx(doubled / 2)
    assert all(each < doubled for each in peak)
    page.locator("#scope a").click()
    expect(count_of(page, "failed")).to_have_text("1")
    expect(page.locator("#peaks")).to_be_hidden()


def test_day_bars_begin_at_the_user_s_midnight(browser):
    zone = "Asia/Kathmandu"  # 5:45 ahead of UTC
    midnight = datetime.now(ZoneInfo(zone)).replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(days=2)

    def answer(route):
        step = int(parse_qs(urlsplit(route.request.url).query)["step"][0])
        counts = {-60: 1, 60: 3, 86_000: 1}  # by the seconds since that midnight
        periods = [((midnight.timestamp() + at) // step * step, count) for at, count in counts.items()]
        route.fulfill(json={"failures": [{"start": at, "cause": "cancelled", "count": n} for at, n in periods]})

    with opened(browser, timezone_id=zone) as board:
        board.page.route("**/v1/failures?*", answer)
        expect(board.open(range="30d").locator("#chart title")).to_have_text(
            [
                f"1 attempt was cancelled, from {midnight - timedelta(days=1):%F} 00:00:00",
                f"4 attempts were cancelled, from {midnight:%F} 00:00:00",
            ]
        )
        board.page.unroute_all(behavior="ignoreErrors")


def test_the_report_says_how_many_jobs_need_more_than_it_recommends(board):
    board.submit({"name": "big", "tool": "asm", "command": "echo MemoryError >&2; exit 1", "memory": "1G"})
    board.wait_until("big", "failed")
    expect(board.open(view="report").locator('#tools [data-title="Recommended"]')).to_contain_text("1 needs more")
