"""Runs that start from another's checkpoint."""

import json
import os
import signal
from pathlib import Path

import pytest

from runward import runs, train, tune
from runward._model.errors import UsageError
from runward._store.journal.segments import last_holder
from runward.train.torch import State, TorchTrainer
from support import eventually
from tests.train.kit import contents, open_gate, pass_gate, saved

pytestmark = pytest.mark.usefixtures("lab")


def fit(loop, name, workers=1, cls=train.DataParallelTrainer, config=None, **settings):
    scaling, run_config = train.ScalingConfig(workers), train.RunConfig(name, **settings)
    given = {"train_loop_config": config} if config else {}
    return cls(loop, scaling_config=scaling, run_config=run_config, **given).fit()


def base():
    def loop():
        for step, loss in enumerate([3, 1, 2]):
            train.report({"loss": loss}, saved(step=step))

    kept = train.CheckpointConfig(checkpoint_score_attribute="loss", checkpoint_score_order="min")
    return fit(loop, "base", checkpoint_config=kept)


def step_given(config=None):
    return {"step": int(contents(train.get_checkpoint())["step"])}


def test_it_takes_a_run_its_best_a_checkpoint_or_a_folder(lab):
    first = base().best_checkpoints[0][0]
    Path("mine").mkdir()
    Path("mine/step").write_text("7")
    for number, (start, step) in enumerate(
        [("base", 2), ("base:best", 1), (first, 0), ("mine", 7)]
    ):
        assert fit(step_given, f"fork-{number}", start_from=start).return_value == {"step": step}
    assert lab.export("fork-0")["started_from"] == lab.export("base")["checkpoints"][-1]["path"]
    with pytest.raises(UsageError, match="from itself"):
        fit(step_given, "base", start_from=first, fresh=True)
    config = train.RunConfig("sweep", start_from="base:best")
    trials = tune.Tuner(step_given, tune_config=tune.TuneConfig(num_samples=2), run_config=config)
    assert [trial.metrics["step"] for trial in trials.fit()] == [1, 1]
    lab.write(
        "from runward import train; print(open(train.get_checkpoint().path + '/step').read())"
    )
    assert "7" in lab.cli("run", "--start-from", "mine", "main.py").output.split()


def test_it_holds_until_the_run_has_its_own_though_the_source_is_deleted():
    def loop():
        with open("seen", "a") as file:
            print(step_given()["step"], file=file)
        attempts = len(Path("seen").read_text().split())
        if attempts == 1:
            runs.get("base").delete()
        if attempts == 2:
            train.report({}, saved(step=10))
            train.get_checkpoint()
        if attempts < 3:
            os.kill(os.getpid(), signal.SIGKILL)

    base()
    for _ in range(2):
        fit(loop, "fork", start_from="base")
    assert Path("seen").read_text().split() == ["2", "2", "10", "10"]
    with pytest.raises(UsageError, match="start_from is gone"):
        fit(loop, "fork")


def test_a_fork_that_writes_to_its_starting_files_leaves_the_source_as_it_was():
    source = base().checkpoint
    fit(
        lambda: Path(train.get_checkpoint().path, "step").write_text("9"), "fork", start_from="base"
    )
    assert int(contents(source)["step"]) == 2


def test_a_source_that_will_not_do_is_refused_and_code_that_ignores_it_is_told(lab):
    base()
    fit(lambda: 0, "empty")
    for start, said in {"nosuch": "no run", "empty": "no checkpoint", ".": "no run"}.items():
        with pytest.raises(Exception, match=said):
            fit(step_given, "fork", start_from=start)
    fit(lambda: 0, "deaf", start_from="base")
    assert "has not started from base" in lab.export("deaf")["warnings"][0]


def start(loop, name, **settings):
    return train.DataParallelTrainer(loop, run_config=train.RunConfig(name, **settings)).start()


def pretrain():
    train.report({}, saved(step=1))
    pass_gate("go")
    train.report({}, saved(step=2))


def test_a_chain_takes_the_checkpoint_once_its_source_has_finished_whoever_controls_it(lab):
    source = start(pretrain, "a")
    eventually(lambda: source.export()["checkpoints"])
    chained = {"start_from": "a", "after": "a"}
    watched, orphan = (start(step_given, name, **chained) for name in ("watched", "orphan"))
    sweep = tune.Tuner(step_given, run_config=train.RunConfig("sweep", **chained)).start()
    with pytest.raises(UsageError, match="Put a in `after` too"):
        start(step_given, "early", start_from="a", after="watched")
    with pytest.raises(UsageError, match="no checkpoint is best"):
        start(step_given, "best", start_from="a:best", after="a")
    assert watched.export()["started_from"] is None
    os.kill(last_holder(Path(orphan.path, "journal")).pid, signal.SIGKILL)
    eventually(lambda: orphan.status == "UNATTENDED")

    open_gate("go")
    assert watched.result().return_value == {"step": 2}
    assert [trial.metrics["step"] for trial in sweep.result()] == [2]
    assert watched.export()["started_from"] == source.result().checkpoint.path
    with pytest.raises(UsageError, match="orphan has yet to take its checkpoint from a"):
        source.delete()
    orphan.resume()
    assert orphan.result().return_value == {"step": 2}
    source.delete()
    assert fit(step_given, "watched", start_from="a").return_value == {"step": 2}


