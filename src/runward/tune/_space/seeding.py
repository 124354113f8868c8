"""Making the user's functions repeatable, though they draw from the global generators."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import RLock

_in_use = RLock()
"""The searcher and the scheduler have a thread each."""


@contextmanager
def seeded_globals(rng: random.Random) -> Iterator[None]:
    """Seed Python's and numpy's generators, and put them back afterwards."""
    # Both are drawn in any case, so that the rest of a config is the same with or without numpy.
    python_seed, numpy_seed = rng.getrandbits(64), rng.getrandbits(32)
    with _in_use, ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(python_seed)
        # Not "numpy.random", which numpy imports only on first use, perhaps by the function.
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
            numpy.random.seed(numpy_seed)
        yield
