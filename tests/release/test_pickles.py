"""Pickles hold runward's objects as data, and those of format 1 are read as the same objects."""

import pickle
import random
import re
import shutil
from pkgutil import resolve_name

import pytest

from runward import train, tune
from runward._core.verdicts import Stop
from runward._model.spec import Objective, Resources
from runward._store.code.pickling import dumps, loads
from runward._store.folder import Folder
from runward._store.snapshot import Snapshot
from runward.tune._trainables import shared_training
from tests.release import format_1_objects as objects

PRIVATE = re.compile(rb"runward(?:\.\w+)*\._\w+")


def old(name):
    return loads((objects.PICKLES / f"{name}.pickle").read_bytes())


def behaviour(loaded):
    """What a sweep's objects, by role, do with a series of results."""
    plan, call, rng = loaded["plan"], loaded["call"], random.Random(0)
    seen = {
        "call": (call.function.func if call.trial_key is None else call.function, call.trial_key)
    }
    plan.searcher._start(7, print)
    for index in range(40):
        if (config := plan.searcher._suggest(index)) is None:
            break
        seen[index] = [config, plan.resources_for(config)]
        for step in range(1, 11):
            metrics = {"score": rng.uniform(0, 6), "loss": rng.random()}
            metrics |= {"training_iteration": step, "time_total_s": 1.5 * step}
            if plan.scheduler:
                seen[index].append(plan.scheduler._judge(str(index), metrics))
            if rule := loaded.get("stop"):
                seen[index] += [rule.judge(str(index), metrics, pytest.fail), rule.judge_sweep()]
        plan.searcher._tell(index, metrics, stopped_early=False)
    listeners = [loads(stored.pickled) for stored in loaded.get("callbacks", ())]
    seen["callbacks"] = [
        (each.name, each.wants_reports, type(each.callback), vars(each.callback), each.run_config)
        for each in listeners
    ]
    return repr(seen | {"retry": loaded.get("retry")})


def without_addresses(text):
    return re.sub(r" at 0x\w+", "", text)


@pytest.mark.parametrize("sweep", objects.SWEEPS)
def test_a_sweep_of_format_1_behaves_as_one_stored_today_and_is_stored_anew(lab, sweep):
    pytest.importorskip("optuna"), pytest.importorskip("tensorboard")
    files = objects.files_of(sweep)
    assert PRIVATE.findall(b" ".join(files.values())) == []
    expected = without_addresses(behaviour({role: loads(data) for role, data in files.items()}))
    assert ("Stop(" in expected) == (sweep is not objects.defined)
    for reread in (lambda value: value, lambda value: pickle.loads(dumps(value))):
        loaded = {role: reread(old(f"{sweep.__name__}-{role}")) for role in files}
        assert without_addresses(behaviour(loaded)) == expected


def test_the_settings_of_a_searcher_and_a_scheduler_are_kept():
    plan = old("grid-plan")
    plan.searcher._start(0, print)
    configs = [plan.searcher._suggest(index) for index in range(29)]
    assert [config["uniform"] == 0.5 for config in configs[:28]] == [True] * 4 + [False] * 24
    assert configs[28] is None
    late = {"score": 1, "time_total_s": 100, "training_iteration": 100}
    assert not isinstance(plan.scheduler._judge("a", late), Stop)
    assert old("trainer-plan").scheduler._plan(None, 1) == Objective("loss", "min")


def test_a_subclass_of_a_callback_keeps_its_own_attributes():
    pytest.importorskip("tensorboard")
    for board in (loads(old("grid-callbacks")[1].pickled).callback, loads(dumps(objects.Board()))):
        assert vars(board) == vars(objects.Board())


def test_every_public_name_is_found_again():
    for found in (old("public"), pickle.loads(dumps(objects.public_names()))):
        assert found == {name: resolve_name(name) for name in found}
    assert PRIVATE.findall(dumps([objects.public_names(), objects.kept()])) == []