def test_a_chain_whose_source_saves_nothing_is_paused_until_that_is_mended():
    start(lambda: pass_gate("go"), "a")
    fork = start(step_given, "b", start_from="a", after="a")
    open_gate("go")
    eventually(lambda: fork.status == "PAUSED")
    assert "it can't start from a: a has no checkpoint" in str(fork.export())
    fit(pretrain, "a", fresh=True)
    assert fork.result().return_value == {"step": 2}


def trains(config):
    import torch

    torch.manual_seed(config["seed"])
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    state = State(model=model, optimizer=optimizer, start_parts=config.get("parts"))
    began = state.step, model.weight.item(), bool(optimizer.state)
    for inputs in state.batches(
        torch.utils.data.DataLoader(torch.ones(9, 1)), max_steps=config["n"]
    ):
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    trained = model.weight.item()
    torch.nn.init.constant_(model.weight, 100)  # As when an average is swapped in.
    state.report({})
    return began, trained


def test_a_state_goes_on_whole_or_takes_the_weights_alone():
    def run(name, start=None, **config):
        result = fit(trains, name, cls=TorchTrainer, config=config, start_from=start)
        return tuple(result.return_value[0]), result.return_value[1]

    weight = run("base", seed=0, n=3)[1]
    assert run("whole", "base", seed=0, n=6) == ((3, weight, True), run("plain", seed=0, n=6)[1])
    assert run("weights", "base", seed=1, n=2, parts=["model"])[0] == (0, 100, False)


def test_a_chain_is_refused_once_its_source_has_another_checkpoint(lab, capsys):
    def pre(steps, **settings):
        def loop(config):
            state = State()
            list(state.batches([1], max_steps=config["steps"]))
            state.report({})

        fit(loop, "pre", cls=TorchTrainer, config={"steps": steps}, **settings)

    def given():
        return json.loads(Path(train.get_checkpoint().path, "state.json").read_text())["step"]

    def post(**settings):
        return fit(given, "post", start_from="pre", after="pre", **settings).return_value

    for _ in range(2):
        pre(1)
        assert post() == fit(given, "loose", start_from="pre").return_value == 1
    assert "own copy" not in capsys.readouterr().err

    pre(2, allow_changes=True)
    with pytest.raises(UsageError, match=r"(?s)another experiment.*another checkpoint.*fresh=True"):
        post()
    assert fit(given, "loose", start_from="pre").return_value == 1
    assert "loose began with its own copy of pre, which has another" in capsys.readouterr().err
    assert [post(allow_changes=["start_from"]), post(), post(fresh=True)] == [1, 1, 2]

    assert "deleted or replaced" not in lab.cli("show", "post").output
    pre(2, fresh=True)
    with pytest.raises(UsageError, match="another experiment"):
        post()
    assert "deleted or replaced" in lab.cli("show", "post").output


SCORED = """
import tempfile
from runward import train

for step, loss in enumerate([3, 1, 2] if train.get_checkpoint() is None else []):
    with tempfile.TemporaryDirectory() as folder:
        open(f"{folder}/step", "w").write(str(step))
        train.report({"loss": loss}, train.Checkpoint(folder))
"""


def test_a_script_s_metric_makes_a_best_checkpoint_and_is_read_if_printed(lab):
    lab.write(SCORED)
    ranked = ("--metric", "loss", "--mode", "min")
    lab.cli("run", "--name", "base", "main.py")
    advice = lab.cli("gc", "base", "-y", expect=2).output
    assert ("--metric" in advice, "--keep" in advice) == (True, False)
    lab.cli("run", "--name", "base", *ranked, "main.py")
    lab.cli("gc", "base", "-y")
    assert [x["loss"] for _, x in runs.get("base").result().best_checkpoints] == [2, 1]
    assert fit(step_given, "fork", start_from="base:best").return_value == {"step": 1}

    lab.write("print('loss: 0.25')")
    assert "together" in lab.cli("run", *ranked[:2], "main.py", expect=2).output
    lab.cli("run", "--name", "plain", *ranked, "main.py")
    assert runs.get("plain").result().metrics["loss"] == 0.25
    lab.cli("run", "--name", "found", *ranked, "--metric-regex", r"0\.(\d+)", "main.py")
    assert runs.get("found").result().metrics["loss"] == 25


def test_a_trial_s_best_is_the_same_to_start_from_to_fetch_and_to_keep(lab):
    def loop(config):
        for step, loss in enumerate([3, 1, 2]):
            train.report({"loss": loss}, saved(step=step))

    config = tune.TuneConfig(metric="loss", mode="min")
    tune.Tuner(loop, tune_config=config, run_config=train.RunConfig("sweep")).fit()
    lab.cli("gc", "sweep", "--keep", "best", "-y")
    for at, name in enumerate(["sweep", "sweep/trial_00000"]):
        assert fit(step_given, f"fork-{at}", start_from=f"{name}:best").return_value == {"step": 1}
        assert Path(runs.get(name).fetch(best=True), "step").read_text() == "1"
