"""What a controller needs of a backend, and the choice of one."""

from collections.abc import Callable
from typing import Protocol

from runward._agent.protocol import Aside
from runward._core.events import Event
from runward._core.instructions import Order
from runward._core.job.steps import Step
from runward._core.records import ROOT
from runward._core.spec import JobSpec
from runward._store.lease import Lease


class Launcher(Protocol):
    @property
    def has_room(self) -> bool:
        """Whether another trial could start."""

    def perform(self, run: str, order: Order | Step) -> None:
        """What comes of it is posted as events."""

    def ask_stacks(self, run: str) -> None:
        """They are shown as `Stacks`, which is empty if there are none."""

    def close(self) -> None:
        """End whatever can't outlive the controller."""


def launcher_for(
    lease: Lease, post: Callable[[str, Event], None], show: Callable[[str, Aside], None]
) -> Launcher:
    spec = lease.histories[ROOT].spec
    if isinstance(spec, JobSpec):
        from runward._launch.cluster.launcher import ClusterLauncher

        return ClusterLauncher(lease, spec, post, show)
    from runward._launch.local import LocalLauncher

    return LocalLauncher(lease, post, show)
