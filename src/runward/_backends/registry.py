"""What a controller needs of a backend, and the choice of one."""

import os
from collections.abc import Callable, Mapping
from typing import Protocol

from runward._core.events import Event
from runward._core.history import Histories, live_jobs
from runward._core.instructions import Order
from runward._core.job.steps import Step
from runward._model.records import ROOT
from runward._model.spec import BatchSpec, JobSpec, RaySpec, training_of
from runward._protocol.controller import Display
from runward._store.journal.lease import Lease


class Desk(Protocol):
    """The controller, as a launcher sees it."""

    def post(self, run: str, event: Event) -> None: ...
    def show(self, run: str, aside: Display) -> None: ...

    def open(self, name: str, spec: JobSpec) -> None:
        """Have a batch job submitted and looked after, as a run that this one owns."""


class Launcher(Protocol):
    @property
    def survivors(self) -> Mapping[str, set[int | None]]:
        """By run, what outlived the last controller: validations by index, and None for a group."""

    def has_room(self, appetite: int) -> bool:
        """Whether another trial could start, of this many that could run at once."""

    def perform(self, run: str, order: Order | Step) -> None:
        """What comes of it is posted as events."""

    def ask_stacks(self, run: str) -> None:
        """They are shown as `Stacks`, which is empty if there are none."""

    def tidy(self, run: str, then: Callable[[], None]) -> None:
        """The run is about to end. Call `then` once nothing that was started for it is left."""

    def close(self) -> None:
        """End whatever can't outlive the controller."""


def given_nodes(histories: Histories) -> int:
    """The number of nodes in the allocation that this controller was started in, and is to use."""
    spec = histories[ROOT].spec
    if isinstance(spec, JobSpec) or not isinstance(backend := training_of(spec).backend, BatchSpec):
        return 0
    if live_jobs(histories):
        return 0
    from runward.schedulers._registry import allocations_of

    return allocations_of(backend.cluster.scheduler).given_nodes(os.environ)


def outlives_controller(histories: Histories) -> bool:
    spec = histories[ROOT].spec
    if isinstance(spec, JobSpec):
        return True
    return isinstance(training_of(spec).backend, BatchSpec) and not given_nodes(histories)


def launcher_for(lease: Lease, desk: Desk) -> Launcher:
    spec = lease.histories[ROOT].spec
    if isinstance(spec, JobSpec):
        from runward._batch.runner import JobLauncher

        return JobLauncher(lease, ROOT, spec, desk.post, desk.show)
    from runward._controller.pool import FleetLauncher

    settings = training_of(spec).backend
    if isinstance(settings, RaySpec):
        from runward._backends.ray.backend import RayBackend

        return FleetLauncher(lease, desk, RayBackend(lease, settings))
    if not isinstance(settings, BatchSpec):
        from runward._backends.local import LocalBackend

        return FleetLauncher(lease, desk, LocalBackend(lease))
    if nodes := given_nodes(lease.histories):
        from runward._backends.batch.given import GivenBackend

        return FleetLauncher(lease, desk, GivenBackend(lease, settings, nodes))
    from runward._backends.batch.backend import BatchBackend

    return FleetLauncher(lease, desk, BatchBackend(lease, desk, settings))
