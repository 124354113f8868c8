"""Stopping trials early. Trials run one at a time where a verdict depends on their order."""

import itertools
import os
import signal
from datetime import timedelta

import pytest

from runward import runs, train, tune
from runward.tune.schedulers import ASHAScheduler, MedianStoppingRule
from support import eventually
from tests.tune.kit import export, grid, load, mark, marks, save, statuses, sweep, wait_for

pytestmark = pytest.mark.usefixtures("lab")

IN_TURN = {"metric": "acc", "mode": "max", "max_concurrent_trials": 1}


def steady(steps):
    """A trial that reports as fast as it can, and marks each report that returns."""

    def trial(config):
        for _ in range(steps):
            tune.report({"acc": config["acc"]})
            mark(config["acc"])

    return trial


def iterations(results):
    return [result.metrics["training_iteration"] for result in results]


def test_asha_stops_a_fast_trial_at_the_very_report_that_it_judged():
    scheduler = ASHAScheduler(max_t=8, grace_period=2, reduction_factor=2)
    results = sweep(steady(1000), grid(acc=[5, 1, 9, 2]), scheduler=scheduler, **IN_TURN)
    assert iterations(results) == [8, 2, 8, 2]
    assert [len(marks(acc)) for acc in (5, 1, 9, 2)] == [7, 1, 7, 1]


def test_a_trial_stopped_early_is_finished_with_the_reason(capsys):
    results = sweep(steady(3), grid(acc=[5, 1]), scheduler=ASHAScheduler(), **IN_TURN)
    assert (results[1].status, results[1].error, results.num_terminated) == ("FINISHED", None, 2)
    reason = "stopped early: acc=1 at training_iteration 1 is not in the best 25% of 2 trials"
    assert export(1)["exit_code"] == {"status": 0, "name": "SUCCESS", "message": reason}
    assert "2 finished (1 stopped early)" in capsys.readouterr().err


def test_every_rank_of_a_group_stops_at_the_same_report():
    scaling = train.ScalingConfig(num_workers=3)
    trainer = train.DataParallelTrainer(steady(1000), scaling_config=scaling)
    space = {"train_loop_config": grid(acc=[5, 1])}
    results = sweep(trainer, space, scheduler=ASHAScheduler(max_t=6, grace_period=3), **IN_TURN)
    assert iterations(results) == [6, 3]
    assert len(marks(1)) == 3 * 2


def test_the_median_rule_stops_those_below_the_others():
    scheduler = MedianStoppingRule("training_iteration", grace_period=2, min_samples_required=2)
    results = sweep(steady(5), grid(acc=[4, 6, 1, 7]), scheduler=scheduler, **IN_TURN)
    assert iterations(results) == [5, 5, 2, 5]
    assert "median of 5" in export(2)["detail"]


def test_stop_takes_a_dict_of_which_any_goal_is_enough():
    stop = {"acc": 8, "training_iteration": 3}
    assert iterations(sweep(steady(1000), grid(acc=[1, 9]), run={"stop": stop})) == [3, 1]
    assert export(1)["detail"] == "stopped early: acc reached 8"


def test_stop_takes_a_function_of_the_name_and_the_metrics():
    def stop(name, metrics):
        return name == "trial_00001" and metrics["training_iteration"] == 2

    assert iterations(sweep(steady(4), grid(acc=[1, 2]), run={"stop": stop})) == [4, 2]


def test_the_checkpoint_of_the_report_that_stopped_a_trial_is_kept():
    def trial(config):
        for step in itertools.count(1):
            save(step, {"step": step})

    [result] = sweep(trial, run={"stop": {"step": 3}})
    assert load(result.checkpoint) == 3


def test_the_time_budget_stops_what_runs_and_starts_no_more(lab):
    def trial(config):
        wait_for("never")

    budget = timedelta(seconds=3)
    sweep(trial, num_samples=-1, max_concurrent_trials=1, time_budget_s=budget)
    assert statuses() == ["FINISHED"]
    assert export(0)["detail"] == "stopped early: the time budget of 3 s is spent"
    assert export()["status"] == "FINISHED"
    assert not lab.processes()


