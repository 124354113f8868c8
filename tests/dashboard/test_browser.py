"""The pages in real browsers."""

import math
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import msgspec
import pytest
from playwright.sync_api import expect

from runward._model.reports import Row
from runward._values.metrics import freeze
from support import eventually
from tests.dashboard.browsing import (
    REFRESH_MS,
    comes_to_show,
    in_both_browsers,
    own_name,
    written_on,
)
from tests.dashboard.kit import MARKUP, ODD_NAME, TOKEN, request


def test_the_list_is_filtered_and_followed_by_keyboard(page):
    page.goto(f"/?token={TOKEN}")
    assert TOKEN not in page.url
    first = page.locator("section").first
    expect(first.locator("h2")).to_contain_text("Needs a person")
    expect(first).to_contain_text(f"raised ValueError: {MARKUP}")

    page.keyboard.type("/nothing")
    expect(page.locator("#empty")).to_contain_text("No run matches")
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type("sweep")
    expect(page.locator("tbody a")).to_have_text(["sweep"])
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("h1")).to_have_text("sweep FINISHED")


@in_both_browsers
def test_a_run_shows_its_time_checkpoints_and_logs(page):
    page.goto("/runs/restarted")
    uses = ["queued", "training", "lost to restarts", "draining"]
    expect(page.locator(".totals li")).to_contain_text(uses)
    expect(page.locator("#states")).to_contain_text("SHUTTING_DOWN")
    expect(page.locator("#checkpoints .status")).to_have_text(["VALIDATED"] * 2)
    expect(page.locator("#attempts")).to_contain_text("rank 0 was killed by SIGKILL")
    page.select_option("[name=log]", label="rank 1")
    expect(page.locator(".log")).to_contain_text("hello from rank 1")
    assert page.locator(".log").inner_text().startswith("hello from rank 1\n100%\n")


@in_both_browsers
def test_plots_are_read_and_zoomed_by_keyboard_and_mouse(page):
    page.goto("/runs/restarted")
    expect(page.locator("figcaption b")).to_have_text(["loss", "odd", "accuracy"])
    loss = page.locator("figure").first
    loss.locator(".chart").press("End")
    loss.locator(".chart").press("ArrowLeft")
    expect(loss.locator("output")).to_have_text("5 at report 5")
    loss.locator(".chart").press("+")
    expect(loss.get_by_text("Zoom out")).to_be_visible()
    loss.get_by_text("Zoom out").press("Enter")
    expect(loss.get_by_text("Zoom out")).to_be_hidden()

    over = loss.locator(".u-over")
    half = over.bounding_box()["width"] / 2
    over.drag_to(over, source_position={"x": half, "y": 9}, target_position={"x": 3, "y": 9})
    expect(loss.locator("output")).to_contain_text("1 at report 1")
    expect(loss.get_by_text("Zoom out")).to_be_visible()
    assert "first=0" in page.url


