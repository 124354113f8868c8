"""Which trial and which checkpoint is best, and that every view says the same."""

import pytest

from runward import runs, train, tune
from runward.tune.schedulers import ASHAScheduler
from support import eventually
from tests.tune.kit import export, grid, load, mark, marks, save, sweep, tuner, wait_for

pytestmark = pytest.mark.usefixtures("lab")

LOSS = {"metric": "loss", "mode": "min"}


def same_name(**settings):
    """Each step reports a training loss, and holds the loss that its validation returns."""

    def loop(config):
        for trained, validated in config["steps"]:
            save(validated, {"loss": trained}, validation=True)

    validation = train.ValidationConfig(lambda checkpoint: {"loss": load(checkpoint) + 0})
    return train.DataParallelTrainer(loop, validation_config=validation, **settings)


def steps(*trials):
    return {"train_loop_config": grid(steps=trials)}


def test_a_metric_that_validation_returns_is_ranked_on_validation(lab):
    results = sweep(same_name(), steps([(0.1, 9)], [(5, 2), (4, 3)], [(0.01, None)]), **LOSS)
    best = results.get_best_result()
    assert (best.metrics["loss"], load(best.checkpoint)) == (2, 2)
    assert export()["best_trial"] == "sweep/trial_00001"
    assert "loss" not in results[2].metrics
    assert results.get_best_result(scope="all") == best


def test_a_checkpoint_whose_validation_failed_never_wins_on_its_training_loss():
    keep = train.CheckpointConfig(1, "loss", "min")
    result = same_name(
        train_loop_config={"steps": [(5, 2), (0.01, None), (4, 3)]},
        run_config=train.RunConfig(checkpoint_config=keep),
    ).fit()
    assert [load(checkpoint) for checkpoint, _ in result.best_checkpoints] == [3, 2]
    assert load(result.get_best_checkpoint("loss", "min")) == 2


def test_a_scheduler_does_not_judge_the_training_loss_of_that_name():
    space = steps([(1, 9)] * 3, [(9, 1)] * 3)
    results = sweep(same_name(), space, scheduler=ASHAScheduler(), max_concurrent_trials=1, **LOSS)
    assert len(results[1].metrics_dataframe) == 3


def test_a_closing_report_leaves_a_trial_in_the_ranking(lab):
    def trial(config):
        tune.report({"loss": 9})
        tune.report({"loss": config["x"]})
        if config["x"] == 1:
            tune.report({"test_acc": 0.5})

    best = sweep(trial, grid(x=[2, 1, 3]), **LOSS).get_best_result()
    assert (best.metrics["loss"], best.metrics["test_acc"]) == (1, 0.5)
    assert export()["best_trial"] == "sweep/trial_00001"
    assert not export()["warnings"]


def test_every_view_names_the_same_best_while_the_sweep_is_live(lab):
    def trial(config):
        tune.report({"loss": config["x"]})
        if config["x"] == 1:
            tune.report({"other": 0})
            mark("reported")
            wait_for("go")

    live = tuner(trial, grid(x=[2, 1]), max_concurrent_trials=1, **LOSS)
    run = live.start()
    wait_for("reported")
    eventually(lambda: export()["best_trial"] == "sweep/trial_00001")
    assert live.get_results().get_best_result().config == {"x": 1}
    assert "best trial trial_00001" in " ".join(lab.cli("status", "sweep").output.split())
    mark("go")
    assert run.wait() == "FINISHED"


def test_the_dataframe_has_each_step_once_and_the_export_has_all(lab):
    def trial(config):
        for step in range(load(tune.get_checkpoint(), 0) + 1, 5):
            save(step, {"step": step}) if step == 1 else tune.report({"step": step})
            if step == 3 and not marks("failed"):
                mark("failed")
                raise ConnectionError

    failures = {"failure_config": tune.FailureConfig(retry_on=[ConnectionError])}
    frame = sweep(trial, run=failures)[0].metrics_dataframe
    assert (list(frame["step"]), list(frame["attempt"])) == ([1, 2, 3, 4], [1, 2, 2, 2])
    assert len(lab.cli("export", "sweep", "--metrics").output.splitlines()) == 6


def test_done_ends_a_trial_at_that_report():
    def trial(config):
        for step in range(1, 9):
            save(step, {"step": step, "done": step == 2})
            mark("after", step)

    [result] = sweep(trial)
    assert (result.status, result.metrics["step"], load(result.checkpoint)) == ("FINISHED", 2, 2)
    assert marks("after") == ["1"]


def test_a_trial_that_never_reported_has_a_dict_as_its_metrics():
    assert sweep(lambda config: None)[0].metrics == {}
    assert runs.get("sweep").result()[0].metrics == {}
