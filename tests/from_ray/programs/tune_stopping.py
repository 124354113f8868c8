"""Every way of stopping early. Trials go one at a time, so that verdicts don't depend on luck."""

import json
import os

from ray import tune
from ray.tune import Stopper
from ray.tune.schedulers import ASHAScheduler, MedianStoppingRule


def climb(config):
    for step in range(1, 9):
        tune.report({"height": config["pace"] * step})


def iterations(paces, stop=None, scheduler=None):
    results = tune.Tuner(
        climb,
        param_space={"pace": tune.grid_search(paces)},
        tune_config=tune.TuneConfig(
            metric="height", mode="max", scheduler=scheduler, max_concurrent_trials=1
        ),
        run_config=tune.RunConfig(storage_path=os.path.abspath("results"), stop=stop),
    ).fit()
    ran = [result for result in results if result.metrics and "height" in result.metrics]
    return {result.config["pace"]: result.metrics["training_iteration"] for result in ran}


class AtTheSummit(Stopper):
    """Gives each trial three steps, and ends the sweep once one of them gets there."""

    def __init__(self):
        self.reached = False

    def __call__(self, trial_id, result):
        self.reached |= result["height"] >= 10
        return result["training_iteration"] >= 3

    def stop_all(self):
        return self.reached


asha = ASHAScheduler(max_t=6, grace_period=2, reduction_factor=2)
median = MedianStoppingRule("training_iteration", grace_period=2, min_samples_required=2)
seen = {
    "dict": iterations([1, 4], stop={"training_iteration": 5, "height": 8}),
    "function": iterations([3], stop=lambda trial_id, result: result["height"] > 7),
    "Stopper": iterations([1, 5, 2], stop=AtTheSummit()),
    "ASHA": iterations([5, 1, 9, 2], scheduler=asha),
    "median": iterations([6, 8, 1, 9], scheduler=median),
}
print(json.dumps(seen))
