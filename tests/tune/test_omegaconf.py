"""OmegaConf's configs as spaces and as configs, and the containers that hide a domain."""

import json
from argparse import Namespace
from collections import UserDict, deque
from dataclasses import asdict, dataclass, field
from functools import partial
from types import MappingProxyType, SimpleNamespace

import cloudpickle
import pytest
from omegaconf import DictConfig, OmegaConf

from runward import train, tune
from runward._model.errors import UsageError
from runward._model.spec import Objective
from runward._values.metrics import view
from runward.tune.search import BasicVariantGenerator
from runward.tune.search.optuna import OptunaSearch
from tests.tune.kit import export, sweep

SEARCHERS = pytest.mark.parametrize("searcher", [BasicVariantGenerator, OptunaSearch])


def conf(content):
    return OmegaConf.create(content, flags={"allow_objects": True})


def started(searcher, space, num_samples):
    searcher._plan(space, num_samples, [Objective("loss", "min")])
    searcher = cloudpickle.loads(cloudpickle.dumps(searcher))
    searcher._start(0, print)
    return searcher


def configs(searcher, space, num_samples=8):
    searcher, found = started(searcher, space, num_samples), []
    while (config := searcher._suggest(len(found))) is not None:
        found.append(config)
    return found


@dataclass
class Typed:
    lr: float = 0.1
    width: int = 4


@dataclass
class Box:
    item: object


@dataclass
class Late:
    item: object = field(init=False, default_factory=lambda: tune.uniform(0, 1))


@SEARCHERS
@pytest.mark.parametrize("make", [conf, OmegaConf.create])
@pytest.mark.parametrize(
    "wrap",
    [lambda c: c, lambda c: {"a": c}, lambda c: {"a": [(c,)]}, lambda c: {"a": Box(c)}],
)
def test_domains_in_a_config_are_drawn_wherever_it_is(searcher, make, wrap):
    space = make(
        {
            "opt": {"lr": tune.loguniform(1e-4, 1), "again": "${.lr}"},
            "layers": [tune.randint(1, 4), 7],
            "act": tune.choice(["relu", {"slope": tune.uniform(0, 1)}]),
            "name": "lr-${opt.lr}",
            "later": "???",
        }
    )
    OmegaConf.set_struct(space, True)
    OmegaConf.set_readonly(space, True)
    found = []
    for config in configs(searcher(), wrap(space), 12):
        while not isinstance(config, DictConfig):
            config = getattr(config, "item", None) or config["a" if "a" in config else 0]
        assert 1e-4 <= config.opt.lr == config.opt.again <= 1
        assert config.name == f"lr-{config.opt.lr}"
        assert list(config.layers) in ([1, 7], [2, 7], [3, 7])
        assert config.act == "relu" or 0 <= config.act.slope <= 1
        assert OmegaConf.is_missing(config, "later")
        assert (OmegaConf.is_struct(config), OmegaConf.is_readonly(config)) == (True, True)
        found.append(config)
    assert len({config.opt.lr for config in found}) == 12
    assert {config.act == "relu" for config in found} == {True, False}


def test_grids_and_functions_in_a_config():
    space = conf(
        {
            "a": tune.grid_search(range(2)),
            "b": {"grid_search": ["x", "y"]},
            "sum": tune.sample_from(lambda config: config["same"] + 1),
            "same": "${ten}",
            "ten": tune.sample_from(lambda config: config["a"] * 10),
        }
    )
    found = sorted((c.a, c.b, c.sum) for c in configs(BasicVariantGenerator(), space, 1))
    assert found == [(0, "x", 1), (0, "y", 1), (1, "x", 11), (1, "y", 11)]


@SEARCHERS
def test_a_point_sets_values_in_a_config(searcher):
    space = {"s": conf({"lr": tune.uniform(0, 1), "same": "${lr}"})}
    first, second = configs(searcher(points_to_evaluate=[{"s": {"lr": 0.25}}]), space, 2)
    assert first["s"].same == 0.25 != second["s"].same


def test_a_resumed_optuna_search_recognises_its_configs():
    space = conf({"o": {"lr": tune.uniform(0, 1)}, "net": tune.choice([{"w": 1}, {"w": 2}])})
    config = configs(OptunaSearch(), space, 1)[0]
    resumed = started(OptunaSearch(), space, 2)
    resumed._recall(0, config)
    resumed._tell(0, {"loss": 1.0}, stopped_early=False)
    assert resumed._study.best_params == {"o/lr": config.o.lr, "net": config.net.w - 1}


def test_a_space_function_fills_in_a_config():
    def define(trial):
        trial.suggest_float("o/lr", 0, 1)

    (config,) = configs(OptunaSearch(define), conf({"o": {"lr": 5}, "same": "${o.lr}"}), 1)
    assert 0 <= config.same <= 1


