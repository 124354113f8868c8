"""What a reader has opened, selected or zoomed stays, and what goes wrong is told."""

from playwright.sync_api import expect

from support import eventually
from tests.dashboard.browsing import (
    REFRESH_MS,
    comes_to_show,
    in_both_browsers,
    own_name,
    refresh,
)

SELECT = "element => getSelection().selectAllChildren(element)"
IS_AT_END = "box => box.scrollTop > 0 && box.scrollHeight - box.scrollTop - box.clientHeight < 8"


@in_both_browsers
def test_an_opened_row_stays_its_checkpoints_and_a_lost_abort_is_told(tab, site):
    name = own_name(tab, "saving")
    run = site.start_waiting(name)
    site.feed(name, 1)
    tab.goto(f"/runs/{name}")
    comes_to_show(tab, "#checkpoints", "checkpoint_000000")
    tab.click("#checkpoints summary")
    opened = tab.locator("#checkpoints [open] code")
    opened.evaluate(SELECT)
    path = opened.inner_text()
    site.feed(name, 2)
    comes_to_show(tab, "#checkpoints", "checkpoint_000001")
    assert opened.inner_text() == tab.evaluate("getSelection().toString()") == path
    assert path.endswith("checkpoint_000000")

    held = []
    tab.route("**/abort", lambda route: held.append(route), times=1)
    tab.once("dialog", lambda dialog: dialog.accept())
    tab.click("#abort")
    comes_to_show(tab, "#undone", "The request to abort has no answer yet")
    held[0].abort()
    expect(tab.locator("#undone")).to_contain_text("The request to abort got no answer")
    refresh(tab)
    expect(tab.locator("#undone")).to_be_visible()
    tab.get_by_text("Dismiss").click()
    expect(tab.locator("#undone")).to_be_hidden()
    run.abort()


@in_both_browsers
def test_a_log_stands_still_while_it_is_read_and_is_the_one_chosen(page, site):
    name = own_name(page, "talking")
    logs = site.copy("restarted", name) / "logs"

    def say(rank, numbers):
        with (logs / f"rank-{rank}.log").open("a") as file:
            file.writelines(f"rank {rank} says {number}\n" for number in numbers)

    say(0, range(9000))
    say(1, range(100))
    page.goto(f"/runs/{name}")
    log = page.locator(".log")
    assert log.evaluate(IS_AT_END)
    log.evaluate("box => box.scrollTop = 500")
    read = log.inner_text()
    say(0, range(9000, 9500))
    refresh(page)
    assert (log.inner_text(), log.evaluate("box => box.scrollTop")) == (read, 500)
    expect(page.get_by_text("The log stands still")).to_be_visible()

    log.evaluate("box => box.scrollTop = box.scrollHeight")
    comes_to_show(page, ".log", "rank 0 says 9499")
    assert log.evaluate(IS_AT_END)
    expect(page.get_by_text("The log stands still")).to_be_hidden()

    log.evaluate(SELECT)
    page.select_option("[name=log]", label="rank 1")
    expect(log).to_contain_text("rank 1 says 99")
    assert log.evaluate(IS_AT_END)


def test_the_title_counts_under_a_filter_and_in_the_background(page, site):
    page.goto("/")
    count = int(page.locator("#group-0 h2 span").inner_text())
    page.goto("/?q=no-such-run")
    expect(page).to_have_title(f"({count}) Runs · runward")
    page.evaluate("Object.defineProperty(document, 'hidden', { value: true })")
    for more in (1, 2):
        site.copy("damaged", f"damaged-{more}")
        title = f"({count + more}) Runs · runward"
        eventually(lambda to=title: page.clock.fast_forward(5 * REFRESH_MS) or page.title() == to)


def zoom_in_on(figure):
    over = figure.locator(".u-over")
    box = over.bounding_box()
    middle = {"x": box["width"] / 2, "y": box["height"] / 2}
    over.drag_to(over, source_position=middle, target_position={"x": 3, "y": box["height"] - 2})
    expect(figure.get_by_text("Zoom out")).to_be_visible()


@in_both_browsers
def test_sorting_and_reloading_keep_the_zoom(page, crowded):
    page.goto("/runs/wide")
    curves, by_weight = (page.locator("figure", has_text=it) for it in ("each", "against weight"))
    expect(by_weight).to_be_visible()
    # The link is clicked before any refresh can have brought it up to date.
    curves.locator(".chart").evaluate("""chart => {
      chart.dispatchEvent(new KeyboardEvent("keydown", { key: "+" }));
      document.querySelector("[data-key=status] a").click();
    }""")
    expect(page.locator("[aria-sort]")).to_have_text("Status")
    expect(curves.get_by_text("Zoom out")).to_be_visible()
    expect(curves.locator(".key")).to_have_text("best trial")

    zoom_in_on(by_weight)
    page.reload()
    by_weight.locator(".chart").press("End")
    assert 0.15 < float(by_weight.locator("output").inner_text().split()[-1]) < 0.3


def test_a_double_click_only_zooms_out(page, crowded):
    """Playwright sends Firefox each click by itself, which makes two single ones."""
    page.goto("/runs/wide")
    by_weight = page.locator("figure", has_text="against weight")
    zoom_in_on(by_weight)
    page.reload()
    by_weight.locator(".chart").press("End")
    left_for = []
    page.route("**/runs/wide/trial_*", lambda route: left_for.append(route) or route.fallback())
    by_weight.locator(".ring").dblclick(force=True)
    expect(by_weight.get_by_text("Zoom out")).to_be_hidden()
    refresh(page)
    assert not left_for
    by_weight.locator(".chart").press("Home")
    by_weight.locator(".ring").click(force=True)
    expect(page.locator("h1")).to_contain_text("trial_")
    page.unroute_all()
    assert len(left_for) > 0
