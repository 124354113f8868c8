"""What the tests of this folder share. Their run is always named "r"."""

import json
import os
import signal
import textwrap

from runward import runs
from support import eventually

PRELUDE = '''
import os, signal, subprocess, sys, tempfile, time
from pathlib import Path

from runward import backends, train
from runward.train.collective import barrier


def rank():
    return train.get_context().get_world_rank()


def mark(name):
    Path(f"{name}.part{os.getpid()}").write_text(str(os.getpid()))
    os.rename(f"{name}.part{os.getpid()}", name)


def first_time(name):
    return not os.path.exists(name) and not mark(name)


def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def save(step, validation=False, **metrics):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        Path(folder, f"rank-{rank()}").write_text(str(step))
        train.report({"step": step, **metrics}, train.Checkpoint(folder), validation=validation)


def step_of(checkpoint):
    return int(Path(checkpoint.path, "rank-0").read_text())


def saved():
    """The step of the checkpoint to carry on from, or 0."""
    checkpoint = train.get_checkpoint()
    return step_of(checkpoint) if checkpoint else 0


def trainer(loop, workers=2, validate=None, keep=None, grace_s=5, kind=None, **failures):
    return (kind or train.DataParallelTrainer)(
        loop,
        scaling_config=train.ScalingConfig(num_workers=workers),
        run_config=train.RunConfig(
            name="r",
            failure_config=train.FailureConfig(**failures),
            checkpoint_config=train.CheckpointConfig(keep, "score" if keep else None),
            backend=backends.Local(grace_period_s=grace_s),
        ),
        validation_config=validate and train.ValidationConfig(validate),
    )


def gated():
    """Saves step 1, waits for the file "go", and saves step 2."""
    if not saved():
        save(1)
    mark(f"waiting-{rank()}")
    wait_for("go")
    save(2)


'''


def program(source):
    return PRELUDE + textwrap.dedent(source).lstrip("\n")


def start(lab, source, **env):
    return lab.start_python(program(source), **env)


def fit(lab, source, expect=0, **env):
    """Returns what it printed."""
    return start(lab, source, **env).wait(expect).output


def start_gated(lab, source="trainer(gated).fit()"):
    """Returns once both ranks wait at the gate, and the journal says so."""
    controller = start(lab, source)
    await_gate(lab)
    return controller


def await_gate(lab):
    for rank in (0, 1):
        pid_in(lab, f"waiting-{rank}")
        (lab.path / f"waiting-{rank}").unlink()
    eventually(lambda: export()["checkpoints"] and status() == "RUNNING")


def pid_in(lab, name):
    eventually((lab.path / name).exists)
    return int((lab.path / name).read_text())


def release(lab, name="go"):
    (lab.path / name).touch()


def line_of(lab, text, name="main.py"):
    lines = (lab.path / name).read_text().splitlines()
    (number,) = (at for at, line in enumerate(lines, 1) if text in line)
    return number


def export():
    return runs.get("r").export()


def status():
    return runs.get("r").status


def failures():
    """For each attempt that failed, the exit code's name and what was decided."""
    found = [attempt["failure"] for attempt in export()["attempts"] if attempt["failure"]]
    return [(failure["name"], failure["decision"]) for failure in found]


def steps():
    return [checkpoint["metrics"]["step"] for checkpoint in export()["checkpoints"]]


def worker_pids():
    return [worker["pid"] for worker in export()["attempts"][-1]["workers"]]


def segments(lab):
    return sorted((lab.storage / "r" / "journal").glob("*.jsonl"))


def records(lab, kind):
    lines = [line for path in segments(lab) for line in path.read_text().split("\n")[1:-1]]
    return [record for line in lines if (record := json.loads(line)["record"])["type"] == kind]


def states(lab):
    return [record["state"] for record in records(lab, "Moved")]


def contents(folder):
    return {str(path): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def kill_controller(lab, controller):
    os.kill(controller.pid, signal.SIGKILL)
    controller.wait()
    eventually(lambda: not lab.processes())
