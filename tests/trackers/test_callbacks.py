"""One tracker run for each run or trial, on the real clients."""

import sys
import textwrap
from pathlib import Path

import pytest

from runward import runs, train
from support import eventually
from tests.callbacks.test_stored import kill_controller
from tests.trackers.kit import PRELUDE, sync, written
from tests.trackers.wandb_server import KEY
from tests.train.kit import open_gate

AXIS = "runward/report"

RESTARTED = """
class Doorman(train.UserCallback):
    def after_validation(self, run_context, **_):
        open_gate(f"validated-{run_context.report}")

def work(config):
    if train.get_checkpoint() is None:
        train.report({"loss": 8, "note": "text"}, saved(step=1), validation=True)
        train.report({"loss": 7, "acc@1": 0.25})
        die()
    train.report({"loss": 7, "acc@1": 0.5}, saved(step=2), validation=True)
    train.report({"loss": 6, "grad": {"norm": 3}})

def validate(checkpoint):
    if (step := int(open(checkpoint.path + "/step").read())) == 1:
        pass_gate("validated-2")
    return {"loss": step / 4}

callbacks = [train.MLflowCallback(experiment_name="vision"), train.WandbCallback("p"), Doorman()]
config = {"lr": 0.1, "net": {"depth": 2}}
fit(work, config=config, validate=validate, max_in_flight=2, callbacks=callbacks)

import mlflow, wandb
assert (mlflow.active_run(), wandb.run, os.environ.get("WANDB_SERVICE")) == (None, None, None)
"""


def test_a_restart_keeps_the_run_and_validations_keep_their_steps(lab, store, server):
    program = lab.python(PRELUDE + RESTARTED, **server.env)
    assert "callback" not in program.output
    (run,) = store.runs
    assert (run.name, run.status) == ("run", "FINISHED")
    assert run.params == {"lr": "0.1", "net/depth": "2"}
    assert store.ask("select name from experiments where experiment_id = 1") == [("vision",)]
    assert run.curves == {
        "loss": [(1, 8), (2, 7), (3, 6)],
        "acc_1": [(2, 0.25), (2, 0.5)],
        "grad/norm": [(3, 3)],
        "validation/loss": [(1, 0.25), (2, 0.5)],
    }
    (run,) = server.runs.values()
    assert (run.name, run.project, run.state) == ("run", "p", "finished")
    assert run.settings == {"lr": 0.1, "net": {"depth": 2}}
    assert run.curve("loss", AXIS) == [(1, 8), (2, 7), (3, 6)]
    assert run.curve("validation/loss", AXIS) == [(2, 0.5), (1, 0.25)]
    assert (run.summary["validation/loss"], run.summary["acc@1"]) == (0.5, 0.5)
    assert KEY.encode() not in written(lab)


SCRIPT = """
if train.get_checkpoint() is None:
    train.report({"loss": 3}, saved(step=1))
train.report({"loss": 2})
pass_gate("resumed")
train.report({"loss": 1})
raise ValueError("diverged")
"""


def points_given_to_wandb(lab):
    return sum(len(path.read_text().split()) for path in lab.storage.glob("run/*/wandb-*.points"))


@pytest.mark.parametrize("is_online", [True, False])
def test_a_later_controller_with_other_variables_loses_and_repeats_nothing(
    lab, store, server, monkeypatch, is_online
):
    env = server.env if is_online else {}
    script = lab.write(PRELUDE + SCRIPT)
    track = ["--track", "mlflow", "--track", "wandb", "--track", "tensorboard"]
    lab.cli("run", "--name=run", "--detach", *track, script, "--lr=1e-3", WANDB_PROJECT="p", **env)
    eventually(lambda: store.runs and len(store.runs[0].curves.get("loss", ())) == 2)
    eventually(
        lambda: points_given_to_wandb(lab) == 2 and list(lab.storage.glob("*/*/wandb*.json"))
    )
    kill_controller(lab)
    open_gate("resumed")
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    lab.cli("resume", "run", expect=1, **env)

    (run,) = store.runs
    assert (run.status, run.params) == ("FAILED", {"lr": "0.001"})
    assert run.curves == {"loss": [(1, 3), (2, 2), (3, 1)]}
    (run,) = server.runs.values() if is_online else sync(lab, server)
    assert (run.name, run.project, run.state, run.settings) == ("run", "p", "failed", {"lr": 0.001})
    assert run.curve("loss", AXIS) == [(1, 3), (2, 2), (3, 1)]
    assert list(Path(lab.storage, "run/tensorboard/train").iterdir())


