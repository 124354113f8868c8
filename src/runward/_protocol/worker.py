"""The messages and signals that an agent sends a worker. The worker's own are group events."""

import signal

from runward._model.checkpoints import Manifest
from runward._model.data import Data
from runward._model.spec import TrainSpec

WARNINGS = (signal.SIGTERM, signal.SIGUSR1)
"""From outside, these mean that preemption is near."""

STACK_SIGNAL = signal.SIGURG
"""Forces a stack dump. A process that doesn't know this ignores it.

It is a last resort, for a worker that holds the GIL and so can't answer `ShowStack`. Walking the
frames of Python code that is running crashes about one time in 600 (CPython 3.11).
"""


class Launch(Data, frozen=True, tag="Launch"):
    """A worker's first message: who it is."""

    root: str
    run: str
    spec: TrainSpec
    env: dict[str, str]
    checkpoint: Manifest | None
    validates: bool
    rank: int
    local_rank: int
    local_size: int
    node_rank: int
    attempt: int
    tag: str
    device: int | None
    """Its GPU, counted among those that it can see."""


class ShowStack(Data, frozen=True, tag="ShowStack"):
    """Asks a worker to write its stacks to its stack pipe."""


class Stop(Data, frozen=True, tag="Stop"):
    """The SIGTERM that comes with this is ours, and no preemption warning."""
