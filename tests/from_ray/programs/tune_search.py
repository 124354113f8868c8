"""Grids, dependent values, parameters, resources, and Optuna under a limit on concurrency."""

import json
import os

from ray import tune
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter
from ray.tune.search.optuna import OptunaSearch


def fit(trainable, space, **settings):
    return tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(**settings),
        run_config=tune.RunConfig(storage_path=os.path.abspath("results")),
    ).fit()


def with_data(config, data):
    return {"total": sum(data) * config["model"]["width"]}


grid = fit(
    tune.with_resources(tune.with_parameters(with_data, data=[1, 2, 3]), {"cpu": 1}),
    {
        "depth": tune.grid_search([1, 2]),
        "act": {"grid_search": ["relu", "tanh"]},
        "model": {"width": tune.sample_from(lambda config: 8 * config["depth"])},
        "lr": tune.loguniform(1e-4, 1e-1),
    },
)


def parabola(config):
    tune.report({"loss": (config["x"] - 2) ** 2})


pinned = fit(
    parabola,
    {"x": tune.randint(10, 20)},
    search_alg=BasicVariantGenerator(points_to_evaluate=[{"x": 2}]),
    num_samples=2,
)

searcher = OptunaSearch(points_to_evaluate=[{"x": 1.5, "kind": "b"}], seed=7)
searched = fit(
    parabola,
    {"x": tune.uniform(-10, 10), "kind": tune.choice(["a", "b"])},
    search_alg=ConcurrencyLimiter(searcher, max_concurrent=1),
    metric="loss",
    mode="min",
    num_samples=3,
)


def space(trial):
    trial.suggest_int("x", 2, 2)
    return {"note": "constant"}


defined = fit(parabola, None, search_alg=OptunaSearch(space, metric="loss", mode="min"))

seen = {
    "grid": sorted([r.config["depth"], r.config["act"], r.metrics["total"]] for r in grid),
    "drawn within bounds": all(1e-4 <= result.config["lr"] <= 1e-1 for result in grid),
    "pinned": sorted(min(result.config["x"], 10) for result in pinned),
    "by Optuna": sorted([round(r.config["x"], 6), r.config["kind"]] for r in searched),
    "best by Optuna": searched.get_best_result().config,
    "defined by run": defined[0].config,
}
print(json.dumps(seen))
