"""What a trial runs, and how trials share the machine."""

import os
import signal

import pytest

from runward import train, tune
from runward._model.errors import UsageError
from runward._os.hardware import cores
from runward.train.collective import all_gather
from tests.tune.kit import export, grid, load, mark, marks, save, sweep, wait_for

pytestmark = pytest.mark.usefixtures("lab")


def most_at_once(results):
    attempts = [attempt for index in range(len(results)) for attempt in export(index)["attempts"]]
    return max(
        sum(other["started_at"] <= one["started_at"] < other["ended_at"] for other in attempts)
        for one in attempts
    )


def meeting(count):
    """A trial that can end only once so many have started."""

    def trial(config):
        mark("started")
        wait_for("started", count)
        tune.report({"gpus": os.environ["CUDA_VISIBLE_DEVICES"]})

    return trial


def test_each_trial_gets_its_config_and_a_fresh_process(lab):
    seen = []

    def trial(config):
        seen.append(config["x"])
        tune.report({"seen": seen, "pid": os.getpid(), "name": tune.get_context().get_trial_name()})

    results = sweep(trial, grid(x=range(4)))
    assert [result.metrics["seen"] for result in results] == [[0], [1], [2], [3]]
    assert len({result.metrics["pid"] for result in results}) == 4
    assert results[3].metrics["name"] == "trial_00003"
    assert not lab.processes()


def test_a_returned_dict_is_the_last_report():
    def trial(config):
        return {"score": config["x"] ** 2, "model": object()}

    best = sweep(trial, grid(x=[3, -1, 2]), metric="score", mode="min").get_best_result()
    assert (best.config, best.metrics["score"]) == ({"x": -1}, 1)


def test_any_other_returned_value_is_no_report():
    def trial():
        tune.report({"score": 1})
        return 7

    [result] = sweep(trial)
    assert (result.metrics["training_iteration"], result.return_value) == (1, 7)


def test_a_trainers_trial_is_a_group_sized_and_configured_by_the_space():
    def loop(config):
        train.report({"ranks": all_gather(train.get_context().get_world_rank()), **config})

    trainer = train.DataParallelTrainer(loop, train_loop_config={"opt": {"lr": 0, "decay": 9}})
    space = {
        "train_loop_config": {"opt": grid(lr=[1, 2])},
        "scaling_config": train.ScalingConfig(num_workers=tune.grid_search([1, 3])),
    }
    found = [(r.metrics["ranks"], r.metrics["opt"]) for r in sweep(trainer, space)]
    assert found == [(ranks, {"lr": lr, "decay": 9}) for ranks in ([0], [0, 1, 2]) for lr in (1, 2)]


def test_a_trial_that_loses_a_worker_restarts_alone_from_its_own_checkpoint():
    def loop(config):
        start = load(train.get_checkpoint())
        if start is None:
            save(config["x"])
            if config["x"] == 2 and train.get_context().get_world_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        all_gather(None)
        train.report({"start": start})

    trainer = train.DataParallelTrainer(loop, scaling_config=train.ScalingConfig(num_workers=2))
    results = sweep(trainer, {"train_loop_config": grid(x=[1, 2])})
    assert [result.metrics["start"] for result in results] == [None, 2]
    assert [len(export(index)["attempts"]) for index in range(2)] == [1, 2]


def test_by_default_there_is_a_trial_for_each_core():
    count = min(cores(), 8)
    results = sweep(meeting(count), num_samples=count + 2)
    assert results.num_terminated == count + 2
    assert count <= most_at_once(results) <= cores()


def test_trials_share_the_cores_by_what_they_ask_for():
    results = sweep(tune.with_resources(meeting(3), {"cpu": cores() / 3}), num_samples=7)
    assert (results.num_terminated, most_at_once(results)) == (7, 3)


def test_max_concurrent_trials_caps_what_would_fit():
    trial = tune.with_resources(meeting(2), {"cpu": 0.01})
    results = sweep(trial, num_samples=6, max_concurrent_trials=2)
    assert (results.num_terminated, most_at_once(results)) == (6, 2)


