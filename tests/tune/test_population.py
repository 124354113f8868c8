"""Trials that pause and clone."""

import os
import random
import signal
from pathlib import Path

import pytest

from runward import runs, train, tune
from runward._model.errors import UsageError
from runward.tune._space import mutations
from runward.tune.schedulers import HyperBandScheduler, PopulationBasedTraining
from support import eventually
from tests.tune.kit import export, grid, load, mark, marks, save, statuses, sweep, tuner

pytestmark = pytest.mark.usefixtures("lab")

RATES = [1.0, 2.0, 3.0, 4.0]


def climb(config):
    """The score is the sum of the rates that made it, which the checkpoint lists."""
    rates = load(train.get_checkpoint(), [])
    while len(rates) < 8:
        rates.append(config["lr"])
        mark("step", f"{train.get_context().get_trial_name()} {len(rates)}")
        if os.environ.get("FAULTY") and random.random() < 0.15:
            os.kill(os.getpid(), signal.SIGKILL)
        save(rates, {"score": sum(rates)})


def pbt(**settings):
    settings.setdefault("hyperparam_mutations", {"lr": tune.uniform(0.5, 9)})
    return PopulationBasedTraining("training_iteration", perturbation_interval=2, **settings)


def population(trainable=climb, scheduler=None, **settings):
    settings = {"metric": "score", "mode": "max", "seed": 3, **settings}
    return tuner(trainable, grid(lr=RATES), scheduler=scheduler or pbt(), **settings)


def outcome(results):
    return [(result.config, load(result.checkpoint), result.lineage) for result in results]


def check_truth(results):
    """A result's metrics, config, checkpoint and lineage all tell of the same training."""
    for result in results:
        rates, stages = load(result.checkpoint), result.lineage
        told = [
            next(s["config"]["lr"] for s in reversed(stages) if s["first_report"] <= report)
            for report in range(1, 9)
        ]
        assert (rates, result.metrics["score"]) == (told, sum(told))
        assert result.config == {"lr": rates[-1]}


