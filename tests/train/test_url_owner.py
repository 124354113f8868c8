"""A URL holds one run."""

import shutil
from pathlib import Path

import pytest

from runward import runs, train, tune
from runward._controller import url_claim
from runward._model.errors import UsageError
from tests.train.kit import contents, fit, open_gate, pass_gate, saved, start

URL = "local://far"

pytestmark = pytest.mark.usefixtures("lab")


def one_more_step(config):
    checkpoint = train.get_checkpoint()
    step = int(contents(checkpoint)["step"]) + 1 if checkpoint else 1
    train.report({"step": step}, saved(step=step, lr=config["lr"]))


def step_with(lr, **settings):
    return fit(one_more_step, config={"lr": lr}, storage_path=URL, num_to_keep=1, **settings)


def at_the_url():
    return {path: path.read_bytes() for path in Path("far").rglob("*") if path.is_file()}


def test_another_project_is_refused_and_nothing_is_touched(lab, monkeypatch):
    step_with(1)
    before = at_the_url()
    monkeypatch.setenv("RUNWARD_STORAGE", str(lab.path / "second"))
    with pytest.raises(UsageError, match="lr was 1 and is now 2") as refused:
        step_with(2)
    assert str(lab.storage / "run") in str(refused.value)
    assert "fresh=True" in str(refused.value)
    for settings in ({"lr": 1}, {"lr": 2, "allow_changes": True}):
        with pytest.raises(UsageError, match="still exists"):
            step_with(**settings)
    assert at_the_url() == before
    assert not (lab.path / "second/run").exists()


def test_the_workers_refuse_it_if_the_controller_cannot_reach_the_url(lab, monkeypatch):
    step_with(1)
    before = at_the_url()
    shutil.rmtree(lab.storage)
    monkeypatch.setattr(url_claim, "try_within", lambda *_: None)
    with pytest.raises(train.TrainingFailedError, match="another experiment"):
        step_with(2)
    assert "differ in lr" in (lab.storage / "run" / "error.txt").read_text()
    assert at_the_url() == before
    assert step_with(1).metrics == {"step": 2}


def test_the_same_experiment_recovers_and_an_allowed_change_is_the_new_owner(lab):
    step_with(1)
    shutil.rmtree(lab.storage)
    with pytest.raises(UsageError, match="allow_changes"):
        step_with(2)
    assert step_with(1).metrics == {"step": 2}
    shutil.rmtree(lab.storage)
    assert step_with(2, allow_changes=["lr"]).metrics == {"step": 3}
    assert step_with(3, allow_changes=["lr"]).metrics == {"step": 4}
    shutil.rmtree(lab.storage)
    assert step_with(3).metrics == {"step": 5}


def test_a_copy_of_the_run_s_folder_is_refused_and_a_moved_one_is_not(lab, monkeypatch):
    step_with(1)
    monkeypatch.setenv("RUNWARD_STORAGE", str(shutil.copytree(lab.storage, lab.path / "copy")))
    with pytest.raises(UsageError, match="still exists"):
        step_with(1)
    shutil.rmtree(lab.storage)
    assert step_with(1).metrics == {"step": 2}


def test_a_fresh_run_leaves_the_old_checkpoints_to_the_run_that_was_moved_aside(lab):
    step_with(1)
    before = at_the_url()
    assert step_with(2, fresh=True).metrics == {"step": 1}
    assert step_with(2).metrics == {"step": 2}
    assert before.items() <= at_the_url().items()
    assert contents(runs.get("run.1").result().checkpoint) == {"step": "1", "lr": "1"}
    assert contents(step_with(1, name="run.1").checkpoint) == {"step": "2", "lr": "1"}
    shutil.rmtree(lab.storage)
    assert contents(step_with(2).checkpoint) == {"step": "3", "lr": "2"}


def test_a_run_whose_url_was_taken_over_commits_and_deletes_nothing_more(lab, monkeypatch):
    def loop():
        is_first = train.get_checkpoint() is None
        train.report({}, saved(by=is_first))
        if is_first:
            open_gate("saved")
            pass_gate("taken")
            train.report({}, saved(by="the first, too late"))

    first = start(loop, storage_path=URL, num_to_keep=1)
    pass_gate("saved")
    marker = Path("far/run/.runward")  # Its folder is on a host that the second can't see.
    marker.write_text(marker.read_text().replace(str(lab.storage), "/on/another/host"))
    monkeypatch.setenv("RUNWARD_STORAGE", str(lab.path / "second"))
    second = fit(loop, storage_path=URL, num_to_keep=1)
    open_gate("taken")
    assert "taken over" in str(first.result().error)
    assert contents(second.checkpoint) == {"by": "False"}
    assert len(list(Path("far/run/manifests").iterdir())) == 1
    assert "taken over" in lab.cli("resume", lab.storage / "run", expect=2).output


def test_a_url_with_the_empty_marker_of_format_1_is_recovered(lab):
    step_with(1)
    Path("far/run/.runward").write_text("")
    shutil.rmtree(lab.storage)
    assert step_with(1).metrics == {"step": 2}


def test_a_recovered_sweep_gives_no_trial_another_config_s_checkpoint(lab):
    def sweep():
        shutil.rmtree(lab.storage, ignore_errors=True)
        return tune.Tuner(
            one_more_step,
            param_space={"lr": tune.uniform(0, 1)},
            tune_config=tune.TuneConfig(num_samples=2),
            run_config=tune.RunConfig("run", URL),
        ).fit()

    configs = [result.config for result in sweep()]
    assert [(result.config, result.metrics["step"]) for result in sweep()] == [
        (config, 2) for config in configs
    ]
    marker = Path("far/run/.runward")  # Now it draws others, as a searcher that learns may.
    marker.write_text(marker.read_text().replace('"seed":', '"unknown":'))
    errors = [Path(result.path, "error.txt").read_text() for result in sweep()]
    assert ["differ in lr" in error for error in errors] == [True, True]
