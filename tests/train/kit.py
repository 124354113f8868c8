"""What these tests and their training functions share. Workers import it, so it stays light.

A test and its workers have one working directory, and meet through gates: files in it.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import fields
from pathlib import Path

from runward import train

NAME = "run"


def trainer(function, workers=1, *, config=None, validate=None, **settings):
    """Each of `settings` goes to the config class that has such a field."""

    def take(cls):
        return {f.name: settings.pop(f.name) for f in fields(cls) if f.name in settings}

    cls = settings.pop("cls", train.DataParallelTrainer)
    task = train.ValidationTaskConfig(**take(train.ValidationTaskConfig))
    validation = validate and train.ValidationConfig(validate, task, **take(train.ValidationConfig))
    return cls(
        function,
        train_loop_config=config,
        scaling_config=train.ScalingConfig(workers, **take(train.ScalingConfig)),
        validation_config=validation,
        run_config=train.RunConfig(
            name=settings.pop("name", NAME),
            failure_config=train.FailureConfig(**take(train.FailureConfig)),
            checkpoint_config=train.CheckpointConfig(**take(train.CheckpointConfig)),
            **settings,
        ),
    )


def fit(*arguments, **settings):
    return trainer(*arguments, **settings).fit()


def start(*arguments, **settings):
    return trainer(*arguments, **settings).start()


def rank():
    return train.get_context().get_world_rank()


def saved(**files):
    """A checkpoint in a new folder, with these texts in files of these names."""
    folder = tempfile.mkdtemp(dir=".")
    for name, text in files.items():
        Path(folder, name).write_text(str(text))
    return train.Checkpoint.from_directory(folder)


def contents(checkpoint):
    with checkpoint.as_directory() as folder:
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): path.read_text() for path in files}


def open_gate(name, text=""):
    Path(f"{name}.draft{os.getpid()}").write_text(str(text))
    os.replace(f"{name}.draft{os.getpid()}", f"{name}.gate")


def is_open(name):
    return os.path.exists(f"{name}.gate")


def pass_gate(name):
    """Wait until the gate is open, and return the text that it was opened with."""
    until = time.monotonic() + 90
    while not is_open(name):
        assert time.monotonic() < until, f"the gate {name!r} never opened"
        time.sleep(0.01)
    return Path(f"{name}.gate").read_text()


def start_stubborn_child(name):
    """One that ignores SIGTERM, leaves the session and is orphaned. Returns its pid."""
    subprocess.run([sys.executable, "-S", "-c", _STUBBORN, name], start_new_session=True)
    return int(pass_gate(name))


_STUBBORN = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork() == 0:
    with open(sys.argv[1], "w") as file:
        file.write(str(os.getpid()))
    os.replace(sys.argv[1], sys.argv[1] + ".gate")
    time.sleep(600)
"""


def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)
    time.sleep(600)


def statuses(run):
    return [checkpoint["status"] for checkpoint in run.export()["checkpoints"]]
