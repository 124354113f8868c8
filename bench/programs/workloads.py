"""What the workers do, the same under every launcher.

`config["api"]` names the module with `report`, which runward and Ray Train spell alike. Under
torchrun there is none.
"""

import importlib
import os
import signal
import time

import probe

PAYLOAD = bytes(1024)


def metrics(step):
    return {"loss": 0.123456789, "accuracy": 0.987654321, "step": step}


def _api(config):
    return importlib.import_module(config["api"]) if "api" in config else None


def _checkpoint(train):
    """Rank 0's, of 1 KB."""
    if train.get_context().get_world_rank() != 0:
        return None
    folder = os.path.join(probe.FOLDER, "checkpoint")
    os.makedirs(folder, exist_ok=True)
    with open(os.path.join(folder, "state.bin"), "wb") as file:
        file.write(PAYLOAD)
    return train.Checkpoint.from_directory(folder)


def empty(config):
    pass


def idle(config):
    probe.hold("idle")


def fail(config):
    raise RuntimeError("I am failing")


def compute(config):
    """Keep a core busy, and report once a second."""
    train = _api(config)

    def step():
        until = time.monotonic() + 1
        while time.monotonic() < until:
            pass
        if train:
            train.report(metrics(0))

    probe.hold("computing", step)


def report(config):
    train = _api(config)
    for _ in range(2):  # Ray's first reports only fill a queue.
        train.report(metrics(0))
    started = time.perf_counter()
    for step in range(config["reports"]):
        train.report(metrics(step))
    report_s = (time.perf_counter() - started) / config["reports"]
    spent_s = 0
    for step in range(config["checkpoints"]):
        checkpoint = _checkpoint(train)
        started = time.perf_counter()
        train.report(metrics(step), checkpoint=checkpoint)
        spent_s += time.perf_counter() - started
    if train.get_context().get_world_rank() == 0:
        probe.note(report_s=report_s, checkpoint_s=spent_s / config["checkpoints"])


def flood(config):
    train = _api(config)
    for name in ("before", "after"):
        for step in range(config[name]):
            train.report(metrics(step))
        probe.hold(name)


def restart(config):
    """Train for a step and save. Then rank 1 is killed while rank 0 waits in a collective."""
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        dist.init_process_group("gloo")
    attempt = probe.count("killed_at")
    dist.all_reduce(torch.ones(1))
    ready_at = time.monotonic()
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(8)).backward()
    optimizer.step()
    probe.note(attempt=attempt, ready_at=ready_at, step_s=time.monotonic() - ready_at)
    if train := _api(config):
        train.report(metrics(attempt), checkpoint=_checkpoint(train))
    dist.barrier()
    if dist.get_rank() == 1 and attempt < config["restarts"]:
        probe.note(killed_at=time.monotonic())
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()
