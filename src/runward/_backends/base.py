"""What a backend for training has to offer: allocations, each with a way to its lead agent."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from runward._core.job.steps import Step
from runward._core.pool.placement import Node
from runward._core.pool.pool import Allocation, PoolPolicy
from runward._model.faults import Fault
from runward._protocol.controller import FromAgent, ToAgent


class Owner(Protocol):
    """Hears what becomes of allocations. `on_gone` is the last that it hears of each."""

    def on_sized(self, allocation: Allocation, nodes: Sequence[Node]) -> None: ...
    def on_messages(self, allocation: Allocation, messages: Sequence[FromAgent]) -> None: ...
    def on_requeued(self, allocation: Allocation) -> None: ...
    def on_queue_full(self, allocation: Allocation) -> None: ...
    def on_gone(self, allocation: Allocation, fault: Fault | None) -> None: ...

    def on_waiting(self, allocation: Allocation, reason: str, *, stalled: bool = False) -> None:
        """With no reason, nothing is in the way any more."""

    def on_asked(self, allocation: Allocation) -> None:
        """The request was taken, so another may be made."""


class Link(ABC):
    """To one allocation."""

    @abstractmethod
    def send(self, message: ToAgent) -> None: ...

    @abstractmethod
    def release(self) -> None:
        """Give it back, or stop asking for it. `on_gone` follows once no process of it is left."""

    @abstractmethod
    def kill(self) -> None:
        """As `release`, but with workers in it, and with no help from its agents."""

    @abstractmethod
    def close(self) -> None:
        """The controller is leaving. Returns once what can't outlive it is gone."""


class JobLink(Link):
    """To an allocation that is a batch job, and so a run of its own under the same name."""

    @abstractmethod
    def perform(self, step: Step) -> None: ...

    @abstractmethod
    def finish(self, then: Callable[[], None]) -> None:
        """The job has ended, and is recorded as such once `then` is called."""


class Adopted(NamedTuple):
    allocation: Allocation
    link: Link
    starts: list[ToAgent]
    """The orders that started its tenants."""


class Backend(ABC):
    terms: PoolPolicy

    @abstractmethod
    def acquire(self, owner: Owner, allocation: Allocation, groups: int) -> Link:
        """Nodes for one tenant with the allocation's need or, if it suits, for up to `groups`."""

    def adopt(self, owner: Owner) -> Iterator[Adopted]:
        """What has outlived the last controller."""
        return iter(())

    def close(self) -> None:  # noqa: B027 - most have nothing to do.
        pass