def test_awkward_numbers_are_drawn_on_either_scale(page, site):
    run = shutil.copytree(site.storage / "restarted", site.storage / "awkward")
    pairs = {"odd": (0, 0), "loss": (-1, -2), "vast": (-1e308, 1e308), "tiny": (5e-324, 1e-300)}
    pairs |= {"close": (1, 1 + 2e-16), "large": (1e18, 1e18 + 256), "wide": (1e-200, 1e200)}
    pairs |= {"steady": (1000.0000001, 1000.0000002), "done": (False, True)}
    rows = [Row(1, at + 1, 0, 0, {k: pair[at] for k, pair in pairs.items()}) for at in (0, 1)]
    rows.append(Row(1, 3, 0, 0, freeze({"loss": math.nan})))
    (run / "metrics/rank-0.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(rows))
    page.goto("/runs/awkward")
    expect(page.locator("canvas")).to_have_count(len(pairs) + 1)
    expect(page.locator("output").nth(1)).to_have_text("not finite")
    for metric in ("close", "large", "steady", "done"):
        texts = [each["text"] for each in written_on(page.locator("figure", has_text=metric))]
        ticks_of_y = texts[texts.index("6") + 1 :]
        assert len(set(ticks_of_y)) == len(ticks_of_y) > 1, metric
    expect(page.locator("figure", has_text="steady").locator("output")).to_have_text("1000.0000002")
    page.get_by_text("Log scale", exact=True).evaluate_all("all => all.forEach(one => one.click())")
    expect(page.locator("[aria-pressed=true]")).to_have_count(len(pairs) + 1)
    page.reload()
    expect(page.locator("[aria-pressed=true]")).to_have_count(len(pairs) + 1)


def test_a_failure_is_told_and_its_text_stays_text(page):
    page.goto("/")
    page.get_by_role("link", name=ODD_NAME).click()
    assert page.url.endswith(quote(ODD_NAME))
    expect(page.locator("#why pre").first).to_contain_text(f"ValueError: {MARKUP}")
    expect(page.locator("#next-step")).to_contain_text("Fix the code")
    for selector in ("h1", ".log", "figcaption", "#config", "#attempts"):
        expect(page.locator(selector)).to_contain_text(MARKUP)
    expect(page.locator("main img")).to_have_count(0)
    expect(page.locator("#resume")).to_have_count(0)

    trace = page.locator("#why details pre")
    expect(trace).to_be_hidden()
    page.get_by_text("Full trace", exact=True).click()
    expect(trace).to_be_visible()
    expect(trace).to_contain_text("runward/_worker")


def test_a_sweep_is_sorted_and_leads_to_its_trials(page):
    page.goto("/runs/sweep")
    expect(page.locator("#why")).to_contain_text("all 3 have size=huge; no finished trial does")
    scores = page.locator("#trials td:nth-child(4)")
    expect(scores).to_have_text(["300", "27", "3", "", "", ""])
    heading = page.get_by_role("link", name="score")
    heading.press("Enter")
    expect(scores).to_have_text(["3", "27", "300", "", "", ""])
    expect(heading).to_be_focused()

    by_rate = page.locator(".chart").nth(1)
    by_rate.press("End")
    by_rate.press("Enter")
    expect(page.locator("#config")).to_contain_text("100")
    expect(page.locator("figcaption").first).to_contain_text("score300")


def test_a_lineage_its_schedule_and_a_front_are_drawn(page, site):
    site.make("population")
    page.goto("/runs/population")
    expect(page.locator("#lineage a")).to_have_text(["trial_00001", "trial_00000"])
    expect(page.locator("figure", has_text="schedule of lr").locator("canvas")).to_be_visible()
    page.goto("/runs/front")
    expect(page.locator("figure", has_text="Pareto front of").locator("canvas")).to_be_visible()


def test_colours_follow_the_system(page):
    page.goto("/runs/restarted")
    canvas = page.locator("canvas").first
    light = canvas.evaluate("canvas => canvas.toDataURL()")
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 20, 25)")
    eventually(lambda: canvas.evaluate("canvas => canvas.toDataURL()") != light)


@in_both_browsers
def test_a_live_run_is_followed_and_steered(page, site):
    page.goto("/")
    name = own_name(page, "live")
    run = site.start_waiting(name)
    comes_to_show(page, "#group-1", name)
    page.goto(f"/runs/{name}")
    expect(page.locator("#plots")).to_contain_text("No numbers have been reported")
    page.get_by_text("Every state").press("Enter")
    site.feed(name, 42)
    comes_to_show(page, "figcaption output", "42")
    comes_to_show(page, ".log", f"ate {name}.42.food")
    expect(page.locator("#states table")).to_be_visible()
    expect(page.get_by_text("Every state")).to_be_focused()

    page.click("#pause")
    comes_to_show(page, "#detail", "pause requested")
    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#abort")
    comes_to_show(page, "h1", "ABORTED")
    page.click("#resume")
    comes_to_show(page, "h1", "RUNNING")
    run.abort()


