"""A real Chromium. With `page`, an error in its console or a request elsewhere fails a test."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from clusters.fixtures import unavailable
from support import PATIENCE_S, eventually
from tests.dashboard.kit import TOKEN

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
]
REFRESH_MS = 2000
_NOTE_WHAT_IS_WRITTEN = """
const { fillText } = CanvasRenderingContext2D.prototype;
CanvasRenderingContext2D.prototype.fillText = function (text, x, y) {
  const half = this.measureText(text).width / 2;
  if (text) (this.canvas.written ??= []).push({ text, left: x - half, right: x + half });
  fillText.call(this, text, x, y);
};
"""

expect.set_options(timeout=PATIENCE_S * 1000 / 3)


@pytest.fixture(scope="module")  # No wider, since Playwright takes this thread's event loop.
def browser():
    if not (chromium := shutil.which("chromium")):
        unavailable("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture(scope="module")
def tab(browser, site):
    tab = browser.new_page(base_url=site.url)
    tab.clock.install()
    tab.add_init_script(_NOTE_WHAT_IS_WRITTEN)
    tab.context.grant_permissions(["clipboard-read", "clipboard-write"])
    tab.goto(f"/?token={TOKEN}")
    return tab


@pytest.fixture
def page(tab, site):
    trouble = []
    listeners = {
        "pageerror": lambda error: trouble.append(error),
        "console": lambda message: message.type == "error" and trouble.append(message.text),
        "request": lambda sent: sent.url.startswith(f"{site.url}/") or trouble.append(sent.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not trouble


def comes_to_show(page, selector, text):
    """By the page's own refreshes, with its clock hurried along."""

    def shows():
        page.clock.fast_forward(REFRESH_MS)
        return text in " ".join(page.locator(selector).all_inner_texts())

    eventually(shows)


def refresh(page):
    """Returns once the page has been fetched again, and shown."""
    page.evaluate("document.title = 'stale'")
    eventually(lambda: page.clock.fast_forward(REFRESH_MS) or page.title() != "stale")


def written_on(figure):
    """The texts on a figure's canvas, each with its left and right end."""
    canvas = figure.locator("canvas")
    return eventually(lambda: canvas.evaluate("canvas => canvas.written"))