def test_a_trial_larger_than_the_machine_runs_alone():
    trial = tune.with_resources(lambda config: None, lambda config: config)
    assert sweep(trial, grid(cpu=[0.1, 0.1, cores() + 1, 0.1, 0.1])).num_terminated == 5
    [large], *small = (export(index)["attempts"] for index in (2, 0, 1, 3, 4))
    for [other] in small:
        assert other["ended_at"] <= large["started_at"] or large["ended_at"] <= other["started_at"]


def test_halves_of_gpus_are_packed_two_to_a_device(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    results = sweep(tune.with_resources(meeting(4), {"cpu": 0.01, "gpu": 0.5}), num_samples=6)
    assert [result.metrics["gpus"] for result in results][:4] == ["3", "3", "5", "5"]
    assert (results.num_terminated, most_at_once(results)) == (6, 4)


def test_more_gpus_than_exist_are_refused_before_anything_starts(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(UsageError, match="needs 2 GPUs, but this machine has 1"):
        sweep(tune.with_resources(lambda config: mark("ran"), {"gpu": 2}))
    assert not marks("ran")


def test_validations_run_though_the_trials_that_wait_for_them_fill_the_machine():
    def loop():
        save(1, validation=True)
        train.report(train.get_all_reported_checkpoints()[0].metrics)

    trainer = train.DataParallelTrainer(
        loop,
        scaling_config=train.ScalingConfig(resources_per_worker={"CPU": cores()}),
        validation_config=train.ValidationConfig(lambda _: {"ok": 1}, resources={"CPU": cores()}),
    )
    assert [result.metrics["ok"] for result in sweep(trainer, num_samples=3)] == [1, 1, 1]


def test_with_parameters_stores_data_once_and_a_trials_writes_stay_its_own(lab):
    import numpy as np

    def trial(config, data):
        data[0] += 1
        tune.report({"sum": data.sum()})

    data = np.ones(1_000_000)
    dressed = tune.with_parameters(tune.with_resources(trial, {"cpu": 0.5}), data=data)
    assert [result.metrics["sum"] for result in sweep(dressed, num_samples=4)] == [1_000_001] * 4
    files = [path for path in lab.storage.rglob("*") if ".source" not in str(path)]
    stored = sum(path.stat().st_size for path in files if path.is_file())
    assert data.nbytes < stored < 1.1 * data.nbytes


def a_trainer(**options):
    return train.DataParallelTrainer(lambda config: None, **options)


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: tune.Tuner("PPO"), "must be a function"),
        (lambda: tune.Tuner(lambda: None, param_space={"x": 1}), "must take the trial's config"),
        (lambda: tune.Tuner(a_trainer(), param_space={"lr": 1}), "\"train_loop_config\": {'lr'"),
        (
            lambda: tune.Tuner(a_trainer(train_loop_config={"opt": grid(lr=[1, 2])})),
            "searches 'opt/lr'.*param_space",
        ),
        (lambda: tune.with_resources(a_trainer(), {"cpu": 1}), "a trainer has scaling_config"),
        (lambda: tune.with_resources(print, {"TPU": 1}), "and 'memory', not 'TPU'"),
        (lambda: tune.with_resources(print, {"memory": 16}), "is in bytes"),
        (lambda: tune.TuneConfig(chdir_to_trial_dir=True), "get_trial_dir"),
        (lambda: tune.TuneConfig(num_sample=2), "did you mean 'num_samples'"),
        (lambda: tune.TuneConfig(metric="loss"), "both metric and mode"),
        (lambda: tune.TuneConfig(num_samples=0), "at least 1"),
        (lambda: tune.TuneConfig(scheduler=tune.schedulers.ASHAScheduler), r"ASHAScheduler\(\)"),
        (
            lambda: sweep(lambda c: None, scheduler=tune.schedulers.ASHAScheduler()),
            "what is better",
        ),
    ],
)
def test_a_mistake_is_refused_with_advice_and_leaves_nothing(lab, make, advice):
    with pytest.raises(UsageError, match=advice):
        make()
    assert not lab.storage.exists()
