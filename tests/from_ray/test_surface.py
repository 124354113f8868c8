"""Each of Ray's public names and arguments works, or says what to use in its place."""

import inspect
import json
import re
from functools import reduce
from pathlib import Path

import pytest

import runward
import runward.tune.integration.ray_train
import runward.tune.search.optuna
from runward import train, tune
from runward.train._worker import TrainContext
from tests.from_ray.record import RECORDED

SURFACE = json.loads((RECORDED / "surface.json").read_text())["observed"]
PAGE = (Path(__file__).parents[2] / "docs/reference/from-ray.md").read_text()

CONTEXTS = ("train.TrainContext.", "tune.TuneContext.")
NEVER_MADE_BY_USERS = {
    "train.Result",
    "train.WorkerGroupError",
    "tune.Result",
    "tune.ResultGrid",
    "tune.Trainable",
}
PLAINLY_MISSING = {
    # The texts of errors, for those who write searchers.
    "tune.search.UNDEFINED_METRIC_MODE",
    "tune.search.UNDEFINED_SEARCH_SPACE",
    "tune.search.UNRESOLVED_SEARCH_SPACE",
    # A callback that has this hook is refused.
    "train.UserCallback.after_health_decision",
}


def ours(name):
    if name.startswith(CONTEXTS):
        return getattr(TrainContext, name.rpartition(".")[2])
    *path, last = name.split(".")
    owner = reduce(getattr, path, runward)
    return None if last in getattr(owner, "__dataclass_fields__", ()) else getattr(owner, last)


def is_on_the_page(word):
    return re.search(rf"`[^`\n]*\b{word}\b[^`\n]*`", PAGE)


def sorted_out():
    present, missing = {}, {}
    for name in sorted(SURFACE.keys() - PLAINLY_MISSING):
        try:
            present[name] = ours(name)
        except (AttributeError, ImportError) as error:
            missing[name] = str(error)
    return present, missing


PRESENT, MISSING = sorted_out()
CALLED = [name for name in PRESENT if SURFACE[name] and name not in NEVER_MADE_BY_USERS]


@pytest.mark.parametrize("name", MISSING)
def test_a_name_that_we_lack_names_the_alternative_and_is_listed(name):
    word = name.rpartition(".")[2]
    assert is_on_the_page(word)
    assert re.search(rf"has no {word}: \w", MISSING[name])


@pytest.mark.parametrize("name", CALLED)
def test_an_argument_that_we_lack_names_the_alternative_and_is_listed(name):
    taken = inspect.signature(PRESENT[name]).parameters
    for argument in {each.lstrip("*") for each in SURFACE[name]} - taken.keys():
        with pytest.raises(
            ValueError, match=f"no argument '{argument}': (?!did you mean|it takes)"
        ):
            PRESENT[name](**{argument: None})
        assert is_on_the_page(argument), argument


@pytest.mark.parametrize("name", sorted(set(CALLED) - {"train.ScalingConfig"}))
def test_a_position_never_means_another_argument_than_in_ray(name):
    """Ray's `ScalingConfig` begins with an argument that it refuses itself."""
    parameters = inspect.signature(PRESENT[name]).parameters.values()
    by_position = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    rays = [each for each in SURFACE[name] if not each.startswith("*")]
    pairs = zip((each for each in by_position if each != "self"), rays, strict=False)
    assert [(our, their) for our, their in pairs if our != their] == []


def test_the_alternative_survives_a_from_import():
    with pytest.raises(ImportError, match="use HyperBandScheduler"):
        from runward.tune.schedulers import HyperBandForBOHB  # noqa: F401


def test_any_other_name_is_missing_in_the_usual_way():
    for module in (runward, train, tune, tune.schedulers, tune.search):
        assert not hasattr(module, "nonsense")


def test_a_hook_that_would_never_be_called_is_refused():
    class Doctor(train.UserCallback):
        def after_health_decision(self, run_context, health_decision):
            pass

    with pytest.raises(ValueError, match="after_exception hears of a hang"):
        train.RunConfig(callbacks=[Doctor()])


def test_importing_runward_imports_a_package_only_when_it_is_used(lab):
    lab.python(
        """
        import sys
        import runward

        assert [name for name in sys.modules if name.startswith("runward.")] == []
        assert runward.tune.Tuner and runward.train.torch.TorchTrainer
        """
    )
