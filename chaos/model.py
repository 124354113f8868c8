"""The run under attack: `python -m chaos.model SITE NAME`.

Each rank keeps a momentum of its own, so losing, repeating or mixing up any shard of any
checkpoint changes the final weights.
"""

import fcntl
import hashlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from chaos.sites import SITES
from runward import train
from runward.train.collective import all_gather

EPOCHS, STEPS, RANKS, FEATURES = 40, 3, 2, 16
MODES = list(train.CheckpointUploadMode)


def digest(contents):
    return hashlib.sha256(b"".join(contents)).hexdigest()


def digest_of(folder):
    return digest(path.read_bytes() for path in sorted(Path(folder).iterdir()))


def batch(*seed):
    import numpy as np

    random = np.random.default_rng(seed)
    x = random.normal(size=(8, FEATURES))
    return x, x @ np.linspace(-1, 1, FEATURES) + random.normal(size=8)


def start_stray():
    """A child that has left the process group, and that nobody waits for."""
    return subprocess.Popen(["sleep", "3600"], start_new_session=True)


def claim(rank, scratch):
    """Hold this rank's lock until the process ends, or leave word that another has it."""
    lock = os.open(Path(scratch, f"lock-{rank}"), os.O_CREAT | os.O_WRONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        Path(scratch, f"twice-{rank}").touch()


def train_loop(config):
    import numpy as np

    start_stray()
    context = train.get_context()
    rank, first = context.get_world_rank(), 0
    claim(rank, config["scratch"])
    weights, momentum = np.zeros(FEATURES), np.zeros(FEATURES)
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = np.fromfile(Path(folder, f"rank-{rank}"))
        first, (weights, momentum) = int(state[0]) + 1, np.split(state[1:], 2)
    for epoch in range(first, EPOCHS):
        for step in range(STEPS):
            x, y = batch(epoch, step, rank)
            momentum = 0.5 * momentum + x.T @ (x @ weights - y) / len(y)
            weights = weights - 0.03 * sum(all_gather(momentum))
            train.report({"epoch": epoch, "step": step})
            time.sleep(config["step_s"])
        shard = np.concatenate([[epoch], weights, momentum]).tobytes()
        metrics = {"epoch": epoch, "digest": digest(all_gather(shard))}
        mode = MODES[epoch % len(MODES)]
        in_place = mode is train.CheckpointUploadMode.NO_UPLOAD
        folder = context.get_staging_dir() if in_place else tempfile.mkdtemp(dir=config["scratch"])
        Path(folder, f"rank-{rank}").write_bytes(shard)
        train.report(
            metrics, train.Checkpoint(folder), checkpoint_upload_mode=mode, validation=True
        )


def validate(checkpoint):
    import numpy as np

    start_stray()
    time.sleep(0.02)
    with checkpoint.as_directory() as folder:
        weights = np.fromfile(Path(folder, "rank-0"))[1 : 1 + FEATURES]
        x, y = batch(EPOCHS)
        return {"loss": float(np.mean((x @ weights - y) ** 2)), "validated": digest_of(folder)}


if __name__ == "__main__":
    site = SITES[sys.argv[1]]
    train.DataParallelTrainer(
        train_loop,
        train_loop_config={"step_s": site.step_s, "scratch": tempfile.gettempdir()},
        scaling_config=train.ScalingConfig(num_workers=RANKS),
        run_config=train.RunConfig(
            name=sys.argv[2],
            backend=site.backend,
            failure_config=train.FailureConfig(max_failures=-1),
            checkpoint_config=train.CheckpointConfig(3, "loss", "min"),
        ),
        validation_config=train.ValidationConfig(validate, max_in_flight=2),
    ).fit()