@SEARCHERS
@pytest.mark.parametrize(
    "holder",
    [
        UserDict(lr=tune.uniform(2, 3)),
        MappingProxyType({"lr": tune.uniform(2, 3)}),
        asdict(Typed(lr=tune.uniform(2, 3))),
        OmegaConf.to_container(conf({"lr": tune.uniform(2, 3)})),
    ],
)
def test_other_mappings_are_searched(searcher, holder):
    assert len({c["h"]["lr"] for c in configs(searcher(), {"h": holder}) if c["h"]["lr"] >= 2}) == 8


@SEARCHERS
@pytest.mark.parametrize(
    "holder",
    [
        Namespace(lr=tune.uniform(0, 1)),
        SimpleNamespace(deep=[{"lr": tune.grid_search([1])}]),
        Namespace(config=conf({"lr": tune.uniform(0, 1)})),
        partial(dict, lr=tune.uniform(0, 1)),
        deque([tune.uniform(0, 1)]),
        {tune.uniform(0, 1)},
        Late(),
        tune.choice([Namespace(lr=tune.uniform(0, 1))]),
        conf({"lr": tune.uniform(0, 1), "part": {"lr": "${lr}"}}).part,
    ],
)
def test_a_domain_that_cannot_be_drawn_is_refused(searcher, holder):
    with pytest.raises(UsageError, match=r"^'holder' is .* domain"):
        configs(searcher(), {"x": tune.uniform(0, 1), "holder": holder})


def test_a_config_is_shown_as_plain_data_without_the_environment(monkeypatch):
    monkeypatch.setenv("API_KEY", "secret")
    config = conf({"a": {"b": [1, "${c}"]}, "c": 2, "d": "???", "k": "${oc.env:API_KEY}"})
    config.url = "u?${k}"
    shown = {"a": {"b": [1, 2]}, "c": 2, "d": "???", "k": "${oc.env:API_KEY}"}
    shown["url"] = "u?${oc.env:API_KEY}"
    assert view(config) == shown
    assert view({"in": config, "part": config.a}) == {"in": shown, "part": shown["a"]}
    assert config.url == "u?secret"


def test_a_sweep_over_a_config(lab):
    def trial(config):
        return {"got": config.opt.same}

    opt = {"same": "${lr}", "unset": "???"}
    results = sweep(trial, conf({"lr": tune.grid_search([1, 2]), "opt": opt}))
    assert [(r.config["opt"]["same"], r.metrics["got"]) for r in results] == [(1, 1), (2, 2)]
    assert export(1)["config"] == {"lr": 2, "opt": {"same": 2, "unset": "???"}}
    assert list(results.get_dataframe()["config/opt/same"]) == [1, 2]


def test_a_trainers_config_follows_the_values_that_are_searched(lab):
    def loop(config):
        train.report({"name": config.name, "width": config.net.width})

    base = OmegaConf.create({"net": OmegaConf.structured(Typed), "name": "lr-${net.lr}"})
    base.unset = "???"
    OmegaConf.set_struct(base, True)
    trainer = train.DataParallelTrainer(loop, train_loop_config=base)
    result = trainer.fit()
    assert result.metrics == {"name": "lr-0.1", "width": 4}
    assert result.config == {"net": {"lr": 0.1, "width": 4}, "name": "lr-0.1", "unset": "???"}
    (result,) = sweep(trainer, {"train_loop_config": {"net": {"lr": tune.grid_search([0.5])}}})
    assert (result.metrics["name"], result.metrics["width"]) == ("lr-0.5", 4)


def test_a_searched_config_stays_one_over_a_trainers_dict(lab):
    def loop(config):
        train.report({"got": [config.net.same, config.net.width, config.act(0)]})

    base = {"lr": 1, "net": {"width": 4}, "act": lambda x: x + 7}
    space = conf({"lr": tune.grid_search([2]), "net": {"same": "${lr}"}})
    trainer = train.DataParallelTrainer(loop, train_loop_config=base)
    assert sweep(trainer, {"train_loop_config": space})[0].metrics["got"] == [2, 4, 7]


def test_resolvers_that_the_program_registered_work_in_a_detached_sweep(lab):
    source = """
        import json
        from omegaconf import OmegaConf
        from runward import tune

        OmegaConf.register_new_resolver("times", lambda a, b: a * b)
        config = OmegaConf.create({"n": tune.grid_search([1, 2]), "m": "${times:${n},10}"})
        run = tune.Tuner(lambda c: {"m": c["in"].m}, param_space={"in": config}).start()
        run.wait()
        print(json.dumps([result.metrics["m"] for result in run.result()]))
    """
    assert json.loads(lab.python(source).output.splitlines()[-1]) == [10, 20]


def test_omegaconf_is_imported_only_by_the_user(lab):
    source = """
        import sys
        from runward import tune

        def trial(config):
            return {"imported": "omegaconf" in sys.modules}

        (result,) = tune.Tuner(trial, param_space={"a": {"b": tune.uniform(0, 1)}}).fit()
        print(result.metrics["imported"], "omegaconf" in sys.modules)
    """
    assert lab.python(source).output.splitlines()[-1] == "False False"
