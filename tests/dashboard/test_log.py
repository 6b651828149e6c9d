"""The pane that shows a job's output."""

import re

from playwright.sync_api import expect

from tests.dashboard.board import until_file
from tests.support.helpers import wait_for, write

# Both that the pane is scrolled to its end, and that this end is on the screen.
END_IS_IN_VIEW = """() => {
    const pane = document.getElementById("log"), {bottom} = pane.getBoundingClientRect();
    return pane.scrollHeight - pane.scrollTop - pane.clientHeight < 8 && bottom > 100 && bottom <= innerHeight + 1;
}"""


def test_a_log_is_followed_past_16_mib_by_its_tail(board):
    steps = ["echo early", until_file("go"), "seq 3000000", until_file("more"), "seq -f 'later %g' 9"]
    board.submit({"name": "talks", "command": f"exec >&2; {'; '.join(steps)}; {until_file('release')}; echo last"})
    page = board.open(job="talks")
    pane = page.locator("#log")
    expect(pane).to_have_text("early")
    write("go", "")
    expect(pane).to_contain_text("2999999 3000000")
    expect(page.locator("#log-note")).to_contain_text("its last 100 kB")
    assert re.match(r"\d{7}\n", pane.text_content())  # a whole line

    pane.evaluate("pane => pane.scrollTop = 0")
    write("more", "")
    expect(page.locator("#log-note")).to_contain_text("There is more")
    expect(pane).not_to_contain_text("later")
    pane.evaluate("pane => pane.scrollTop = pane.scrollHeight")
    expect(pane).to_contain_text("later 9")
    write("release", "")
    expect(page.locator("#job-state")).to_have_text("succeeded")
    expect(pane).to_contain_text("later 9 last")
    assert all(int(query["tail"][0]) < 200_000 for query in board.queries("/v1/jobs/talks/logs"))


def test_the_newest_lines_stay_in_view_over_a_resubmission(board):
    command = f'seq -f "try $ASYNCRUNNER_ATTEMPT line %g" 99 >&2; {until_file("go$ASYNCRUNNER_ATTEMPT")}; '
    board.submit({"name": "j", "memory": "100M", "command": command + "echo MemoryError >&2; exit 1"})
    page = board.open(job="j")
    pane, menu = page.locator("#log"), page.get_by_label("Attempt", exact=True)
    expect(pane).to_contain_text("try 1 line 99")
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    write("go1", "")
    expect(pane).to_contain_text("try 2 line 99")
    wait_for(lambda: page.evaluate(END_IS_IN_VIEW))
    expect(menu.locator(":checked")).to_have_text("Latest (attempt 2)")

    menu.select_option("2")
    write("go2", "")
    expect(page.locator("#log-warning")).to_contain_text("The job has gone on to attempt 3")
    expect(pane).to_contain_text("try 2 line 99 MemoryError")
    menu.select_option("latest")
    expect(pane).to_contain_text("try 3 line 99")
    expect(page.locator("#log-warning")).to_be_hidden()
    board.call("cancel", {"names": ["j"]})


def test_it_is_shown_as_on_a_terminal_and_the_next_job_begins_with_stderr(board):
    written_and_shown = {
        " 10%\r 50%\r100%": "100%",
        "a long line\r\x1b[Kshort\r": "short",
        "\x1b[1mbold\x1b[0m \x1b[31m<b>red</b>\x1b[39m \x1b[38;5;33mblue\x1b(B\x1b[m": "bold <b>red</b> blue",
        "bar 1\nbelow\x1b[A\rbar 2\n": "bar 2\nbelow",
        "\x1b]0;a title\x07\x1b[?25lab\bc": "ac",
    }
    write("text", "\n".join(written_and_shown))
    board.submit({"name": "draws", "command": "cat text"}, {"name": "next", "command": "echo out; echo err >&2"})
    page = board.open(job="draws")
    pane = page.locator("#log")
    expect(page.locator("#job-state")).to_have_text("succeeded")
    page.get_by_label("Stream").select_option("stdout")
    expect(pane).to_contain_text("ac")
    assert pane.text_content() == "\n".join(written_and_shown.values())
    expect(pane.get_by_text("bold")).to_have_css("font-weight", "700")
    colour = "span => getComputedStyle(span).color"
    assert len({pane.get_by_text(word).evaluate(colour) for word in ("ac", "red", "blue")}) == 3

    page.goto(f"{board.url}/#job=next")
    expect(pane).to_have_text("err")
    expect(page.get_by_label("Stream")).to_have_value("stderr")
