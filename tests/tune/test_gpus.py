"""Who sees which GPUs, on a machine whose `nvidia-smi` lists two."""

import os
import sys

import pytest

from runward import train, tune
from tests.train.kit import fit, saved, trainer
from tests.tune.kit import grid, sweep

UNUSED = "this machine has 2 GPUs, but the"


@pytest.fixture(autouse=True)
def two_gpus(lab, monkeypatch):
    listing = "#!/bin/sh\necho 'GPU 0: Fake (UUID: GPU-a)'\necho 'GPU 1: Fake (UUID: GPU-b)'\n"
    lab.write(listing, "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{lab.path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


def seen(_=None):
    return {"gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}


@pytest.mark.parametrize("inherited", [None, "3,5"])
def test_trials_that_ask_for_no_gpu_see_none_and_that_is_said_once(inherited, monkeypatch, capsys):
    if inherited:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    assert [result.metrics["gpus"] for result in sweep(seen, num_samples=3)] == [""] * 3
    told = capsys.readouterr().err
    assert told.count(UNUSED) == told.count('tune.with_resources(function, {"gpu": 1})') == 1


def test_a_trial_without_a_gpu_does_not_see_that_of_another(capsys):
    trial = tune.with_resources(seen, lambda config: {"cpu": 0.1, "gpu": config["gpu"]})
    results = sweep(trial, grid(gpu=[0, 1, 0]))
    assert [result.metrics["gpus"] for result in results] == ["", "0", ""]
    assert UNUSED not in capsys.readouterr().err


def test_workers_that_ask_for_no_gpu_see_none(capsys):
    assert fit(lambda: train.report(seen()), 2).metrics == {"gpus": ""}
    assert capsys.readouterr().err.count(f"{UNUSED} workers have asked for none") == 1


def test_a_validation_that_asks_for_no_gpu_sees_none(capsys):
    def loop():
        train.report({"worker": seen()["gpus"]}, saved(), validation=True)

    result = fit(loop, use_gpu=True, validate=seen)
    assert result.best_checkpoints[0][1] == {"worker": "0", "gpus": ""}
    assert UNUSED not in capsys.readouterr().err


@pytest.mark.parametrize(("asked", "advised"), [(0, True), (1, False)])
def test_a_trainer_inside_a_trial_has_only_the_trials_gpus(asked, advised):
    def trial(config):
        return trainer(lambda: train.report(seen()), use_gpu=True).fit().metrics

    (result,) = sweep(tune.with_resources(trial, {"gpu": asked}))
    assert ('tune.with_resources(function, {"gpu": 1})' in str(result.error)) == advised
    assert advised or result.metrics["gpus"] == "0"


@pytest.mark.parametrize("inherited", [{}, {"CUDA_VISIBLE_DEVICES": "3,5"}])
def test_a_script_sees_the_gpus_as_under_torchrun(lab, inherited):
    script = lab.write("import os; print('sees', os.environ.get('CUDA_VISIBLE_DEVICES'))")
    output = lab.start(sys.executable, "-m", "runward", "run", script, **inherited).wait(0).output
    assert f"sees {inherited.get('CUDA_VISIBLE_DEVICES')}\n" in output
    assert UNUSED not in output
