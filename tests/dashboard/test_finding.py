"""The best can be found, and nothing is left out in silence."""

import random
from itertools import pairwise

from playwright.sync_api import expect

from runward import runs
from runward._dashboard.importance import importance
from tests.dashboard.browsing import written_on
from tests.dashboard.kit import traces


def copied(page, button):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    button.click()
    expect(button).to_have_attribute("data-copied", "")
    return page.evaluate("navigator.clipboard.readText()")


def test_the_best_checkpoint_is_named_sorted_to_the_top_and_copied(page, site, crowded):
    page.goto("/runs/saver")
    best = page.locator("#best-checkpoint")
    expect(best).to_contain_text("by score (max): checkpoint_000002 0.9")
    path = site.storage / "saver/checkpoints/checkpoint_000002"
    assert copied(page, best.get_by_role("button")) == str(path)
    headings = ["Checkpoint", "Status", "score", "step", *(f"m{at}" for at in range(6))]
    expect(page.locator("#checkpoints thead a")).to_contain_text(headings)

    for order in ("ascending", "descending"):
        page.get_by_role("link", name="score").click()
        expect(page.locator(f"[aria-sort={order}]")).to_have_text("score")
    scores = page.locator("#checkpoints td:nth-child(3)").all_inner_texts()
    assert scores[:4] == ["0.9", "0.8999999", "0.8999999", "0.8999998"]
    first = page.locator("#checkpoints tbody tr").first
    expect(first.locator("summary")).to_have_text("checkpoint_000002 best")
    assert copied(page, first.get_by_role("button")) == str(path)

    expect(page.get_by_text("the end")).to_be_hidden()
    page.click("#config summary")
    expect(page.get_by_text("the end")).to_be_visible()


def test_a_wide_sweep_shows_what_matters_and_says_what_it_leaves_out(page, site, crowded):
    page.goto("/runs/wide")
    expect(page.locator("#objective")).to_contain_text("ranked by loss (min)")
    expect(page.locator("#why pre").first).to_contain_text("ValueError: no such model\nNot")
    expect(page.locator("#why a:visible")).to_have_count(12)
    page.get_by_text("1 more", exact=True).click()
    expect(page.locator("#why a:visible")).to_have_count(13)

    titles = page.locator("figcaption b")
    expect(titles).to_have_count(1 + 12)
    assert set(titles.all_inner_texts()[1:3]) == {"loss against model", "loss against weight"}
    by_model = page.locator("figure", has_text="against model")
    expect(by_model.locator(".key")).to_contain_text("13 failed with no score")
    written = written_on(by_model)
    assert "\N{MULTIPLICATION SIGN}13" in [each["text"] for each in written]
    labels = [each for each in written if "…" in each["text"]]
    assert len({each["text"] for each in labels}) == 4
    assert all(one["right"] < other["left"] for one, other in pairwise(labels))

    assert len(set(page.locator("#trials .long summary").all_inner_texts())) == 4

    left_out = page.inner_text("#plots .note").rpartition(": ")[2].rstrip(".").split(", ")
    assert len(left_out) == 4
    page.select_option("[name=parameter]", left_out[0])
    expect(titles.nth(1)).to_have_text(f"loss against {left_out[0]}")

    path = copied(page, page.locator("#objective button"))
    grid = runs.get("wide", storage_path=site.storage).result()
    assert path == grid.get_best_result().checkpoint.path
    page.click("#objective a")
    expect(page.locator("#result-checkpoint")).to_contain_text("by loss (min): checkpoint_000002")
    expect(page.locator("#checkpoints summary").first).to_have_text("checkpoint_000002 result")


def test_axes_follow_the_search_space_and_curves_ignore_the_sorting(site, crowded):
    plots = site.plots("wide", "?parameter=rate")
    assert plots["loss against rate"]["log_x"]
    assert "log_x" not in plots["loss against weight"]
    resorted = site.plots("wide", "?sort=metric:loss&order=desc")
    assert resorted["loss of each trial"] == plots["loss of each trial"]
    of_truth = site.plots("wide", "?metric=converged&parameter=weight")
    assert traces(of_truth["converged of each trial"], "best") == [[(1, 0), (2, 0), (3, 1)]]
    assert {mark["role"] for mark in of_truth["converged against weight"]["marks"]} == {"failed"}


def test_importance_finds_an_optimum_in_mid_range_and_is_not_fooled_by_many_values():
    numbers = random.Random(0)
    values = [numbers.random() for _ in range(200)]
    results = [abs(value - 0.5) for value in values]
    assert importance(values, results) > 0.8
    assert importance([f"seed {numbers.randrange(60)}" for _ in values], results) < 0.15
    assert importance(list(map(str, values)), results) == importance([], []) == 0


def test_a_job_shows_its_command_and_outputs(page, site, lab):
    submit = ["submit", "--on", "direct", "--name", "maker", "--output", "*.txt", "--"]
    lab.cli(*submit, "touch", "a b.txt", "<i>.txt", RUNWARD_STORAGE=str(site.storage))
    page.goto("/runs/maker")
    expect(page.locator("#command code")).to_have_text("touch 'a b.txt' '<i>.txt'")
    expect(page.locator("#outputs")).to_contain_text("<i>.txt, a b.txt")
    assert copied(page, page.locator("#outputs button")) == str(site.storage / "maker/outputs")
