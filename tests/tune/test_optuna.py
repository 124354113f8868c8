import subprocess
import sys
from dataclasses import dataclass

import cloudpickle
import numpy as np
import optuna
import pytest
from optuna import distributions, samplers

from runward import tune
from runward._model.errors import UsageError
from runward._model.spec import Objective
from runward.tune.search.optuna import OptunaSearch

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")

LOSS = Objective("loss", "min")
X = {"x": tune.uniform(0, 1)}


@dataclass(frozen=True)
class Scaling:
    workers: object


class Opaque:
    def __init__(self, size):
        self.size = size


class Sweep:
    """Drives a searcher as controllers do: from its pickle, with the history replayed."""

    def __init__(self, space, searcher=None, objective=LOSS, num_samples=-1, seed=0):
        searcher = searcher or OptunaSearch()
        searcher._plan(space, num_samples, [objective] if objective else [])
        self.pickled = cloudpickle.dumps(searcher)
        self.seed = seed
        self.configs, self.results = [], {}
        self.resume()

    def resume(self):
        self.searcher = cloudpickle.loads(self.pickled)
        self.searcher._start(self.seed, print)
        for index, config in enumerate(self.configs):
            self.searcher._recall(index, cloudpickle.loads(cloudpickle.dumps(config)))
        for index, metrics in self.results.items():
            self.searcher._tell(index, metrics, stopped_early=False)

    def run(self, count, measure=lambda config: {"loss": 0.0}):
        """With `measure=None`, the trials are left running."""
        for index in range(len(self.configs), len(self.configs) + count):
            if (config := self.searcher._suggest(index)) is None:
                break
            self.configs.append(config)
            if measure:
                self.results[index] = measure(config)
                self.searcher._tell(index, self.results[index], stopped_early=False)
        return self.configs

    @property
    def history(self):
        return [(t.params, t.state.name, t.value) for t in self.searcher._study.trials]


@pytest.mark.parametrize(("mode", "best"), [("min", 0), ("max", 1)])
def test_it_closes_in_on_the_best(mode, best):
    sweep = Sweep(X, objective=Objective("x", mode))
    sweep.run(30, dict)
    assert np.median([abs(config["x"] - best) for config in sweep.configs[15:]]) < 0.2


def test_the_seed_decides_the_points():
    def points(seed, own=None):
        return Sweep(X, OptunaSearch(seed=own), seed=seed).run(3)

    assert points(1) == points(1) == points(2**40, own=1) != points(2)


def test_it_ends_at_num_samples():
    assert len(Sweep(X, num_samples=3).run(5)) == 3


def test_values_keep_to_their_domains():
    space = {
        "net": {"sizes": [tune.randint(1, 3), tune.qlograndint(1, 6, 2)], "name": "mlp"},
        "drop": tune.quniform(0.1, 0.3, 0.1),
        "lr": tune.qloguniform(0.1, 0.3, 0.1),
        "scaling": Scaling(tune.qrandint(2, 4, 2)),
    }
    found = Sweep(space, OptunaSearch(sampler=samplers.RandomSampler(0))).run(60)
    sizes = {tuple(config["net"]["sizes"]) for config in found}
    assert sizes == {(a, b) for a in (1, 2) for b in (2, 4, 6)}
    assert {c["drop"] for c in found} == {c["lr"] for c in found} == {0.1, 0.2, 0.3}
    assert {config["scaling"] for config in found} == {Scaling(2), Scaling(4)}
    assert {config["net"]["name"] for config in found} == {"mlp"}


def test_distributions_are_laid_over_the_param_space():
    own = {
        "opt/lr": distributions.FloatDistribution(1, 2),
        "odd": distributions.IntDistribution(1, 3, step=2),
        "act": distributions.CategoricalDistribution(["relu"]),
    }
    for config in Sweep({"opt": {"name": "sgd"}}, OptunaSearch(own)).run(5):
        assert 1 <= config["opt"].pop("lr") <= 2
        assert config.pop("odd") in (1, 3)
        assert config == {"opt": {"name": "sgd"}, "act": "relu"}


def define(trial):
    if trial.suggest_categorical("kind", ["deep", "flat"]) == "deep":
        trial.suggest_int("net/depth", 2, 9)
    return {"epochs": 3}


def test_a_function_may_define_the_space():
    searcher = OptunaSearch(define, points_to_evaluate=[{"kind": "deep", "net/depth": 5}])
    found = Sweep({"net": {"width": 8}}, searcher).run(10)
    assert found[0] == {"kind": "deep", "net": {"width": 8, "depth": 5}, "epochs": 3}
    assert {"kind": "flat", "net": {"width": 8}, "epochs": 3} in found


def test_points_come_first_and_only_once():
    space = {"opt": {"lr": tune.uniform(0, 1)}, "size": tune.choice([[1], [2]]), "epochs": 1}
    points = [{"opt": {"lr": 0.5}, "size": [2], "epochs": 9}, {"opt/lr": 0.25}]
    sweep = Sweep(space, OptunaSearch(points_to_evaluate=points))
    assert sweep.run(1) == points[:1]
    sweep.resume()
    second, third = sweep.run(2)[1:]
    assert second["opt"]["lr"] == 0.25
    assert third["opt"]["lr"] not in (0.5, 0.25)


def test_a_trial_without_a_number_has_failed():
    results = iter([None, {}, {"loss": float("nan")}, {"loss": {"$float": "NaN"}}, {"loss": 2}])
    sweep = Sweep(X)
    sweep.run(5, lambda config: next(results))
    assert [state for _, state, _ in sweep.history] == ["FAIL"] * 4 + ["COMPLETE"]


