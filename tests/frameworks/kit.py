"""What these tests do inside workers. The pytest process imports it too, so it stays light."""

import json
import os
import runpy
import signal
import threading
from functools import partial
from pathlib import Path
from unittest import mock

from runward import train
from runward._worker.session import Session
from runward.train.torch import TorchTrainer
from tests.support import eventually


def record_steps(name, then=lambda steps: None):
    """Log each optimizer step's learning rate and weights. `then` gets the number of steps."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps = []

    def record(optimizer, *_):
        groups = optimizer.param_groups
        weights = [weight.sum().item() for group in groups for weight in group["params"]]
        steps.append([groups[0]["lr"], weights])
        with open(f"{name}-{os.environ['RANK']}.jsonl", "a") as file:
            print(json.dumps(steps[-1]), file=file)
        then(len(steps))

    return register_optimizer_step_post_hook(record)


def recorded(name):
    """The steps under that name, which must have left both ranks with the same weights."""
    zero, one = (Path(f"{name}-{rank}.jsonl").read_text().splitlines() for rank in (0, 1))
    assert zero == one
    return [json.loads(line) for line in zero]


def signal_rank_one(number, at, steps):
    if steps == at and os.environ["RANK"] == "1":
        os.kill(os.getpid(), number)


def warn_then_wait(at, steps):
    """Rank 1 is warned at that step. The next never ends, so the attempt has to be stopped."""
    signal_rank_one(signal.SIGTERM, at, steps)
    if steps > at:
        threading.Event().wait()


def run_disturbed(example, kill_at):
    """Run an example, whose rank 1 is killed once and whose validations wait for training's end."""
    init = TorchTrainer.__init__

    def disturb(self, loop, *, validation_config, **settings):
        late = train.ValidationConfig(partial(_after_training, validation_config.fn))
        init(self, partial(_disturbed, loop, kill_at), validation_config=late, **settings)

    with mock.patch.object(TorchTrainer, "__init__", disturb):
        runpy.run_path(example, run_name="__main__")


def _disturbed(loop, kill_at, config):
    if train.get_checkpoint():
        record_steps("resumed")
    else:
        # In the same processes, since a run of its own would import the framework all over again.
        uncounted = mock.patch("runward.train._frameworks._trainings", 0)
        with record_steps("undisturbed"), mock.patch.object(Session, "report"), uncounted:
            loop(config)
        record_steps("killed", partial(signal_rank_one, signal.SIGKILL, kill_at))
    loop(config)
    Path("trained").touch()


def _after_training(validate, checkpoint):
    eventually(Path("trained").exists)
    return validate(checkpoint)
