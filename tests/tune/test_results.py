"""The `ResultGrid`."""

import math

import pytest

from runward import runs, tune
from runward._model.errors import RunwardError, UsageError
from tests.tune.kit import grid, mark, sweep, tuner, wait_for

pytestmark = pytest.mark.usefixtures("lab")

CURVES = {"steady": [5, 6], "peaked": [9, 1], "diverged": [2, math.nan], "failed": [99, None]}


@pytest.fixture
def results(lab):
    def trial(config):
        for acc in CURVES[config["curve"]["name"]]:
            tune.report({"acc": acc + 0, "eval": {"loss": -acc}})

    return sweep(trial, {"curve": grid(name=CURVES)}, metric="acc", mode="max")


def name(result):
    return result.config["curve"]["name"]


def test_it_is_a_sequence_of_the_trials_in_order(lab, results):
    assert [name(result) for result in results] == list(CURVES)
    assert (name(results[-1]), list(map(name, results[1:3]))) == ("failed", ["peaked", "diverged"])
    assert (len(results), results.num_terminated, results.num_errors) == (4, 3, 1)
    assert results.errors == [results[3].error]
    assert results.errors[0].worker_failures[0].type == "TypeError"
    assert results.experiment_path == str(lab.storage / "sweep")
    assert results[0] == tune.Result.from_path(results[0].path) == runs.get("sweep").result()[0]


def test_the_best_is_never_nan_or_errored(results):
    assert name(results.get_best_result()) == "steady"
    assert name(results.get_best_result(mode="min")) == "peaked"
    assert name(results.get_best_result(scope="all")) == "peaked"
    assert name(results.get_best_result("eval/loss", "min")) == "steady"
    with pytest.raises(RunwardError, match="no trial has a number for 'ac'; they reported acc"):
        results.get_best_result("ac")
    with pytest.raises(UsageError, match="scope must be 'last' or 'all'"):
        results.get_best_result(scope="avg")
    with pytest.raises(UsageError, match="NaN never wins"):
        results.get_best_result(filter_nan_and_inf=False)


def test_the_dataframe_has_a_flat_row_for_each_trial(results):
    frame = results.get_dataframe()
    assert list(frame["config/curve/name"]) == list(CURVES)
    assert list(frame["status"]) == ["FINISHED"] * 3 + ["ERRORED"]
    assert list(frame["eval/loss"][:2]) == [-6, -1]
    assert math.isnan(frame["acc"][2])
    assert list(results.get_dataframe("acc", "max")["acc"]) == [6, 9, 2, 99]
    assert list(results[1].metrics_dataframe["acc"]) == [9, 1]


def test_results_so_far_include_what_running_trials_have_reported():
    def trial(config):
        tune.report({"acc": 3})
        mark("reported")
        wait_for("go")

    started = tuner(trial, metric="acc", mode="max", run={"stop": {"acc": 99}})
    run = started.start()
    wait_for("reported")
    results = started.get_results()
    assert results.get_best_result().status == "RUNNING"
    assert list(results.get_dataframe()["acc"]) == [3]
    mark("go")
    assert run.wait() == "FINISHED"


def test_pandas_is_needed_only_for_a_dataframe(lab):
    source = """
        import sys

        sys.modules["pandas"] = None
        from runward import tune

        results = tune.Tuner(lambda config: tune.report({"acc": 1})).fit()
        print(results.get_best_result("acc", "max").status)
        results.get_dataframe()
    """
    printed = lab.python(source, expect=1).output
    assert "\nFINISHED\n" in printed
    assert "ImportError: a DataFrame needs pandas: pip install pandas" in printed
