"""The messages and signals that an agent sends a worker. The worker's own are group events."""

import signal

from runward._model.checkpoints import Manifest
from runward._model.data import Data
from runward._model.spec import TrainSpec

WARNINGS = (signal.SIGTERM, signal.SIGUSR1)
"""From outside runward, these signals mean that preemption is near."""

STACK_SIGNAL = signal.SIGURG
"""The signal that forces a stack dump. A process with no handler for it ignores it.

It is a last resort, for a worker that holds the GIL and so can't answer `ShowStack`. Walking the
frames of Python code that is running crashes about one time in 600 (CPython 3.11).
"""


class Launch(Data, frozen=True, tag="Launch"):
    """The first message to a worker, which says what it runs and which rank it is."""

    root: str
    run: str
    spec: TrainSpec
    env: dict[str, str]
    checkpoint: Manifest | None
    validates: bool
    rank: int
    world_size: int
    local_rank: int
    local_size: int
    node_rank: int
    attempt: int
    tag: str
    device: int | None
    """The worker's GPU, counted among those that it can see."""


class ShowStack(Data, frozen=True, tag="ShowStack"):
    """Asks a worker to write its stacks to its stack pipe."""


class Stop(Data, frozen=True, tag="Stop"):
    """Tells a worker that the SIGTERM that follows is a stop, and no preemption warning."""
