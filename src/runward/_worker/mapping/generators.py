"""Random generators that a function shares between its tasks.

Each worker has a copy, so a seeded one would give every worker's tasks the same draws.
"""

import gc
import os
import random
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from runward._values.fingerprint import is_installed, is_users_module
from runward._worker.rendezvous import reseed

MAX_VISITS = 100_000
_SEEDED_BY_HAND = 2**96
"""numpy takes 128 bits from the system if it is given no seed."""


class SharedGenerators:
    """Seeds afresh those that can be, and watches the rest."""

    def __init__(self, function: object) -> None:
        random.seed()
        reseed()  # A module that the function has imported may have seeded them.
        self._watched = list(filter(None, map(_reader_of_state, _reachable(function))))
        self._states = [read() for read in self._watched]

    def were_drawn_from(self) -> bool:
        """Since the last call."""
        before, self._states = self._states, [read() for read in self._watched]
        return before != self._states


def _reader_of_state(value: Any) -> Callable[[], object] | None:
    """A task may seed the older kinds itself, so only those that it can't are watched."""
    numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    if isinstance(value, random.Random):
        value.seed()
    elif torch and isinstance(value, torch.Generator):
        value.manual_seed(int.from_bytes(os.urandom(7)))
    elif numpy and isinstance(value, numpy.SeedSequence):
        return lambda: value.n_children_spawned
    elif numpy and isinstance(value, numpy.BitGenerator):
        entropy = getattr(value.seed_seq, "entropy", None)
        if entropy is not None and not (isinstance(entropy, int) and entropy > _SEEDED_BY_HAND):
            return lambda: repr(value.state)
        value.state = type(value)().state
    return None


def _reachable(function: object) -> Iterator[object]:
    """What the function and the user's modules refer to, without going through libraries' code."""
    found = [function, *(each for each in list(sys.modules.values()) if is_users_module(each))]
    seen = set(map(id, found))
    for value in found:
        yield value
        for inner in gc.get_referents(value) if len(found) < MAX_VISITS else ():
            if id(inner) not in seen and _may_lead_on(inner):
                seen.add(id(inner))
                found.append(inner)


def _may_lead_on(value: object) -> bool:
    if isinstance(value, FunctionType):
        return not is_installed(value.__code__.co_filename)
    if isinstance(value, type):
        return value.__module__ == "__main__" or is_users_module(sys.modules.get(value.__module__))
    is_machinery = type(value).__module__.partition(".")[0] in ("logging", "runward")
    return not (is_machinery or isinstance(value, ModuleType | str | bytes | int | float))
