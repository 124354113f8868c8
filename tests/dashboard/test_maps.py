"""The pages of a map, of its workers, and of a run that comes after it."""

import re

import pytest
from playwright.sync_api import expect

from runward import runs
from runward._model.states import TERMINAL
from tests.dashboard.browsing import comes_to_show
from tests.dashboard.kit import MARKUP, api


@pytest.fixture
def embed(site):
    """The runs "embed" and "after-embed". They go again, as other tests count what has errored."""
    site.make("mapped", "embed", MARKUP)
    yield
    for name in ("after-embed", "embed"):
        run = runs.get(name, storage_path=site.storage)
        if run.status not in TERMINAL:
            run.abort()
        (site.storage / name).rename(site.lab.path / name)


def test_a_map_is_followed_to_its_end_from_the_run_that_waits_for_it(page, site, embed):
    page.goto("/?kind=map&q=embed")
    comes_to_show(page, "#run-embed", "3 of 6 done, 2 failed, 1 worker")
    page.goto("/runs/after-embed")
    comes_to_show(page, "#detail", "not started; waiting for embed")
    page.locator("#after a").click()

    counts = page.locator("#tasks li")
    expect(counts).to_have_text(["done 3", "failed 2", "running 1", "waiting 0"])
    expect(page.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "5")
    expect(page.locator("#rate")).to_have_text(re.compile(r"(a second|one every .*), .* left"))
    expect(page.locator(".finding").first).to_contain_text(f"2 tasks failed ({MARKUP}, bad)")
    expect(page.locator(".finding").first).to_contain_text("ValueError: no good")
    assert site.post(api("embed/worker_00000", "/abort")).status == 409

    site.feed("embed", 1)
    comes_to_show(page, "h1", "ERRORED")
    expect(counts).to_have_text(["done 4", "failed 2", "running 0", "waiting 0"])
    expect(page.locator("#rate")).to_be_hidden()
    expect(page.locator("#resume")).to_be_visible()

    page.locator("#workers").get_by_text("logs", exact=True).click()
    expect(page.locator(".log")).to_contain_text("loading the model")
    expect(page.locator("main")).not_to_contain_text("rank 0")
    expect(page.locator("#metrics, #checkpoints")).to_have_count(0)

    page.goto("/runs/after-embed")
    comes_to_show(page, "h1", "PAUSED")
    expect(page.locator("#next-step")).to_contain_text("Once embed has been resumed")