def test_a_page_that_is_out_of_date_says_so(tab):
    tab.goto("/")
    tab.context.set_offline(True)
    comes_to_show(tab, "#trouble", "out of date")
    tab.context.set_offline(False)
    eventually(lambda: tab.clock.fast_forward(REFRESH_MS) or not tab.inner_text("#trouble"))


@pytest.fixture
def profile(browser, site):
    """A browser that has not seen the token."""
    with browser.new_context(base_url=site.url) as context:
        yield context


@pytest.fixture
def neighbour(site):
    """Another server on this host, such as TensorBoard. Yields its address and what it was sent."""
    heard = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append((self.path, dict(self.headers)))
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(f'<a href="{site.url}/runs/restarted">the run</a>'.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", heard
        server.shutdown()


def test_another_port_gets_nothing_that_opens_the_dashboard(profile, site, neighbour):
    address, heard = neighbour
    page = profile.new_page()
    for path in (f"/?token={TOKEN}", "/runs/restarted", f"/api/runs?token={TOKEN}"):
        page.goto(path)
        assert "restarted" in page.inner_text("body")
        page.evaluate("to => { location = to }", f"{address}/visit")
        page.wait_for_url(f"{address}/visit")
    kept = "[document.cookie, document.referrer, name, localStorage.length, sessionStorage.length]"
    assert page.evaluate(kept) == ["", "", "", 0, 0]
    assert profile.cookies() == []
    visits = [headers for path, headers in heard if path == "/visit"]
    assert len(visits) == 3
    assert TOKEN not in str(heard)
    for headers in visits:
        assert not headers.keys() & {"Cookie", "Referer", "Authorization"}
        assert "restarted" not in request(site.port, "/api/runs", **headers).text

    # A link from there works for the person who clicks it, and shows that page nothing.
    with page.expect_popup() as opened:
        page.evaluate("window.opened = open(document.links[0].href); 0")
    expect(opened.value.locator("h1")).to_contain_text("restarted")
    assert opened.value.evaluate("opener") is None
    read = "fetch(url, {credentials: 'include'}).then(reply => reply.text(), () => 'refused')"
    assert page.evaluate(f"url => {read}", f"{site.url}/api/runs") == "refused"


@in_both_browsers
def test_reloads_new_tabs_and_downloads_work_once_the_printed_address_was_opened(profile):
    page = profile.new_page()
    page.goto("/runs/restarted")
    expect(page.locator("main")).to_contain_text("This needs the token")
    page.goto(f"/?token={TOKEN}")
    page.reload()
    with profile.expect_page() as opened:
        page.get_by_role("link", name="restarted", exact=True).click(button="middle")
    tab = opened.value
    expect(tab.locator("h1")).to_have_text("restarted FINISHED")
    expect(tab.locator("nav a")).to_have_text(["runward", "restarted"])

    is_chromium = profile.browser.browser_type.name == "chromium"
    for modifiers in (["Alt"], []) if is_chromium else ([],):  # Firefox ignores an Alt-click.
        with tab.expect_download() as download:
            tab.get_by_role("link", name="Download").click(modifiers=modifiers)
        assert "hello from rank 0" in download.value.path().read_text()
        assert download.value.suggested_filename == "restarted-rank-0.log"
    tab.get_by_role("link", name="JSON").click()
    expect(tab.locator("pre")).to_contain_text('"name": "restarted"')

    page.goto("/metrics")
    expect(page.locator("pre")).to_contain_text("runward_runs")
    page.goto("/runs/restarted?token=of-an-old-bookmark#logs")
    expect(page.locator("#logs")).to_be_in_viewport()
    page.goto("/runs/missing")
    expect(page.locator("main")).to_contain_text("missing")
