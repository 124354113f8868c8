"""A sweep's name stands for one search. More samples and more grid values extend it."""

import os
import re

import pytest

from runward import runs, tune
from tests.tune.kit import export, grid, load, mark, marks, save, statuses, sweep, wait_for

pytestmark = pytest.mark.usefixtures("lab")
EDITOR = "until [ -e read.mark ]; do sleep 0.02; done; echo edit > prompt.txt; echo > edited.mark"


def echo(config):
    mark("ran")
    tune.report({"seen": dict(config)})


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ({"lr": tune.uniform(0, 1)}, {"lr": tune.uniform(0, 2)}, "space's lr was uniform(0, 1)"),
        ({"lr": tune.uniform(1, 2)}, {"lr": tune.loguniform(1, 2)}, "is now loguniform(1, 2)"),
        ({"n": tune.randint(1, 5)}, {"n": tune.qrandint(2, 6, 2)}, "(1, 5) and is now qrandint(2,"),
        ({"a": {"n": tune.choice([1])}}, {"a": {"n": tune.choice([2])}}, "space's a/n"),
        (grid(x=[1, 2]), grid(x=[1, 3]), "is now grid_search([1, 3])"),
        (grid(x=[1]), grid(x=[1], y=[2]), "space's y is new"),
        ({"epochs": 1}, {"epochs": 2}, "epochs was 1 and is now 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_space_is_refused(old, new, told):
    before = [result.config for result in sweep(echo, old)]
    with pytest.raises(ValueError, match=re.escape(told)):
        sweep(echo, new)
    assert [result.config for result in runs.get("sweep").result()] == before
    assert len(marks("ran")) == len(before)


def test_values_added_anywhere_in_any_grid_run_only_the_new_cells():
    sweep(echo, grid(x=[1, 3], y=["a"]))
    results = sweep(echo, grid(x=[1, 2, 3], y=["b", "a"]))
    cells = [(result.metrics["seen"]["x"], result.config["y"]) for result in results]
    assert cells[:2] == [(1, "a"), (3, "a")]
    assert sorted(cells) == [(x, y) for x in (1, 2, 3) for y in "ab"]
    assert len(marks("ran")) == 6


def test_more_samples_keep_the_draws_that_were_made():
    first = [result.config for result in sweep(echo, {"x": tune.uniform(0, 1)}, num_samples=2)]
    more = [result.config for result in sweep(echo, {"x": tune.uniform(0, 1)}, num_samples=4)]
    assert (more[:2], len({config["x"] for config in more})) == (first, 4)


def test_another_seed_is_another_search():
    sweep(echo, {"x": tune.uniform(0, 1)}, seed=1)
    sweep(echo, {"x": tune.uniform(0, 1)})
    with pytest.raises(ValueError, match="seed was 1 and is now 2"):
        sweep(echo, {"x": tune.uniform(0, 1)}, seed=2)


def test_fresh_runs_the_new_space_and_keeps_the_old_sweep():
    sweep(echo, grid(x=[1, 2]))
    assert [r.config["x"] for r in sweep(echo, grid(x=[5]), run={"fresh": True})] == [5]
    assert [r.config["x"] for r in runs.get("sweep.1").result()] == [1, 2]


def test_a_space_whose_trials_all_failed_is_simply_replaced():
    def trial(config):
        tune.report({"loss": 1 / config["x"]})

    assert sweep(trial, grid(x=[0])).num_errors == 1
    assert [(r.config, r.status) for r in sweep(trial, grid(x=[2]))] == [({"x": 2}, "FINISHED")]


def test_an_allowed_change_reaches_the_trials_that_have_not_finished():
    def trial(config):
        save(load(tune.get_checkpoint(), 0) + 1, {"batch": config["batch"]})
        if config["batch"] * config["x"] > 64:
            raise MemoryError

    sweep(trial, grid(x=[1, 2]) | {"batch": 64})
    assert statuses() == ["FINISHED", "ERRORED"]
    results = sweep(trial, grid(x=[1, 2]) | {"batch": 32}, run={"allow_changes": ["batch"]})
    assert [(r.config["batch"], r.metrics["batch"]) for r in results] == [(64, 64), (32, 32)]
    assert load(results[1].checkpoint) == 2
    assert [attempt["config"]["batch"] for attempt in export(1)["attempts"]] == [64, 32]


@pytest.mark.parametrize(
    "domain",
    [lambda f: f, lambda f: tune.choice([f]), tune.sample_from],
    ids=["constant", "choice", "sample_from"],
)
def test_what_a_function_in_the_space_captures_counts(domain):
    def space(lr):
        return {"a": {"lr": domain(lambda _: lr)}}

    for _ in range(2):
        sweep(lambda _: None, space(0.1))
    with pytest.raises(ValueError, match=r"lr was 0\.1 and is now 0\.5"):
        sweep(lambda _: None, space(0.5))


def test_a_file_that_the_space_names_is_read_as_it_was_and_counts(lab):
    def read(config):
        file = os.open(config["prompt"], os.O_RDONLY)
        tune.report({"text": os.read(file, 99).decode()})
        mark("read")
        wait_for("edited")

    lab.write("first", "prompt.txt")
    editor = lab.start("sh", "-c", EDITOR)
    space = grid(prompt=["prompt.txt"], n=[1, 2])
    results = sweep(read, space, max_concurrent_trials=1)
    editor.wait(0)
    assert [result.metrics["text"] for result in results] == ["first", "first"]
    with pytest.raises(ValueError, match=r"the file prompt\.txt has changed"):
        sweep(read, space)


def test_restoring_with_the_function_keeps_the_seed(lab):
    before = [result.config for result in sweep(echo, {"x": tune.uniform(0, 1)}, seed=3)]
    again = tune.Tuner.restore(lab.storage / "sweep", echo).fit()
    assert [result.config for result in again] == before
