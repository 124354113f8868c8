"""Real Hydra apps, under `hydra/launcher=runward`, `runward run` and `runward sweep`."""

import os
import signal
import sys
from pathlib import Path

import pytest

from runward import runs
from support import eventually

APP = """
    import os, signal, time
    from dataclasses import dataclass

    import hydra
    from hydra.core.config_store import ConfigStore
    from hydra.core.hydra_config import HydraConfig
    from omegaconf import OmegaConf


    @dataclass
    class Big:
        width: int = 8


    ConfigStore.instance().store(group="model", name="big", node=Big)
    OmegaConf.register_new_resolver("twice", lambda x: 2 * x)


    @hydra.main(version_base=None, config_path="conf", config_name="config")
    def main(cfg):
        folder = HydraConfig.get().runtime.output_dir
        with open(f"{folder}/starts", "a") as file, open("ran.mark", "a") as ran:
            print(cfg.lr, cfg.model.width, file=file)
            print(cfg.lr, cfg.model.width, file=ran)
        if cfg.lr == 7 and len(open(f"{folder}/starts").readlines()) == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        while cfg.lr == 5 and not os.path.exists("go"):
            time.sleep(0.05)
        print("loss", cfg.double)
        return cfg.double * cfg.model.width + 0 / cfg.lr


    if __name__ == "__main__":
        main()
"""
OPTUNA = (
    *("hydra/sweeper=optuna", "hydra.sweeper.n_trials=6", "hydra.sweeper.n_jobs=2"),
    *("hydra.sweeper.sampler.seed=1", "hydra.launcher.name=s"),
)


@pytest.fixture
def app(lab):
    (lab.path / "conf" / "model").mkdir(parents=True)
    lab.write(
        "defaults: [{model: small}, _self_]\nlr: 1\ndouble: ${twice:${lr}}", "conf/config.yaml"
    )
    lab.write("width: 2", "conf/model/small.yaml")
    lab.write(APP, "app.py")
    return lambda *words: lab.start(
        sys.executable, "app.py", "-m", "hydra/launcher=runward", *words
    )


def ran():
    return Path("ran.mark").read_text().splitlines() if Path("ran.mark").exists() else []


def starts(result):
    return Path(result.path, "outputs", "starts").read_text().splitlines()


def test_a_multirun_is_one_sweep_and_a_job_keeps_its_folder_through_a_restart(app, lab):
    app("hydra.launcher.name=s", "lr=0.5,7", "model=small,big").wait(0)
    results = runs.get("s").result()
    assert [(r.config, r.return_value, r.metrics["return_value"]) for r in results] == [
        ({"lr": lr, "model": model}, 2 * lr * width, 2 * lr * width)
        for lr in (0.5, 7)
        for model, width in (("small", 2), ("big", 8))
    ]
    assert list(map(starts, results)) == [["0.5 2"], ["0.5 8"], ["7 2"] * 2, ["7 8"] * 2]
    [saved] = lab.path.glob("multirun/*/*/3/.hydra/overrides.yaml")
    assert saved.read_text() == "- lr=7\n- model=big\n"


def test_running_it_again_does_only_what_is_new_and_refuses_another_config(app, lab):
    app("hydra.launcher.name=s", "lr=1,2").wait(0)
    app("hydra.launcher.name=s", "lr=3,2,1").wait(0)
    assert sorted(ran()) == ["1 2", "2 2", "3 2"]
    lab.write("width: 3", "conf/model/small.yaml")
    refused = app("hydra.launcher.name=s", "lr=3,2,1").wait(2)
    assert "hydra.launcher.fresh=true" in refused.output
    assert "Traceback" not in refused.output


def test_a_variable_that_the_config_reads_is_part_of_it(app, lab, monkeypatch):
    lab.write("width: ${oc.decode:${oc.env:WIDTH,2}}", "conf/model/small.yaml")
    app("hydra.launcher.name=s", "lr=1").wait(0)
    monkeypatch.setenv("WIDTH", "3")
    assert "$WIDTH was 'unset'" in app("hydra.launcher.name=s", "lr=1").wait(2).output


