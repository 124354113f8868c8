import random
import subprocess
import sys
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

from runward import tune
from runward._model.errors import UsageError
from runward.tune._space.domains import MAX_NESTING, parse_space, pick


@dataclass(frozen=True)
class Scaling:
    workers: object = 1
    cpus: object = 1


def draw(space, seed=0):
    return pick(parse_space(space), random.Random(seed), 0)


def cells(space):
    tree = parse_space(space)
    return [pick(tree, random.Random(0), cell) for cell in range(tree.cells)]


@pytest.mark.parametrize(
    ("domain", "expected"),
    [
        (tune.randint(-1, 2), {-1, 0, 1}),
        (tune.randint(0, 3.0), {0, 1, 2}),
        (tune.qrandint(-7, 6, 3), {-6, -3, 0, 3, 6}),
        (tune.qrandint(1, 3), {1, 2}),
        (tune.lograndint(1, 5), {1, 2, 3, 4}),
        (tune.qlograndint(1, 8, 2), {2, 4, 6, 8}),
        (tune.quniform(0, 0.3, 0.1), {0.0, 0.1, 0.2, 0.3}),
        (tune.quniform(0.05, 0.38, 0.1), {0.1, 0.2, 0.3}),
        (tune.qloguniform(1e-5, 3e-4, 1e-4), {1e-4, 2e-4, 3e-4}),
        (tune.loguniform(0.1, 0.1), {0.1}),
        (tune.qrandn(0.3, 0.001, 0.1), {0.3}),
        (tune.choice(np.arange(3)), {0, 1, 2}),
        (tune.choice(x for x in "ab"), {"a", "b"}),
        (tune.grid_search([1, tune.grid_search([2, 3])]), {1, 2, 3}),
    ],
)
def test_a_domain_gives_exactly_its_values(domain, expected):
    values = domain.sample(size=500, random_state=0)
    assert set(values) == expected
    assert {type(value) for value in values} == {type(value) for value in expected}


def test_continuous_domains_have_their_shapes():
    def sample(domain):
        return np.array(domain.sample(size=4000, random_state=0))

    assert np.percentile(sample(tune.uniform(2, 4)), [0, 50, 100]) == pytest.approx([2, 3, 4], 0.02)
    logs = np.log10(sample(tune.loguniform(1e-5, 1e-1)))
    assert np.percentile(logs, [0, 50, 100]) == pytest.approx([-5, -3, -1], 0.04)
    normal = sample(tune.randn(10, 2))
    assert (normal.mean(), normal.std()) == pytest.approx((10, 2), 0.04)


def test_a_range_is_never_listed():
    assert draw({"a": tune.choice(range(0, 10**15, 5))})["a"] % 5 == 0


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: tune.uniform(2, 1), "lower=2 above upper=1"),
        (lambda: tune.uniform(0, float("inf")), "finite number for upper"),
        (lambda: tune.uniform("0", 1), "finite number for lower"),
        (lambda: tune.loguniform(-5, -1), "not their logarithms"),
        (lambda: tune.loguniform(1, 2, base=2), "Leave it out"),
        (lambda: tune.quniform(0, 1, 0), "q to be above 0"),
        (lambda: tune.quniform(0.11, 0.19, 0.1), "no multiple"),
        (lambda: tune.randint(3, 3), "upper is not included"),
        (lambda: tune.randint(0, 2.5), "whole number for upper"),
        (lambda: tune.qrandint(1, 4, 5), "no multiple"),
        (lambda: tune.randn(0, -1), "sd to be 0 or more"),
        (lambda: tune.choice([]), "at least one"),
        (lambda: tune.choice("abc"), "list of values"),
        (lambda: tune.grid_search({"a", "b"}), "sorted"),
        (lambda: tune.sample_from(3), "needs a function"),
        (lambda: tune.sample_from(lambda a, b: 0), "takes the config"),
        (lambda: draw({"a": tune.choice([tune.grid_search([1, 2])])}), "inside a choice"),
        (lambda: draw({"a": tune.sample_from(lambda: tune.grid_search([1, 2]))}), "sample_from"),
    ],
)
def test_a_mistake_is_named(make, cause):
    with pytest.raises(UsageError, match=cause):
        make()


