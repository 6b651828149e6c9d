import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.dashboard.board import opened
from tests.support.helpers import PATIENCE_S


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


@pytest.fixture
def board(browser):
    with opened(browser) as board:
        yield board
