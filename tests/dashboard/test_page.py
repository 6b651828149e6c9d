"""The page as a whole: signing in, users' text, screens and proxies."""

import re

from playwright.sync_api import expect

from asyncrunner.model.printable import printable
from tests.dashboard.board import TOKEN, button, names

HOSTILE = "<img src=x onerror=window.ran=1><script>window.ran=1</script>\x1b[31m\x07\u202e &amp; \"'/?#%2F+"


def test_it_asks_for_the_token_and_keeps_it_for_the_tab_until_signing_out(board):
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

    button(page, "Sign out").click()
    expect(page.get_by_label("Token")).to_be_focused()
    expect(button(page, "Sign out")).to_be_hidden()
    assert page.evaluate("sessionStorage.length") == 0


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
    expect(page.locator("#log")).to_have_text(printable(HOSTILE.replace("\x1b[31m", "")))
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
    board.submit({"name": "long-" * 100, "tool": "tool-" * 20, "command": f"echo {'x' * 500} >&2; false"})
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
        assert page.locator("#tools").evaluate("tools => tools.scrollWidth <= tools.clientWidth")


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