def test_a_pause_and_an_abort_with_no_controller_leave_nothing_running(
    lab, store, server, monkeypatch
):
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    script = lab.write(PRELUDE + "pass_gate('paused'); die()")
    track = ["--track=mlflow", "--track=wandb", "--max-restarts=1"]
    lab.cli("run", "--name=run", "--detach", *track, script)

    def shown():
        return store.statuses + [run.state for run in server.runs.values()]

    eventually(lambda: shown() == ["RUNNING", "running"])
    runs.get("run").pause()
    open_gate("paused")
    eventually(lambda: shown() == ["SCHEDULED", "preempted"])
    kill_controller(lab)
    runs.get("run").abort()
    eventually(lambda: shown() == ["KILLED", "killed"])


def test_a_sweeps_trials_are_grouped_under_it(lab, store, server):
    script = lab.write("import sys; print('score', 6 / int(sys.argv[1]))")
    options = ["--name=grid", "--param=x=0,2", "--metric=score", "--mode=max"]
    track = ["--track=mlflow", "--track=wandb"]
    lab.cli("sweep", *options, *track, script, "{x}", expect=None, **server.env)
    sweep, *trials = store.runs
    assert (sweep.name, sweep.status) == ("grid", "FINISHED")
    assert {run.tags["mlflow.parentRunId"] for run in trials} == {sweep.id}
    assert {run.name: (run.params, run.status, run.curves) for run in trials} == {
        "grid/trial_00000": ({"x": "0"}, "FAILED", {}),
        "grid/trial_00001": ({"x": "2"}, "FINISHED", {"score": [(1, 3)]}),
    }
    assert {run.name: (run.group, run.settings, run.state) for run in server.runs.values()} == {
        "grid/trial_00000": ("grid", {"x": 0}, "failed"),
        "grid/trial_00001": ("grid", {"x": 2}, "finished"),
    }


def test_a_second_fit_goes_on_and_a_fresh_or_deleted_run_starts_anew(lab, store, server):
    program = lab.start_python(
        PRELUDE
        + textwrap.dedent("""
        def work(config):
            train.report({"x": config["x"]}, saved(step=1))

        callbacks = [train.MLflowCallback(), train.WandbCallback()]
        fit(work, config={"x": 1}, callbacks=callbacks)
        fit(work, config={"x": 2}, callbacks=callbacks, allow_changes=True)
        fit(work, config={"x": 3}, callbacks=callbacks, fresh=True)
        print("three fits", flush=True)
        pass_gate("deleted")
        fit(work, config={"x": 4}, callbacks=callbacks, allow_changes=True)
        """),
        **server.env,
    )
    program.wait_for("three fits")
    first, fresh = store.runs
    assert (first.params["x"], first.tags["runward.changed.x"]) == ("1", "2")
    assert (first.curves["x"], fresh.curves["x"]) == ([(1, 1), (2, 2)], [(1, 3)])
    assert [(run.settings["x"], run.curve("x", AXIS)) for run in server.runs.values()] == [
        (2, [(1, 1), (2, 2)]),
        (3, [(1, 3)]),
    ]
    store.ask("update runs set lifecycle_stage = 'deleted' where run_uuid = ?", fresh.id)
    server.deleted.add(server.runs.popitem()[0])
    open_gate("deleted")
    program.wait(0)
    assert store.runs[2].curves["x"] == [(1, 3), (2, 4)]
    assert server.runs.popitem()[1].curve("x", AXIS) == [(1, 3), (2, 4)]


def test_a_run_with_no_tracker_loads_none(lab):
    lab.python(
        PRELUDE
        + textwrap.dedent("""
        import sys

        def loaded():
            return [name for name in sys.modules if "mlflow" in name or "wandb" in name]

        result = fit(lambda: train.report({"loaded": loaded()}))
        assert result.metrics["loaded"] == loaded() == []
        """)
    )
    assert not (lab.storage / "run" / "trackers").exists()


@pytest.mark.parametrize(
    ("callback", "extra"), [(train.MLflowCallback, "mlflow"), (train.WandbCallback, "wandb")]
)
def test_a_missing_extra_says_what_to_install(monkeypatch, callback, extra):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ValueError, match=rf'pip install "\.\[{extra}\]"'):
        callback()


def test_a_uri_with_a_password_is_refused_without_being_shown():
    with pytest.raises(ValueError, match="MLFLOW_TRACKING_URI") as error:
        train.MLflowCallback("postgresql://ada:hunter2@localhost/runs")
    assert "hunter2" not in str(error.value)