def test_a_population_larger_than_its_slots_competes_in_rounds_and_loses_no_step():
    kept = tune.CheckpointConfig(num_to_keep=1)
    results = population(max_concurrent_trials=1, run={"checkpoint_config": kept}).fit()
    check_truth(results)
    assert [(int(line.split()[1]) + 1) // 2 for line in marks("step")] == sorted([1, 2, 3, 4] * 8)
    assert [stage["trial"] for stage in results[0].lineage[:1]] == ["trial_00003"]
    assert [len(os.listdir(Path(result.path, "checkpoints"))) for result in results] == [1] * 4
    assert export(0)["lineage"] == results[0].lineage
    assert export()["detail"] == "4 of 4 trials finished"


def test_neither_slots_nor_killed_workers_nor_killed_controllers_change_the_result(lab):
    expected = outcome(population(max_concurrent_trials=1).fit())
    source = """
        from runward import tune
        from tests.tune.test_population import population

        population(run={"failure_config": tune.FailureConfig(-1)}).fit()
    """
    os.rename(lab.storage, lab.path / "unbroken")
    for _ in range(4):
        before, program = len(marks("step")), lab.start_python(source, FAULTY="1")
        eventually(
            lambda p=program, n=before: len(marks("step")) > n + 6 or p.process.poll() is not None
        )
        program.process.kill()
        program.wait()
    lab.python(source)
    assert outcome(runs.get("sweep").result()) == expected


def test_without_rounds_no_trial_waits_for_a_slow_one():
    def trial(config):
        if train.get_context().get_trial_name() == "trial_00000":
            eventually(lambda: sum(line.endswith(" 8") for line in marks("step")) >= 2)
        climb(config)

    check_truth(population(trial, pbt(synch=False), max_concurrent_trials=2).fit())


def test_checkpoints_at_a_url_are_cloned_there(lab):
    kept = tune.CheckpointConfig(num_to_keep=1)
    results = population(
        run={"storage_path": f"local://{lab.path}/bucket", "checkpoint_config": kept}
    ).fit()
    assert any(result.lineage[1:] for result in results)
    for result in results:
        [folder] = (
            lab.path / "bucket" / "sweep" / Path(result.path).name / "checkpoints"
        ).iterdir()
        assert sum(load(train.Checkpoint(folder))) == result.metrics["score"]


def test_a_trainer_is_compared_on_its_validations():
    def loop(config):
        rates = load(train.get_checkpoint(), [])
        while len(rates) < 5:
            rates.append(config["lr"])
            save(rates, {"score": -sum(rates)}, validation=True)

    trainer = train.DataParallelTrainer(
        loop,
        scaling_config=train.ScalingConfig(2),
        validation_config=train.ValidationConfig(lambda saved: {"score": sum(load(saved))}),
    )
    scheduler = pbt(hyperparam_mutations={"train_loop_config": {"lr": [1.0, 5.0, 6.0]}})
    space = {"train_loop_config": grid(lr=[1.0, 5.0])}
    results = sweep(trainer, space, metric="score", mode="max", scheduler=scheduler)
    assert [load(result.checkpoint)[:2] for result in results] == [[5, 5]] * 2
    assert [result.metrics["score"] for result in results] == [
        sum(load(r.checkpoint)) for r in results
    ]


@pytest.mark.parametrize("report", ["state.report", "train.report"])
def test_with_a_state_the_mutated_values_take_effect(lab, report):
    lab.python(
        f"""
        import torch
        from runward import train, tune
        from runward.train.torch import State, TorchTrainer, prepare_model
        from tests.tune.test_population import pbt


        def loop(config):
            model = torch.nn.Linear(1, 1, bias=False)
            torch.nn.init.zeros_(model.weight)
            optimizer = torch.optim.SGD(model.parameters(), config["lr"])
            wrapped = prepare_model(model)
            state = State(model=wrapped, optimizer=optimizer)
            for _ in state.batches(range(14), epochs=1):
                optimizer.zero_grad()
                wrapped(-torch.ones(1)).backward()
                optimizer.step()
                if state.step % 2:
                    {report}({{"score": model.weight.item()}})


        results = tune.Tuner(
            TorchTrainer(loop, scaling_config=train.ScalingConfig(2)),
            param_space={{"train_loop_config": {{"lr": tune.grid_search([1.0, 4.0])}}}},
            tune_config=tune.TuneConfig(
                metric="score",
                mode="max",
                scheduler=pbt(
                    hyperparam_mutations={{"train_loop_config": {{"lr": lambda: 0}}}},
                    resample_probability=0,
                    perturbation_factors=[2],
                ),
            ),
        ).fit()
        stages = results[0].lineage
        schedule = [(s["first_report"], s["config"]["train_loop_config"]["lr"]) for s in stages]
        assert schedule == [(1, 4), (3, 8), (5, 16), (7, 32)], schedule
        scores = [result.metrics["score"] for result in results]
        assert scores == [4 * (4 + 8 + 16) + 2 * 32, 4 * (4 + 8 + 16) + 2 * 16], scores
        """
    )


def test_a_population_that_saves_nothing_is_told_so(capfd):
    def trial(config):
        for step in range(6):
            tune.report({"score": step})

    assert population(trial).fit().num_terminated == 4
    assert capfd.readouterr().err.count("neither compared with the others nor cloned") == 1


def test_hyperband_halves_each_bracket_once_all_its_trials_have_come():
    scheduler = HyperBandScheduler(max_t=4, reduction_factor=2)
    results = sweep(
        climb, grid(lr=[*range(1, 11)]), metric="score", mode="max", scheduler=scheduler
    )
    assert [r.metrics["training_iteration"] for r in results] == [4, 4, 4, 2, 4, 4, 1, 1, 2, 4]
    assert len(marks("step")) == len(set(marks("step")))
    details = [trial["detail"] for trial in export()["trials"]]
    assert details[8:] == [
        "stopped early: score=18 at training_iteration 2 "
        "is not among the best 1 of its bracket's 2",
        "complete: training_iteration reached max_t=4",
    ]


def test_a_paused_population_can_be_aborted_and_resumed(lab):
    def trial(config):
        if config["lr"] == 4.0:
            eventually(Path("go").exists)
        climb(config)

    run = population(trial).start()
    eventually(lambda: statuses() == ["PAUSED"] * 3 + ["RUNNING"])
    assert (run.status, export(0)["detail"]) == (
        "RUNNING",
        "paused by the scheduler, until its next turn",
    )
    run.abort()
    Path("go").touch()
    run.resume()
    check_truth(run.result())


def test_mutations_keep_to_their_domains_and_lists():
    ways = mutations.checked(
        {
            "momentum": tune.uniform(0.5, 0.99),
            "deep": {"n": tune.randint(1, 9)},
            "act": ("a", "b", "c"),
        }
    )
    mutator = mutations.Mutator(random.Random(0), 0.0, [1.5])
    config = {"momentum": 0.9, "deep": {"n": 3, "other": 1}, "act": "a"}
    changed = [mutator.mutated(config, ways) for _ in range(20)]
    assert {each.pop("act") for each in changed} == {"a", "b"}
    assert changed == [{"momentum": 0.99, "deep": {"n": 4, "other": 1}}] * 20
    assert mutations.filled({"act": "z"}, ways, random.Random(0)).keys() == config.keys()


def test_pb2_learns_where_the_gains_are(lab):
    lab.python(
        """
        from runward import train, tune
        from runward.tune.schedulers.pb2 import PB2
        from tests.tune.kit import grid, load, save, sweep


        def trial(config):
            step, score = load(train.get_checkpoint(), (0, 0))
            for step in range(step + 1, 9):
                score += 1 - abs(config["x"] - 0.7)
                save((step, score), {"score": score})


        scheduler = PB2("training_iteration", None, None, 1, {"x": [0.0, 1.0]}, 0.5)
        space = grid(x=[0.0, 0.1, 0.2, 0.3])
        results = sweep(trial, space, metric="score", mode="max", scheduler=scheduler, seed=0)
        assert abs(results.get_best_result().config["x"] - 0.7) < 0.15
        """
    )


@pytest.mark.parametrize(
    ("make", "told"),
    [
        (lambda: pbt(hyperparam_mutations={}), "hyperparam_mutations or custom_explore_fn"),
        (lambda: pbt(hyperparam_mutations={"lr": 0.1}), r"mutations\['lr'\] needs a list"),
        (lambda: pbt(quantile_fraction=0.6), "from 0 to 0.5"),
        (lambda: population(num_samples=-1).fit(), "the population's size"),
        (lambda: HyperBandScheduler(max_t=0), "at least 1"),
    ],
)
def test_a_mistake_is_named(make, told):
    with pytest.raises(UsageError, match=told):
        make()
