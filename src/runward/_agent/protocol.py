"""What an agent exchanges with its controller, and sends to a worker. None of it is stored."""

import signal

from runward._core.checkpoints import Manifest
from runward._core.data import Data, Tagged
from runward._core.events import FromGroup, ValidationGone
from runward._core.instructions import Order
from runward._core.metrics import Row
from runward._core.placement import Grant
from runward._core.spec import TrainSpec

WARNINGS = (signal.SIGTERM, signal.SIGUSR1)
"""From outside, these mean that preemption is near."""

STACK_SIGNAL = signal.SIGURG
"""Asks for a stack dump. A process that doesn't know this ignores it."""


class AskStacks(Tagged, frozen=True):
    pass


class ToAgent(Data, frozen=True):
    run: str
    order: Order | AskStacks
    grant: Grant | None = None


class Lines(Tagged, frozen=True):
    """Output for the console. It is already in the logs."""

    source: str
    is_stderr: bool
    lines: list[str]


class Progress(Tagged, frozen=True):
    """Rank 0's latest report, a few times a second at most."""

    row: Row


class Stacks(Tagged, frozen=True):
    text: str


Aside = Lines | Progress | Stacks
"""These are shown, and decide nothing."""


class FromAgent(Data, frozen=True):
    run: str
    message: FromGroup | ValidationGone | Aside


class Launch(Tagged, frozen=True):
    """A worker's first message: who it is."""

    root: str
    run: str
    spec: TrainSpec
    env: dict[str, str]
    checkpoint: Manifest | None
    """The one to carry on from, or to validate."""
    validates: bool = False
    rank: int = 0
    attempt: int = 0
    device: int | None = None
    """Its GPU, counted among those that it can see."""


class Stop(Tagged, frozen=True):
    """The SIGTERM that comes with this is ours, and no preemption warning."""