AWKWARD = {
    "lr": tune.loguniform(1e-4, 1),
    "function": tune.choice([lambda x: x, lambda x: -x, abs]),
    "object": tune.choice([Opaque(1), Opaque(2)]),
    "array": tune.choice([np.zeros(2), np.ones(2)]),
    "alike": tune.choice([1, 1.0, True, float("nan")]),
    "scaling": Scaling(tune.randint(1, 9)),
    "opt": tune.choice(
        [
            None,
            {"name": "sgd", "momentum": tune.uniform(0, 1)},
            {"name": "rms", "momentum": tune.uniform(0, 1)},
            tune.choice(["adam", "lion"]),
        ]
    ),
}


@pytest.mark.parametrize(("space", "own"), [(AWKWARD, None), ({}, define)])
def test_a_resume_rebuilds_the_study(space, own):
    sweep = Sweep(space, OptunaSearch(own))
    sweep.run(16, lambda config: {"loss": len(sweep.configs)})
    sweep.run(1, lambda config: None)
    sweep.run(2, None)
    before = sweep.history
    sweep.resume()
    assert sweep.history == before


def test_a_choice_that_is_not_recognised_teaches_nothing():
    sweep = Sweep({"a": tune.choice([Opaque(1), Opaque(2)])})
    sweep.run(2)[0]["a"] = Opaque(3)
    sweep.resume()
    assert [state for _, state, _ in sweep.history] == ["FAIL", "COMPLETE"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: None,
        lambda: samplers.RandomSampler(seed=0),
        lambda: samplers.TPESampler(seed=0, n_startup_trials=2),
        lambda: samplers.QMCSampler(seed=0),
        lambda: samplers.NSGAIISampler(seed=0, population_size=50),
    ],
)
def test_no_point_comes_again_after_a_resume(make):
    sweep = Sweep(X, OptunaSearch(sampler=make()))
    for measure in (lambda config: {"loss": config["x"]}, None, None):
        sweep.run(5, measure)
        sweep.resume()
    assert len({config["x"] for config in sweep.configs}) == 15


@pytest.mark.parametrize("measure", [None, lambda config: {"loss": 0}])
def test_a_grid_is_covered_once_and_then_ends(measure):
    grid = {"a": ["x", "y", "z"], "b": [1, 2]}
    space = {name: tune.choice(values) for name, values in grid.items()}
    sweep = Sweep(space, OptunaSearch(sampler=samplers.GridSampler(grid)))
    for _ in range(3):
        sweep.run(4, measure)
        sweep.resume()
    found = sorted((config["a"], config["b"]) for config in sweep.configs)
    assert found == [(a, b) for a in "xyz" for b in (1, 2)]


def test_its_own_objective_serves_when_the_sweep_has_none():
    searcher = OptunaSearch(metric="acc", mode="max")
    assert searcher._own_objectives == (Objective("acc", "max"),)
    sweep = Sweep(X, searcher, objective=None)
    sweep.run(1, lambda config: {"acc": 0.5})
    assert sweep.history[0][2] == 0.5


@pytest.mark.parametrize(
    ("space", "arguments", "cause"),
    [
        ({"a": {"b": tune.grid_search([1])}}, {}, "'a/b'.*Use choice"),
        ({"a": tune.choice([tune.sample_from(lambda: 1)])}, {}, "in the trainable"),
        ({"a": tune.randn()}, {}, "Use uniform"),
        ({"a": 1}, {}, "nothing to search"),
        (X, {"space": define}, "param_space searches 'x'"),
        ({}, {"space": lambda trial: 0.5}, "dict or None"),
        ({}, {"space": lambda trial: {"a": -trial.suggest_int("a", 1, 2)}}, "another name"),
        (X, {"metric": "acc"}, "the sweep has metric='loss'"),
        (X, {"mode": "max"}, "the sweep has metric='loss'"),
        (X, {"metric": ["a", "b"], "mode": "min"}, "a mode for each metric"),
        (X, {"sampler": samplers.RandomSampler}, "such as"),
        (X, {"sampler": samplers.RandomSampler(), "seed": 0}, "to your sampler"),
        (X, {"storage": "x"}, "Tuner.restore"),
        (X, {"points_to_evaluate": [{"x": "high"}]}, "must be a number"),
        ({"a": tune.choice([1])}, {"points_to_evaluate": [{"a": 2}]}, "not one of the choices"),
    ],
)
def test_a_mistake_is_named(space, arguments, cause):
    with pytest.raises(UsageError, match=cause):
        Sweep(space, OptunaSearch(**arguments)).run(1)


def test_it_needs_an_objective():
    with pytest.raises(UsageError, match="give TuneConfig a metric"):
        Sweep(X, objective=None)


def test_the_extra_is_named_when_optuna_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(UsageError, match=r'pip install "\.\[optuna\]"'):
        OptunaSearch()


def test_nothing_reaches_the_console():
    code = """
import optuna
from runward.tune import uniform
from runward.tune.search.optuna import OptunaSearch
searcher = OptunaSearch(metric="loss", mode="min")
searcher._plan({"x": uniform(0, 1)}, 2, [])
searcher._start(0, print)
searcher._recall(0, {"x": 0.5})
searcher._suggest(1)
searcher._tell(0, {"loss": 1}, stopped_early=False)
searcher._tell(1, None, stopped_early=False)
print(optuna.logging.get_verbosity())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{optuna.logging.INFO}\n", "")
