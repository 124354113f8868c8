"""What the tests of sweeps share with their trials. Marks are files in the working directory."""

import json
import tempfile
from pathlib import Path

from runward import runs, train, tune
from support import eventually


def tuner(trainable, space=None, *, run=None, **settings):
    """For a sweep named "sweep"."""
    return tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(**settings),
        run_config=tune.RunConfig(name="sweep", **(run or {})),
    )


def sweep(trainable, space=None, **settings):
    return tuner(trainable, space, **settings).fit()


def grid(**values):
    return {key: tune.grid_search(listed) for key, listed in values.items()}


def export(index=None):
    return runs.get("sweep" if index is None else f"sweep/trial_{index:05d}").export()


def statuses():
    return [trial["status"] for trial in export()["trials"]]


def mark(name, text="x"):
    with open(f"{name}.mark", "a") as file:
        file.write(f"{text}\n")


def marks(name):
    path = Path(f"{name}.mark")
    return path.read_text().splitlines() if path.exists() else []


def wait_for(name, count=1):
    eventually(lambda: len(marks(name)) >= count)


def save(state, metrics=None, **options):
    """Report a checkpoint that holds `state`."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        Path(folder, "state.json").write_text(json.dumps(state))
        train.report(metrics or {}, train.Checkpoint(folder), **options)


def load(checkpoint, default=None):
    if checkpoint is None:
        return default
    with checkpoint.as_directory() as folder:
        return json.loads(Path(folder, "state.json").read_text())
