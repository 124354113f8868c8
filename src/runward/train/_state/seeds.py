"""Random state is never saved. It is derived from the run's seed and the place in training."""

import hashlib
import importlib
import random
import sys

import torch


def derive(*keys: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()) >> 1


def reseed(*keys: object) -> None:
    """Seed Python, numpy and torch. `torch.manual_seed` takes ten times as long."""
    seed = derive(*keys)
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if "numpy" in sys.modules:
        importlib.import_module("numpy.random").seed(seed >> 31)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
