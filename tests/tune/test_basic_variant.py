import random

import cloudpickle
import numpy as np
import pytest

from runward._model.errors import UsageError
from runward.tune import grid_search, sample_from, uniform
from runward.tune.search import BasicVariantGenerator


def started(space, num_samples=1, seed=0, **arguments):
    searcher = BasicVariantGenerator(**arguments)
    planned = searcher._plan(space, num_samples, [])
    searcher = cloudpickle.loads(cloudpickle.dumps(searcher))
    searcher._start(seed, print)
    return searcher, planned


def configs(space, num_samples=1, seed=0, **arguments):
    searcher, planned = started(space, num_samples, seed, **arguments)
    assert searcher._suggest(planned) is None
    return [searcher._suggest(index) for index in range(planned)]


def test_samples_repeat_the_grid_with_fresh_draws():
    found = configs({"a": grid_search([1, 2]), "x": uniform(0, 1)}, 3)
    assert [config["a"] for config in found] == [1, 2] * 3
    assert len({config["x"] for config in found}) == 6


def test_an_empty_space_gives_empty_configs():
    assert configs({}, 2) == [{}, {}]


def test_a_config_depends_only_on_the_seed_and_the_index():
    space = {"x": uniform(0, 1)}
    found = configs(space, 5, seed=1)
    assert started(space, 5, seed=1)[0]._suggest(3) == found[3]
    assert not any(config in found for config in configs(space, 5, seed=2))
    assert configs(space, 5, seed=2, random_state=1) == found


def test_any_cell_of_a_vast_grid_is_at_hand():
    searcher, planned = started({f"p{i}": grid_search(range(10)) for i in range(30)})
    assert planned == 10**30
    assert set(searcher._suggest(planned - 1).values()) == {9}


def test_an_endless_sweep_goes_round_the_grid():
    searcher, planned = started({"a": grid_search([0, 1, 2])}, -1)
    assert planned is None
    assert searcher._suggest(3_000_001) == {"a": 1}


def test_each_point_takes_the_place_of_one_sample():
    space = {"a": grid_search([1, 2]), "opt": {"lr": uniform(0, 1), "name": "sgd"}}
    found = configs(space, 3, points_to_evaluate=[{"a": 7}, {"opt": {"lr": 5}}])
    assert [config["a"] for config in found] == [7, 1, 2, 1, 2]
    assert [config["opt"]["lr"] == 5 for config in found] == [False, True, True, False, False]
    assert {config["opt"]["name"] for config in found} == {"sgd"}


def test_every_point_runs_however_few_the_samples():
    points = [{"x": 1}, {"x": 2}]
    assert configs({"x": uniform(0, 1)}, 1, points_to_evaluate=points) == points


def test_functions_are_repeatable_and_leave_the_global_generators_alone():
    space = {
        "a": sample_from(lambda: random.random()),
        "b": sample_from(lambda _: np.random.normal()),
        "c": sample_from(lambda _: uniform(0, 1).sample()),
    }
    before = random.getstate(), str(np.random.get_state())
    found = configs(space, 3)
    assert (random.getstate(), str(np.random.get_state())) == before
    random.random(), np.random.random()
    assert configs(space, 3) == found
    assert len({value for config in found for value in config.values()}) == 9


def test_a_failing_function_leaves_the_global_generator_alone():
    before = random.getstate()
    with pytest.raises(ZeroDivisionError):
        configs({"a": sample_from(lambda: random.random() / 0)})
    assert random.getstate() == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"max_concurrent": 2}, "max_concurrent_trials"),
        ({"constant_grid_search": True}, "grid_search"),
        ({"random_state": np.random.default_rng(0)}, "integer seed"),
        ({"points_to_evaluate": {"x": 1}}, "list of dicts"),
        ({"points_to_evaluate": [{"y": 1}]}, "'y', which is not in the search space"),
    ],
)
def test_a_mistake_is_named(arguments, cause):
    with pytest.raises(UsageError, match=cause):
        started({"x": uniform(0, 1)}, **arguments)
