"""The run under attack: `python -m chaos.model SITE NAME`.

It is DDP with Adam, on three ranks. Each also keeps a running mean of its own inputs, so losing,
repeating or mixing up any shard of any checkpoint changes the final weights.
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
from runward.train.torch import TorchTrainer

EPOCHS, STEPS, RANKS, FEATURES = 120, 2, 3, 16
MODES = list(train.CheckpointUploadMode)


def digest(contents):
    return hashlib.sha256(b"".join(contents)).hexdigest()


def digest_of(folder):
    return digest(path.read_bytes() for path in sorted(Path(folder).iterdir()))


def batch(*seed):
    import torch

    random = torch.Generator().manual_seed(hash(seed))
    x, noise = torch.randn(8, FEATURES, generator=random), torch.randn(8, generator=random)
    return x, (x @ torch.linspace(-1, 1, FEATURES) + noise)[:, None]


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


def network():
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Linear(FEATURES, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
    return torch.nn.Sequential(*layers)


def flatten(tensors):
    return b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)


def fill(tensors, data):
    import torch

    values = torch.frombuffer(bytearray(data), dtype=torch.float32)
    for tensor in tensors:
        tensor.data.copy_(values[: tensor.numel()].view_as(tensor))
        values = values[tensor.numel() :]


def train_loop(config):
    import torch

    start_stray()
    context = train.get_context()
    rank = context.get_world_rank()
    claim(rank, config["scratch"])
    # DDP otherwise rebuilds its buckets after its first step, and so adds in another order.
    model = torch.nn.parallel.DistributedDataParallel(network(), find_unused_parameters=True)
    adam = torch.optim.Adam(model.parameters(), lr=0.01)
    for weights in model.parameters():
        moments = {name: torch.zeros_like(weights) for name in ("exp_avg", "exp_avg_sq")}
        adam.state[weights] = {"step": torch.tensor(0.0), **moments}
    done, mean = torch.zeros(1), torch.zeros(FEATURES)
    state = [
        *model.parameters(),
        *(t for own in adam.state.values() for t in own.values()),
        mean,
        done,
    ]
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            fill(state, Path(folder, f"rank-{rank}").read_bytes())
    for epoch in range(int(done), EPOCHS):
        for step in range(STEPS):
            x, y = batch(epoch, step, rank)
            mean.lerp_(x.mean(0), 0.1)
            adam.zero_grad()
            torch.nn.functional.mse_loss(model(x - mean), y).backward()
            adam.step()
            train.report({"epoch": epoch, "step": step})
            time.sleep(config["step_s"])
        done += 1
        shard = flatten(state)
        metrics = {"epoch": epoch, "digest": digest(all_gather(shard))}
        mode = MODES[epoch % len(MODES)]
        in_place = mode is train.CheckpointUploadMode.NO_UPLOAD
        folder = context.get_staging_dir() if in_place else tempfile.mkdtemp(dir=config["scratch"])
        Path(folder, f"rank-{rank}").write_bytes(shard)
        train.report(
            metrics, train.Checkpoint(folder), checkpoint_upload_mode=mode, validation=True
        )


def validate(checkpoint):
    start_stray()
    time.sleep(0.02)
    with checkpoint.as_directory() as folder:
        model, (x, y) = network(), batch(EPOCHS)
        fill(model.parameters(), Path(folder, "rank-0").read_bytes())
        return {"loss": (model(x) - y).square().mean().item(), "validated": digest_of(folder)}


if __name__ == "__main__":
    site = SITES[sys.argv[1]]
    TorchTrainer(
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
