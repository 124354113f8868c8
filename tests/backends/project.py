"""The user's own module, which is copied beside each program. `backend` is all that differs.

A test and its programs meet through files in their working directory: gates, which the test opens,
and notes, which it reads.
"""

import os
import tempfile
import time
from pathlib import Path

from runward import backends, train


def backend(**placement):
    match os.environ["BACKEND"]:
        case "slurm":
            return backends.Cluster("slurm", poll_interval_s=0.3, backoff_s=0.2, **placement)
        case "ray":
            return backends.Ray(**placement)
        case name:
            return name


def trainer(loop, *, per_node=1, validate=None, kind=train.DataParallelTrainer, **run_config):
    """Two nodes' worth of workers."""
    return kind(
        loop,
        scaling_config=train.ScalingConfig(num_workers=2 * per_node),
        run_config=train.RunConfig("run", backend=backend(workers_per_node=per_node), **run_config),
        validation_config=validate and train.ValidationConfig(validate),
    )


def rank():
    return train.get_context().get_world_rank()


def save(step, validation=False, **metrics):
    """Report a checkpoint, of which each rank has a shard."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, f"shard-{rank()}").write_text(str(step))
        train.report({"step": step, **metrics}, train.Checkpoint(folder), validation=validation)


def shards(checkpoint):
    """The step in each shard, in the order of the ranks."""
    with checkpoint.as_directory() as folder:
        return [int(shard.read_text()) for shard in sorted(Path(folder).glob("shard-*"))]


def saved_step():
    checkpoint = train.get_checkpoint()
    return shards(checkpoint)[rank()] if checkpoint else 0


def note(name, value):
    with open(name, "a") as file:
        file.write(f"{value}\n")


def pass_gate(name):
    note(f"at-{name}", os.getpid())
    while not os.path.exists(name):
        time.sleep(0.05)


def three_steps():
    """Waits at the gate `go` once the first is committed."""
    for step in range(saved_step() + 1, 4):
        if step == 2:
            pass_gate("go")
        save(step)
        note(f"steps-{rank()}", step)
