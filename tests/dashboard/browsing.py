"""Real browsers. With `page`, an error in the console or a request elsewhere fails a test.

Tests run in Chromium, and those marked `in_both_browsers` in Firefox too.
"""

import os
import shutil
import socket

import pytest
from playwright.sync_api import expect, sync_playwright

from clusters.fixtures import unavailable
from support import PATIENCE_S, eventually
from tests.dashboard.kit import TOKEN

CHROMIUM_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
FIREFOX_OFFLINE = {  # Playwright adds those for updates, safe browsing and health reports.
    "app.normandy.enabled": False,
    "browser.region.network.url": "",
    "browser.region.update.enabled": False,
    "dom.push.connection.enabled": False,
    "extensions.blocklist.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.dns.forceResolve": "127.0.0.1",
    "network.trr.mode": 5,  # No DNS over HTTPS.
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "toolkit.telemetry.server": "",
    "toolkit.telemetry.unified": False,
    "network.proxy.type": 1,
    "network.proxy.http": "127.0.0.1",
    "network.proxy.ssl": "127.0.0.1",
    "network.proxy.allow_bypass": False,
    "network.proxy.failover_direct": False,
}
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

in_both_browsers = pytest.mark.parametrize("browser", ["chromium", "firefox-esr"], indirect=True)


@pytest.fixture(scope="module")  # No wider, since Playwright takes this thread's event loop.
def browser(request):
    program = getattr(request, "param", "chromium")
    if not (path := shutil.which(program)):
        unavailable(f"there is no {program} on PATH")
    with sync_playwright() as playwright, socket.socket() as dead_proxy:
        if program == "chromium":
            yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_OFFLINE)
            return
        dead_proxy.bind(("127.0.0.1", 0))  # It never listens. Only loopback bypasses it.
        proxied = {
            f"network.proxy.{it}_port": dead_proxy.getsockname()[1] for it in ("http", "ssl")
        }
        yield playwright.firefox.launch(
            channel="moz-firefox",  # A stock Firefox, driven by WebDriver BiDi.
            executable_path=path,
            firefox_user_prefs=FIREFOX_OFFLINE | proxied,
            # Firefox ignores `services.settings.server` without this.
            env=os.environ | {"MOZ_DISABLE_NONLOCAL_CONNECTIONS": "1"},
        )


@pytest.fixture(scope="module")
def tab(browser, site):
    tab = browser.new_page(base_url=site.url)
    tab.clock.install()
    tab.add_init_script(_NOTE_WHAT_IS_WRITTEN)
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


def own_name(page, stem):
    """A name for a run that a test adds to the site once in each browser."""
    return f"{stem}-in-{page.context.browser.browser_type.name}"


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