@pytest.mark.parametrize("read", [lambda: old("kept"), lambda: loads(dumps(objects.kept()))])
def test_objects_that_a_function_holds_still_work(read):
    kept = read()
    assert kept["method"] is train.UserCallback.after_report
    assert kept["checkpoint"] == train.Checkpoint("/data")
    assert kept["bound"]({}) == {"size": 3}
    assert shared_training(kept["bound"], {})[0].resources == Resources(cpus=2)
    assert kept["trainer"]._training().resources.workers == 2
    config = tune.TuneConfig(
        metric="score", mode="max", search_alg=kept["limiter"], scheduler=kept["scheduler"]
    )
    space = {"x": tune.grid_search([1, 2])}
    spec = tune.Tuner(objects.echo, param_space=space, tune_config=config)._prepare()[0].spec
    assert (spec.planned, spec.max_concurrent) == (1, 2)


def test_a_class_method_is_stored_by_name_and_not_as_its_code():
    data = dumps(train.Checkpoint.from_directory)
    assert (loads(data), PRIVATE.findall(data)) == (train.Checkpoint.from_directory, [])


def test_a_domain_may_hold_a_function_that_refers_to_its_own_space():
    space = {"size": tune.sample_from(lambda: len(space))}
    assert loads(dumps(space["size"])).sample() == loads(dumps(space))["size"].sample() == 1


def test_a_private_module_that_format_1_listed_as_an_import_is_passed_over():
    assert old("module") is None


def test_results_that_a_function_of_format_1_holds_are_read_again(lab, monkeypatch):
    monkeypatch.chdir(lab.path)
    result, _, _ = old("results")
    assert (result.metrics["score"], result.return_value) == (41, {"steps": 4})
    assert result.validation_failures["checkpoint_000001"].frames[-1].function == "validate"
    shutil.copytree(objects.PICKLES.with_name("format-1"), "runs")
    result, run, grid = old("results")
    assert result.get_best_checkpoint("score", "max").path.endswith("checkpoint_000003")
    assert (run.status, grid[0].config["kind"]) == ("FINISHED", "good")


def test_the_stored_sweep_of_a_script_names_no_private_module(lab):
    lab.python(
        """
        from runward import train, tune
        from runward.train import Checkpoint, RunConfig, report
        from runward.tune.schedulers import ASHAScheduler

        space = {"x": [tune.uniform(0, 1)], "y": tune.sample_from(lambda: tune.randn().sample())}

        class Watcher(train.UserCallback):
            def after_report(self, run_context, metrics, checkpoint):
                self._config = train.RunContext

        class Never(tune.Stopper):
            pass

        def trial(config, data):
            assert space and Checkpoint and RunConfig
            report({"score": 1}, checkpoint=train.get_checkpoint())

        results = tune.Tuner(
            tune.with_resources(tune.with_parameters(trial, data=[1]), lambda _: {"cpu": 1}),
            param_space={"kind": train.CheckpointUploadMode.SYNC, **space},
            tune_config=tune.TuneConfig(metric="score", mode="max", scheduler=ASHAScheduler()),
            run_config=RunConfig(
                "sweep",
                stop=Never(),
                callbacks=[Watcher()],
                failure_config=train.FailureConfig(retry_on=train.TrainingFailedError),
            ),
        ).fit()
        assert results[0].metrics["score"] == 1
        """
    )
    folder = Folder(lab.storage / "sweep")
    stored = [file.read_bytes() for file in folder.code.glob("*.pickle")]
    [trial] = [each.spec for each in Snapshot.read(folder).trials.values()]
    assert len(stored) == 5
    assert PRIVATE.findall(b" ".join([*stored, trial.pickled])) == []


def test_so_does_a_pickled_result_and_it_reads_as_before(lab):
    def trial(config):
        tune.report({"score": config["x"]})
        return config["x"]

    ranked = tune.TuneConfig(metric="score", mode="max")
    grid = tune.Tuner(trial, param_space={"x": tune.grid_search([1, 2])}, tune_config=ranked).fit()
    stored = dumps((grid, grid.get_best_result()))
    assert PRIVATE.findall(stored) == []
    again, best = loads(stored)
    assert again.get_best_result() == best == grid.get_best_result()
    assert (best.return_value, best.metrics_dataframe["score"][0]) == (2, 2)
