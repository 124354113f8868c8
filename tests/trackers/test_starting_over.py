"""A run that begins again with other settings or code gets new tracker runs."""

from tests.callbacks.test_tensorboard import curves

REPORTS = """
import sys
from runward import train

for step in range(steps := int(sys.argv[2])):
    train.report({"loss": steps + step})
assert steps < 3
"""

OWN_CALLS = """
import mlflow, wandb, settings

mlflow.start_run(run_name="x")
mlflow.log_param("lr", settings.LR)
wandb.init(project="p", name="x").log({"lr": settings.LR})
assert settings.LR < 1
"""


def test_callbacks_keep_a_failed_start_apart_from_one_with_other_arguments(lab, store, server):
    track = ["--track", "mlflow", "--track", "wandb", "--track", "tensorboard"]
    command = ["run", "--name=run", *track, lab.write(REPORTS), "--n"]
    lab.cli(*command, "3", "--api-key=hunter2", expect=1, WANDB_PROJECT="p", **server.env)
    assert "tensorboard.1" in lab.cli(*command, "1", WANDB_PROJECT="p", **server.env).output
    failed, finished = [(1, 3), (2, 4), (3, 5)], [(1, 1)]
    assert [(run.status, run.params, run.curves["loss"]) for run in store.runs] == [
        ("FAILED", {"n": "3", "api-key": "HIDDEN"}, failed),
        ("FINISHED", {"n": "1"}, finished),
    ]
    assert [(run.state, run.settings) for run in server.runs.values()] == [
        ("failed", {"n": 3, "api-key": "HIDDEN"}),
        ("finished", {"n": 1}),
    ]
    assert curves(lab.storage / "run") == {
        "tensorboard.1/train: loss": failed,
        "tensorboard/train: loss": finished,
    }


def test_a_script_s_own_calls_do_too_after_an_edit_of_a_module(lab, store, server):
    script = lab.write(OWN_CALLS)
    for lr, code in ((10, 1), (0.5, 0)):
        lab.write(f"LR = {lr}", "settings.py")
        lab.cli("run", "--name=run", script, expect=code, **server.env)
    assert [(x.status, x.params["lr"]) for x in store.runs] == [
        ("FAILED", "10"),
        ("FINISHED", "0.5"),
    ]
    assert [run.state for run in server.runs.values()] == ["failed", "finished"]
