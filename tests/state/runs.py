"""Starting the loops of `kit` from a test, and reading what they did."""

import importlib
from collections import Counter
from pathlib import Path

from runward import runs
from runward.train.torch import TorchTrainer
from tests.train import kit


def usual(config):
    return importlib.import_module("tests.state.kit").usual(config)


def elastic(config):
    return importlib.import_module("tests.state.kit").elastic(config)


def trainer(loop=usual, workers=3, name="run", settings=None, **config):
    settings = {"max_failures": -1} | (settings or {})
    return kit.trainer(loop, workers, cls=TorchTrainer, name=name, config=config, **settings)


def fit(*arguments, **config):
    return trainer(*arguments, **config).fit()


def logged(name, rank=0, run="run"):
    path = Path(f"{run}-{name}-{rank}.log")
    return [int(line) for line in path.read_text().split()] if path.exists() else []


def made_again(rank, run="run"):
    return sum(count - 1 for count in Counter(logged("begun", rank, run)).values())


def export(run="run"):
    return runs.get(run).export()


def kept(run="run"):
    return [(each["step"], each["automatic"]) for each in export(run)["checkpoints"]]