def test_with_no_name_the_same_command_goes_on_until_it_has_finished(app):
    words = ("hydra.launcher.max_concurrent=1", "lr=1,5,2")
    first = app(*words)
    eventually(lambda: len(ran()) == 2)
    os.kill(first.pid, signal.SIGKILL)
    first.wait()
    Path("go").touch()
    app(*words).wait(0)
    assert ran() == ["1 2", "5 2", "5 2", "2 2"]
    app(*words).wait(0)
    assert ([run.status for run in runs.find()], len(ran())) == (["FINISHED"] * 2, 7)


def test_a_bug_is_told_once_and_fails_the_command(app):
    done = app("hydra.launcher.name=s", "lr=0,1", "model=small,big").wait(1)
    assert done.output.count("return cfg.double * cfg.model.width") == 1
    assert "Traceback" not in done.output.partition("2 errored")[2]
    assert runs.get("s").result().num_errors == 2


def test_detach_returns_once_it_is_submitted(app):
    app("hydra.launcher.name=s", "hydra.launcher.detach=true", "lr=5,1").wait(0)
    assert runs.get("s").status != "FINISHED"
    Path("go").touch()
    assert [result.return_value for result in runs.get("s").result()] == [20, 4]
    assert "needs the basic sweeper" in app(*OPTUNA, "hydra.launcher.detach=true").wait(2).output


def test_optunas_batches_are_one_sweep_under_one_controller(app, lab):
    done = app(*OPTUNA, "lr=interval(1,3)").wait(0)
    exported = runs.get("s").export()
    assert (exported["status"], len(exported["attempts"]), len(ran())) == ("FINISHED", 1, 6)
    best = runs.get("s").result().get_best_result()
    assert f"Best value: {best.return_value}" in done.output
    assert f"Best value: {best.return_value}" in app(*OPTUNA, "lr=interval(1,3)").wait(0).output
    assert len(ran()) == 6


@pytest.mark.parametrize("how", ["interrupted", "failed"])
def test_a_sweeper_that_stops_short_leaves_no_finished_sweep(app, how):
    program = app(*OPTUNA, "lr=choice(5)" if how == "interrupted" else "lr=choice(0)")
    if how == "interrupted":
        eventually(ran)
        os.kill(program.pid, signal.SIGINT)
    program.wait(130 if how == "interrupted" else 1)
    assert runs.get("s").status == "ABORTED"


def test_folders_that_the_config_fixes_are_used(app, lab):
    app("hydra.sweep.dir=mine", "hydra.sweep.subdir=lr${lr}", "lr=1,2").wait(0)
    assert (lab.path / "mine" / "lr2" / "starts").read_text() == "2 2\n"


@pytest.mark.parametrize("wrapped", [False, True])
def test_each_trial_of_a_swept_app_has_a_folder_of_its_own(app, lab, wrapped):
    command = ["env"] * wrapped + [sys.executable, "app.py", "lr={lr}"]
    options = ["--metric", "loss", "--mode", "min", "--max-restarts", 1, "--param", "lr=1,2,7"]
    lab.cli("sweep", "--name", "s", *options, "--", *command)
    assert list(map(starts, runs.get("s").result())) == [["1 2"], ["2 2"], ["7 2"] * 2]


def test_a_run_keeps_its_folder_unless_the_user_has_fixed_one(app, lab):
    lab.cli("run", "--name", "r", "--max-restarts", 1, "app.py", "lr=7")
    assert starts(runs.get("r")) == ["7 2"] * 2
    lab.cli("run", "app.py", "hydra.run.dir=mine/${now:%Y}")
    assert len(list(lab.path.glob("mine/*/starts"))) == 1
