"""The list of jobs."""

import re

from playwright.sync_api import expect

from tests.dashboard.board import count_of, held, names

PAGE_SIZE = 50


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
    assert all(int(query["limit"][0]) <= 2 * PAGE_SIZE for query in board.queries("/v1/jobs"))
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


def test_search_forgives_blanks_and_letter_case_and_covers_commands(board):
    board.submit({"name": "Ärger"}, {"name": "plain", "command": "true in/S013.fq"}, {"name": "other"})
    page = board.open()
    for typed, found in ((" other ", "other"), ("ärger", "Ärger"), ("in/s013", "plain")):
        page.get_by_role("searchbox").fill(typed)
        expect(names(page)).to_have_text([found])


def test_long_names_that_differ_at_the_end_are_told_apart(board):
    board.submit(*({"name": f"{'cohort_2024_' * times}R{n}.fq"} for times in (5, 50) for n in (1, 2)))
    page = board.open()
    expect(names(page)).to_have_text([re.compile(rf"^cohort.*_R{n}\.fq$") for n in (2, 1, 2, 1)])
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 700})
        assert names(page).evaluate_all("cells => cells.every(cell => cell.scrollWidth <= cell.clientWidth)")
