import pytest
from playwright.sync_api import expect

from runward._dashboard.comparison import smoothed
from runward._model.reports import Row
from tests.dashboard.browsing import in_both_browsers
from tests.dashboard.kit import ODD_NAME, traces, write_metrics


@pytest.fixture(scope="module")
def rivals(site):
    """Both have a loss of twice the step. They differ in speed, and in how often they report."""
    for name, reports, stride, seconds in (("rival-a", 4, 100, 30.0), ("rival-b", 20_000, 2, 0.5)):
        rows = [
            Row(1, at, 0, at * seconds, {"step": at * stride, "loss": 2 * at * stride})
            for at in range(1, reports + 1)
        ]
        write_metrics(site.copy("restarted", name), rows)


def compared(site, query):
    plots = site.get(f"/api/compare/plots?{query}").json["plots"]
    return {plot["title"]: plot for plot in plots}


@in_both_browsers
def test_runs_are_picked_and_drawn_over_each_other(page, rivals):
    page.goto("/")
    page.get_by_label(f"Pick {ODD_NAME}").check()
    for name in ("rival-a", "rival-b"):
        page.fill("[name=q]", name)
        expect(page.locator("tbody a")).to_have_text([name])
        page.get_by_label(f"Pick {name}").check()
    expect(page.locator("#picked")).to_contain_text("3 runs picked")
    page.get_by_role("link", name="Compare").click()
    expect(page.locator("#compared a")).to_have_text([ODD_NAME, "rival-a", "rival-b"])
    expect(page.locator("#plots .note")).to_contain_text("Reports are counted")
    expect(page.locator("main img")).to_have_count(0)

    page.get_by_text("Pick other runs").click()
    page.get_by_label(f"Pick {ODD_NAME}").uncheck()
    expect(page.locator("#picked")).to_contain_text("2 runs picked")
    page.get_by_role("link", name="Compare").click()
    page.fill("[name=q]", "loss")
    expect(page.locator("figcaption b")).to_have_text(["loss"])
    expect(page.locator(".key li")).to_have_text(["rival-a", "rival-b"])
    for key in ("Home", "ArrowRight"):
        page.press(".chart", key)
    expect(page.locator("output")).to_have_text("rival-a: 200 at step 100")

    page.select_option("[name=x]", "time")
    page.fill("[name=smoothing]", "0.5")
    page.reload()
    for key in ("Home", "ArrowRight", "ArrowRight", "ArrowRight"):
        page.press(".chart", key)
    expect(page.locator("output")).to_have_text("rival-a: 333.33 at second 60")
    page.press(".chart", "Enter")
    expect(page.locator("h1")).to_contain_text("rival-a")


def test_a_long_run_is_averaged_and_zooming_brings_back_every_report(site, rivals):
    short, long = traces(compared(site, "run=rival-a&run=rival-b")["loss"], "run")
    assert short == [(100, 200), (200, 400), (300, 600), (400, 800)]
    assert 256 <= len(long) <= 513
    assert all(loss == pytest.approx(2 * step) for step, loss in long)
    (zoomed,) = traces(compared(site, "run=rival-b&x=time&first=5000&last=5002")["loss"], "run")
    assert {(at / 2, 4 * at) for at in range(10_000, 10_005)} <= set(zoomed)


def test_trials_validations_and_restarts_are_compared_as_they_count(site):
    plots = compared(site, "run=restarted&run=sweep/trial_00000&run=sweep&smoothing=0.5")
    assert traces(plots["loss"], "unsmoothed") == [[(at, at) for at in range(1, 7)]]
    assert traces(plots["accuracy"], "unsmoothed") == [[(2, 0.2), (6, 0.6)]]
    assert plots["odd"]["marks"] == [{"role": "not-finite", "x": 5}]
    assert plots["score"]["traces"][-1]["trials"] == ["sweep/trial_00000"]
    assert [site.get(f"/compare?{it}").status for it in ("run=../x", "smoothing=1")] == [404, 400]


def test_smoothing_starts_at_the_first_value():
    assert smoothed([4, 1, 1], 0.5) == pytest.approx([4, 2, 10 / 7])
