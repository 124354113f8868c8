"""The random generators, which Lightning leaves out of its checkpoints."""

import random
import sys
from typing import Any

import torch


def collect(device: torch.device) -> dict[str, Any]:
    """In types that `torch.load` takes with `weights_only`."""
    state = {"python": random.getstate(), "cpu": torch.get_rng_state()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    if numpy_random := sys.modules.get("numpy.random"):
        name, keys, *rest = numpy_random.get_state()
        state["numpy"] = (name, keys.tolist(), *rest)
    return state


def restore(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)
    if (numpy_random := sys.modules.get("numpy.random")) and "numpy" in state:
        numpy_random.set_state(state["numpy"])