def test_containers_keep_their_types_and_constants():
    pair = namedtuple("pair", "x y")
    one, thing = tune.choice([1]), object()
    space = {"a": [one, (one, thing)], "b": OrderedDict(c=pair(0, one)), "d": Scaling(one, 4)}
    config = draw(space)
    assert config == {"a": [1, (1, thing)], "b": {"c": (0, 1)}, "d": Scaling(1, 4)}
    assert type(config["b"]) is OrderedDict
    assert config["b"]["c"].y == 1
    assert space["a"][0] is one


def test_grids_multiply_side_by_side_and_add_up_within_a_grid():
    inner = tune.grid_search([1, 2])
    space = {"a": tune.grid_search(["x", {"n": inner}, "y", [inner], "z"]), "b": inner}
    options = ["x", {"n": 1}, {"n": 2}, "y", [1], [2], "z"]
    assert cells(space) == [{"a": a, "b": b} for b in (1, 2) for a in options]


def test_a_grid_may_be_spelled_as_a_dict():
    assert cells({"a": {"grid_search": [1, 2]}}) == [{"a": 1}, {"a": 2}]


def test_nesting_has_a_limit():
    value = tune.choice([1])
    for _ in range(MAX_NESTING - 2):
        value = [value]
    assert "[1]" in str(draw({"a": value}))
    with pytest.raises(UsageError, match="'a' in the search space is nested more than 32"):
        draw({"a": [value]})


def test_a_space_that_holds_itself_is_refused():
    space = {}
    space["again"] = space
    with pytest.raises(UsageError, match="holds itself"):
        draw(space)


@pytest.mark.parametrize(
    "function",
    [
        lambda: 3,
        lambda config: config["model"]["depth"],
        lambda config: config.get("missing", 3),
        lambda config: config["scaling"].workers,
        lambda config: sum(config["sizes"]),
        lambda config: len(config["sizes"][:1] + [0] * config["sizes"][-1]),
        lambda spec: spec.config.model.depth,
        lambda spec: spec.config.fixed.three,
        lambda spec: spec["config"]["model"]["depth"],
        lambda _: tune.choice([3]),
    ],
)
def test_a_function_reads_values_that_come_after_it(function):
    space = {
        "result": tune.sample_from(function),
        "model": {"depth": tune.sample_from(lambda config: config["base"] + 1)},
        "scaling": Scaling(tune.sample_from(lambda: 3)),
        "sizes": [1, tune.sample_from(lambda config: config["sizes"][0] + 1)],
        "fixed": {"three": 3},
        "base": tune.choice([2]),
    }
    assert draw(space)["result"] == 3


def test_functions_in_two_dicts_may_read_across():
    space = {
        "a": {"x": tune.sample_from(lambda config: config["b"]["y"])},
        "b": {"y": 1, "z": tune.sample_from(lambda config: config["a"]["x"])},
    }
    assert draw(space) == {"a": {"x": 1}, "b": {"y": 1, "z": 1}}


def test_a_function_runs_once_and_may_return_part_of_the_config():
    space = {
        "copy": tune.sample_from(lambda spec: [spec.config.model]),
        "model": {"width": tune.sample_from(random.random)},
    }
    config = draw(space)
    assert type(config["copy"][0]) is dict
    assert config["copy"] == [config["model"]]


def test_a_cycle_is_spelled_out():
    space = {
        "start": tune.sample_from(lambda config: config["a"]),
        "a": tune.sample_from(lambda config: config["b"]["c"]),
        "b": {"c": tune.sample_from(lambda config: config["a"])},
    }
    with pytest.raises(UsageError, match=r"cycle: a -> b/c -> a$"):
        draw(space)


def test_a_function_can_be_sampled_alone():
    assert tune.sample_from(lambda config: config["a"] * 2).sample({"a": 4}) == 8


def test_numpy_and_optuna_are_not_imported():
    code = (
        "import sys, runward.tune.search.optuna, runward.tune.schedulers\n"
        "print({'numpy', 'optuna'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
