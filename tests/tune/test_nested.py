"""A trainer inside a trial's function."""

import shutil

import pytest

from runward import runs, train, tune
from runward.tune.integration.ray_train import TuneReportCallback
from tests.tune.kit import mark, marks, sweep, wait_for

pytestmark = pytest.mark.usefixtures("lab")


def test_stopping_a_trial_ends_the_run_inside_it(lab):
    def loop():
        for step in range(1, 7):
            train.report({"step": step})
        wait_for("never")

    def trial(config):
        settings = train.RunConfig(name="inner", callbacks=[TuneReportCallback()])
        train.DataParallelTrainer(loop, run_config=settings).fit()

    [result] = sweep(trial, run={"stop": {"step": 3}})
    assert (result.status, result.metrics["step"]) == ("FINISHED", 3)
    assert runs.get("inner").status == "ABORTED"
    assert not lab.processes()


def test_the_callback_is_refused_outside_a_trial():
    with pytest.raises(RuntimeError, match=r"TuneReportCallback\(\) works only in a worker"):
        TuneReportCallback()


def test_a_trials_id_outlasts_a_resume_but_not_its_sweep(lab):
    def trial(config):
        mark("id", tune.get_context().get_trial_id())
        assert len(marks("id")) > 1

    sweep(trial)
    sweep(trial)
    shutil.rmtree(lab.storage / "sweep")
    sweep(trial)
    failed, resumed, anew = marks("id")
    assert failed == resumed != anew
    assert anew.endswith("_trial_00000")
