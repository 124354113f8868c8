"""What it takes, beyond Lightning's checkpoint, to go on as if nothing had happened."""

import random
import sys
from typing import Any

import torch


def get_random_state(device: torch.device) -> dict[str, Any]:
    """In types that `torch.load` takes with `weights_only`."""
    state = {"python": random.getstate(), "cpu": torch.get_rng_state()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    if numpy_random := sys.modules.get("numpy.random"):
        name, keys, *rest = numpy_random.get_state()
        state["numpy"] = (name, keys.tolist(), *rest)
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)
    if (numpy_random := sys.modules.get("numpy.random")) and "numpy" in state:
        numpy_random.set_state(state["numpy"])


def close_epoch(fit_loop: Any) -> None:
    """After a checkpoint from an epoch's end, have the next epoch start like any other.

    Left to itself, Lightning 2.6 opens the loader before it restores the sampler's epoch, so the
    loader's workers serve the first epoch's order again. With `max_steps` it also ends the saved
    epoch a second time, which steps the schedules once too often.
    """
    progress = fit_loop.epoch_progress
    is_between_epochs = progress.current.processed == progress.current.ready
    if is_between_epochs and hasattr(fit_loop, "on_iteration_done"):  # Since Lightning 2.5.
        for count in (progress.total, progress.current):
            count.completed = count.processed
        for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
            loop.on_iteration_done()
