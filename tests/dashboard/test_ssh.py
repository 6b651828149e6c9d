"""Logs that are behind the test bed's real sshd."""

import pytest
from playwright.sync_api import expect

from tests.dashboard.board import opened, until_file
from tests.support.helpers import write

pytestmark = pytest.mark.cluster


def test_a_log_is_followed_over_ssh_and_through_an_outage(browser, cluster):
    steps = ["seq 3000000", until_file("go"), "echo meanwhile", until_file("release"), "echo last"]
    with opened(browser, cluster.backend()) as board:
        board.expects_refusals = True
        board.submit({"name": "j", "cwd": str(cluster.folder), "command": f"exec >&2; {'; '.join(steps)}"})
        page = board.open(job="j")
        pane, warning = page.locator("#log"), page.locator("#log-warning")
        expect(pane).to_contain_text("2999999 3000000")
        with cluster.stopped("sshd"):
            expect(warning).to_contain_text("This may be out of date: backend here does not answer")
            write(cluster.folder / "go", "")
        expect(pane).to_contain_text("3000000 meanwhile")
        expect(warning).to_be_hidden()
        write(cluster.folder / "release", "")
        expect(page.locator("#job-state")).to_have_text("succeeded")
        expect(pane).to_contain_text("meanwhile last")

        with cluster.stopped("sshd"):
            page.reload()
            expect(page.locator("#log-note")).to_contain_text("connect")
        expect(pane).to_contain_text("meanwhile last")
