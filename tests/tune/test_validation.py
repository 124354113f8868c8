"""Ranking on a metric that asynchronous validation produces."""

import pytest

from runward import runs, train, tune
from runward.tune.schedulers import ASHAScheduler
from runward.tune.search.optuna import OptunaSearch
from support import eventually
from tests.tune.kit import export, grid, load, mark, save, statuses, sweep, tuner, wait_for

pytestmark = pytest.mark.usefixtures("lab")

RANKED = {"metric": "val", "mode": "max"}


def validated(loop, validate=None):
    """By default, a checkpoint's score is what it holds."""
    config = train.ValidationConfig(validate or (lambda checkpoint: {"val": load(checkpoint)}))
    return train.DataParallelTrainer(loop, validation_config=config)


def following_curves(validate=None):
    def loop(config):
        for step, score in enumerate(config["curve"]):
            save(score, {"step": step}, validation=True)

    return validated(loop, validate)


def curves(*listed):
    return {"train_loop_config": grid(curve=listed)}


def test_the_best_result_carries_the_checkpoint_that_earned_it(capsys):
    keep_one = {"checkpoint_config": tune.CheckpointConfig(num_to_keep=1)}
    space = curves([5, 6, 7], [1, 9, 2], [float("nan")])
    best = sweep(following_curves(), space, run=keep_one, **RANKED).get_best_result()
    assert (best.metrics["val"], best.metrics["step"], load(best.checkpoint)) == (9, 1, 9)
    assert best.checkpoint.path in capsys.readouterr().err
    assert runs.get("sweep").result().get_best_result() == best
    assert export()["best_trial"] == "sweep/trial_00001"


def test_a_metric_named_only_afterwards_gets_its_own_checkpoint():
    results = sweep(following_curves(), curves([5, 6], [3, 1, 9]))
    assert load(results.get_best_result("val", "min").checkpoint) == 1


def test_a_checkpoint_that_was_deleted_is_not_replaced_by_one_that_scored_otherwise():
    keep_one = {"checkpoint_config": tune.CheckpointConfig(num_to_keep=1)}
    best = sweep(following_curves(), curves([9, 1, 2]), run=keep_one).get_best_result("val", "max")
    assert (best.metrics["val"], best.checkpoint) == (9, None)


def test_a_scheduler_stops_a_trial_when_its_validation_arrives():
    def loop(config):
        save(config["score"], validation=True)
        if config["score"] == 1:
            wait_for("never")

    space = {"train_loop_config": grid(score=[5, 1])}
    sweep(validated(loop), space, scheduler=ASHAScheduler(), max_concurrent_trials=1, **RANKED)
    assert statuses() == ["FINISHED", "FINISHED"]
    assert export(1)["detail"].startswith("stopped early: val=1 at training_iteration 1")


def test_stop_sees_validation_metrics_too():
    def loop():
        save(9, validation=True)
        wait_for("never")

    sweep(validated(loop), run={"stop": {"val": 9}})
    assert export(0)["detail"] == "stopped early: val reached 9"


def test_a_searcher_is_told_the_best_validation_of_each_trial():
    def space(trial):
        told = [done.value for done in trial.study.trials if done.value is not None]
        peak = trial.suggest_int("train_loop_config/peak", 10, 1000)
        return {"train_loop_config": {"curve": [1, peak, 2], "told": told}}

    searcher = OptunaSearch(space)
    results = sweep(
        following_curves(), search_alg=searcher, num_samples=3, max_concurrent_trials=1, **RANKED
    )
    first, second, third = (result.config["train_loop_config"] for result in results)
    assert third["told"] == [first["peak"], second["peak"]]


def test_the_sweep_is_terminal_only_once_its_last_validation_is(lab):
    def validate(checkpoint):
        wait_for("go")
        return {"val": load(checkpoint)}

    run = tuner(following_curves(validate), curves([4]), **RANKED).start()
    waiting = ["workers done, 1 validation pending"]
    eventually(lambda: [trial["detail"] for trial in export()["trials"]] == waiting)
    assert (run.status, statuses()) == ("RUNNING", ["RUNNING"])
    mark("go")
    assert run.result().get_best_result().metrics["val"] == 4
    assert run.status == "FINISHED"


def test_validations_that_fail_are_told_once_and_the_rest_decide(capsys):
    trainer = following_curves(lambda checkpoint: {"val": 1 / load(checkpoint)})
    results = sweep(trainer, curves([0, 4], [2, 0], [0]), **RANKED)
    assert (results.num_terminated, load(results.get_best_result().checkpoint)) == (3, 2)
    printed = capsys.readouterr().err
    assert printed.count("Traceback") == 1
    assert "2 validated, 3 failed" in printed


def test_max_t_holds_before_any_validation_has_returned():
    def loop():
        for epoch in range(1, 41):
            train.report({"epoch": epoch, "loss": 1 / epoch})

    trainer = train.DataParallelTrainer(
        loop, validation_config=train.ValidationConfig(lambda _: {})
    )
    scheduler = tune.schedulers.ASHAScheduler(time_attr="epoch", max_t=5)
    assert sweep(trainer, metric="loss", mode="min", scheduler=scheduler)[0].metrics["epoch"] == 5
