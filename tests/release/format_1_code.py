"""The code of the runs in `format-1`. Their pickles name these functions, so none may be renamed.

Where a run is to be interrupted, it waits for as long as `INTERRUPT` is set.
"""

import math
import os
import signal
import tempfile
import time
from pathlib import Path

from runward import train, tune

INTERRUPT = "FORMAT_1_INTERRUPT"


def hold(name):
    if os.environ.get(INTERRUPT):
        Path(f"{name}.waiting").touch()
        time.sleep(600)


def step_of(checkpoint):
    with checkpoint.as_directory() as folder:
        return int(Path(folder, "step-0").read_text())


def save(step, metrics, **settings):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, f"step-{train.get_context().get_world_rank()}").write_text(str(step))
        train.report(metrics, train.Checkpoint.from_directory(folder), **settings)


def steps(last):
    checkpoint = train.get_checkpoint()
    return range(step_of(checkpoint) + 1 if checkpoint else 1, last + 1)


def loop(config):
    rank, is_first_try = train.get_context().get_world_rank(), train.get_checkpoint() is None
    for step in steps(4):
        print(f"step {step}")
        if step == 2 and rank == 1 and is_first_try:
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 4:
            hold(f"rank-{rank}")
        metrics = {"loss": math.nan if step == 2 else config["lr"] / step, "more": {"step": step}}
        save(step, metrics, validation=train.ValidationTaskConfig({"scale": 10}))
    return {"steps": 4}


def validate(checkpoint, scale, offset):
    step = step_of(checkpoint)
    if step == 2:
        raise ValueError("diverged")
    if step == 3:
        hold("validation")
    return {"score": scale * step + offset}


def trial(config, data):
    for step in steps(3):
        if config["kind"] == "broken":
            raise ValueError("a broken trial")
        if config["kind"] == "long" and step == 2:
            hold("trial")
        save(step, {"score": data[config["kind"]] * step})


def trial_alone():
    trial({"kind": "long"}, {"long": 1})


def double(config):
    return 2 * config["uniform"]


def is_passing(error):
    return isinstance(error, TimeoutError)


def never(name, metrics):
    return False


class Patient(tune.Stopper):
    pass


class Diary(train.UserCallback):
    def after_status_change(self, run_context, status, detail):
        with open("diary.txt", "a") as file:
            print(status, file=file)
