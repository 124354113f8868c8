"""Sweeps that hold each object of ours that a pickle can, for `format-1-pickles`.

Those files were made by this module's `main`, with commit 71dbe5a's source first on the path,
and are never made again. They name the functions and classes here, so none may be renamed.
"""

import importlib
import shutil
import tempfile
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name

from runward import backends, runs, train, tune
from runward.tune import schedulers, search
from tests.release import format_1_code as code

PICKLES = Path(__file__).with_name("format-1-pickles")


@dataclass
class Settings:
    width: object
    depth: int = 2


class Board(train.TensorBoardCallback):
    def __init__(self):
        super().__init__("/logs")
        self.log_dir = self._own = "the subclass's"


class Halving(schedulers.ASHAScheduler):
    def __init__(self):
        super().__init__(reduction_factor=2)


class Enough(tune.Stopper):
    def __call__(self, trial_id, result):
        return result["score"] > 4

    def stop_all(self):
        return True


def echo(config, **parameters):
    return parameters


def is_high(name, metrics):
    return metrics["score"] > 4


def cpus_for(config):
    return {"cpu": config["cell"]["n"]}


def define(trial):
    return {"twice": 2 * trial.suggest_float("x", 0, 1)}


def tuner(trainable, space, run_config, **settings):
    config = tune.TuneConfig(metric="score", mode="max", **settings)
    return tune.Tuner(trainable, param_space=space, tune_config=config, run_config=run_config)


def grid():
    space = {
        "cell": {"n": tune.grid_search([1, 2]), "kind": {"grid_search": ["a", "b"]}},
        "nested": tune.grid_search([0, {"inner": tune.grid_search(range(2))}]),
        "uniform": tune.uniform(0, 1),
        "derived": tune.sample_from(code.double),
        "settings": Settings(tune.choice([tune.qrandint(0, 8, 2), tune.lograndint(1, 99)])),
        "others": (tune.qloguniform(0.25, 4, 0.25), tune.qrandn(0, 1, 0.5)),
    }
    searcher = search.BasicVariantGenerator([{"uniform": 0.5, "nested": 0}], random_state=3)
    return tuner(
        tune.with_resources(echo, cpus_for),
        space,
        train.RunConfig(
            stop={"score": 5},
            callbacks=[train.TensorBoardCallback(), Board(), code.Diary()],
            backend=backends.Local(grace_period_s=1),
            failure_config=train.FailureConfig(1, retry_on=[OSError, train.TrainingFailedError]),
            checkpoint_config=train.CheckpointConfig(2),
        ),
        search_alg=search.ConcurrencyLimiter(searcher, 2),
        scheduler=schedulers.ASHAScheduler(
            "time_total_s", max_t=9, grace_period=2, brackets=2, stop_last_trials=False
        ),
        num_samples=3,
    )


def trainer():
    scaling = train.ScalingConfig(num_workers=tune.choice([1, 2]))
    return tuner(
        train.DataParallelTrainer(echo),
        {"scaling_config": scaling, "train_loop_config": {"lr": tune.loguniform(1e-4, 1)}},
        train.RunConfig(
            stop=is_high,
            callbacks=[code.Diary()],
            backend=backends.Cluster("direct", queue="short", snapshot=False),
        ),
        scheduler=schedulers.MedianStoppingRule("training_iteration", "loss", "min", 2, 1),
        num_samples=-1,
    )


def declared():
    from optuna.distributions import IntDistribution

    from runward.tune.search.optuna import OptunaSearch

    own = {"layers/n": IntDistribution(1, 9, step=2)}
    return tuner(
        echo,
        {"x": tune.uniform(0, 1), "kind": tune.choice(["a", {"y": tune.randint(0, 9)}]), "c": 1},
        train.RunConfig(
            stop=Enough(), callbacks=[code.Diary()], backend=backends.Ray(snapshot=False)
        ),
        search_alg=OptunaSearch(own, "score", "max", [{"x": 0.5}], seed=1),
        scheduler=Halving(),
        num_samples=5,
    )


def defined():
    from runward.tune.search.optuna import OptunaSearch

    searcher, scheduler = OptunaSearch(define, seed=2), schedulers.FIFOScheduler()
    config = train.RunConfig()
    return tuner(echo, {"c": 1}, config, search_alg=searcher, scheduler=scheduler, num_samples=4)


SWEEPS = (grid, trainer, declared, defined)


def files_of(sweep):
    """The pickles that the sweep would store, by their role."""
    intent, files = sweep()._prepare()
    trial, by_name = intent.spec.trial, {file.name: file for file in files}
    roles = {
        "plan": intent.spec.code,
        "call": trial.task.code,
        "stop": trial.stop_code,
        "retry": trial.retry_code,
        "callbacks": trial.callbacks_code,
    }
    return {role: by_name[name].data for role, name in roles.items() if name}


def public_names():
    """All that format 1 exported, by name, without what needs torch."""
    exports = (
        "backends jobs runs schedulers train train.collective tune tune.schedulers tune.search"
    )
    modules = [importlib.import_module(f"runward.{name}") for name in exports.split()]
    return {
        f"{each.__name__}:{key}": getattr(each, key) for each in modules for key in each.__all__
    }


def kept():
    """Objects that a script has among its globals, and its function may therefore hold."""
    return {
        "method": train.UserCallback.after_report,
        "checkpoint": train.Checkpoint("/data"),
        "bound": tune.with_resources(tune.with_parameters(echo, size=3), {"cpu": 2}),
        "limiter": search.ConcurrencyLimiter(search.BasicVariantGenerator([{"x": 1}]), 2),
        "scheduler": schedulers.ASHAScheduler(max_t=3),
        "trainer": train.DataParallelTrainer(echo, scaling_config=train.ScalingConfig(2)),
    }


def results():
    """What users are handed of the runs in `format-1`, with paths from the working directory."""
    shutil.copytree(PICKLES.with_name("format-1"), "runs")
    result = replace(train.Result.from_path("runs/finished"), path="runs/finished")
    run, grid = runs.get("./runs/finished"), tune.Tuner.restore("runs/sweep").get_results()
    for folder in (run._folder, grid._snapshot.folder):
        folder.root = folder.path = Path("runs", folder.name)
    return result, run, grid


def main():
    dumps = resolve_name("runward._store.pickling:dumps")
    PICKLES.mkdir()
    with tempfile.TemporaryDirectory() as work, chdir(work):
        files = {f"{s.__name__}-{role}": data for s in SWEEPS for role, data in files_of(s).items()}
        values = {"public": public_names(), "kept": kept(), "results": results()}
    files |= {name: dumps(value) for name, value in values.items()}
    files["module"] = dumps(resolve_name("runward.train._callbacks"))
    for name, data in files.items():
        (PICKLES / f"{name}.pickle").write_bytes(data)