def test_a_trial_that_never_got_to_start_is_no_success(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    trial = tune.with_resources(lambda config: wait_for("never"), {"cpu": 0.1, "gpu": 1})
    sweep(trial, num_samples=-1, time_budget_s=1)
    assert not export(1)["attempts"]
    assert export(1)["status"] == "ABORTED"


def test_a_mistyped_key_in_stop_gets_one_warning(capsys):
    sweep(steady(3), grid(acc=[1, 2]), run={"stop": {"ac": 1, "training_iteration": 2}})
    [warning] = [line for line in capsys.readouterr().err.splitlines() if "stop names" in line]
    assert "'ac'" in warning
    assert warning.endswith("did you mean 'acc'?")


def test_a_key_in_stop_is_given_until_the_first_validation_to_show_up(capsys):
    def loop():
        save(1, {"loss": 1}, validation=True)
        train.get_all_reported_checkpoints()

    train.DataParallelTrainer(
        loop,
        validation_config=train.ValidationConfig(lambda checkpoint: {"score": 1}),
        run_config=train.RunConfig(stop={"score": 2, "scor": 2}),
    ).fit()
    [warning] = [line for line in capsys.readouterr().err.splitlines() if "stop names" in line]
    assert "'scor'" in warning


class GoodEnough(tune.Stopper):
    found = False

    def __call__(self, trial_id, result):
        self.found |= result["acc"] >= 9
        return False

    def stop_all(self):
        return self.found


def test_a_stopper_works_beside_a_scheduler_and_its_end_of_the_sweep_outlasts_a_resume(lab):
    space, scheduler = grid(acc=[5, 1, 9, 2]), ASHAScheduler(grace_period=2)
    results = sweep(steady(3), space, run={"stop": GoodEnough()}, scheduler=scheduler, **IN_TURN)
    assert iterations(results) == [3, 2, 1]
    assert export(2)["detail"] == "stopped early: GoodEnough.stop_all() said so"
    restored = tune.Tuner.restore(results.experiment_path, param_space=grid(acc=[5, 1, 9, 2, 3]))
    assert iterations(restored.fit()) == [3, 2, 1]
    with pytest.raises(ValueError, match=r"is now grid_search\(\[1, 5\]\)"):
        tune.Tuner.restore(results.experiment_path, param_space=grid(acc=[1, 5])).fit()


def test_a_stopper_stops_a_training_run_too():
    trainer = train.DataParallelTrainer(
        steady(1000), train_loop_config={"acc": 9}, run_config=train.RunConfig(stop=GoodEnough())
    )
    assert (trainer.fit().status, marks(9)) == ("FINISHED", [])


@pytest.mark.parametrize(
    ("stop", "message"),
    [
        (GoodEnough, "an instance, not the class"),
        (type("Foreign", (), {"stop_all": print})(), "derive Foreign from runward.tune.Stopper"),
        ({1: 2}, "names of metrics"),
        ({"acc": "high"}, "must be a number"),
        ("acc", "stop must be a dict"),
    ],
)
def test_a_bad_stop_is_refused(stop, message):
    with pytest.raises(ValueError, match=message):
        tune.RunConfig(stop=stop)


def test_an_errored_trial_is_no_success_because_its_sweep_has_since_stopped():
    def trial(config):
        assert config["acc"] == 9
        tune.report(config)

    for _ in range(2):
        sweep(trial, grid(acc=[1, 2, 9, 3]), run={"stop": GoodEnough()}, **IN_TURN)
        assert [each["status"] for each in export()["trials"]] == ["ERRORED"] * 2 + ["FINISHED"]


def test_a_late_verdict_on_a_lost_attempt_does_not_release_the_next_one():
    def loop():
        mark("attempt", os.getpid())
        for k in (0,) if len(marks("attempt")) == 1 else (1, 2):
            train.report({"k": k})

    def stop(_, metrics):
        if metrics["k"] == 0:
            os.kill(int(marks("attempt")[0]), signal.SIGKILL)
            eventually(lambda: runs.get("r").export()["metrics"] == {"k": 1})
        return metrics["k"] == 1

    result = train.DataParallelTrainer(loop, run_config=train.RunConfig("r", stop=stop)).fit()
    assert list(result.metrics_dataframe["k"]) == [1]
