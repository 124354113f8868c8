"""Hosting a controller in this process: its real services, its thread and loop, and its signals."""

import asyncio
import itertools
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from random import Random
from types import FrameType
from typing import TYPE_CHECKING, Any

from runward._backends.base import NoBackend
from runward._backends.registry import backend_class
from runward._controller.callbacks.delivery import calling_back
from runward._controller.callbacks.news import Listener
from runward._controller.controller import Controller, Services
from runward._controller.inbox import serve_requests
from runward._controller.search.driver import SearchDriver
from runward._controller.trackers import correcting_trackers
from runward._core.events import AbortRequested, Event, Signalled
from runward._model.data import Data
from runward._model.errors import RunwardError
from runward._model.reasons import Why
from runward._model.records import ROOT, Role
from runward._os.awake_loop import AwakeLoop
from runward._os.tasks import background_tasks
from runward._os.threads import DaemonThread, on_loop
from runward._present.console import Console
from runward._present.reporter import Reporter
from runward._protocol.controller import Lines
from runward._protocol.worker import WARNINGS
from runward._store.chains import waiting_for
from runward._store.checkpoints.store import CheckpointStore, store_for
from runward._store.code.frozen.imports import serving
from runward._store.code.source import copies_of
from runward._store.folder import Folder
from runward._store.journal.lease import BEAT_S, Lease
from runward._store.snapshot import Snapshot

if TYPE_CHECKING:
    from runward._batch.inside import HostJob
    from runward._batch.runner import JobRunner
    from runward._controller.chains import ChainWatcher
    from runward._controller.handover import Handover
    from runward._store.tasks.log import TaskLog


class ControllerExit(Data, frozen=True):
    """How a run stood when its controller left."""

    snapshot: Snapshot
    interrupted: bool
    """The user pressed Ctrl-C."""


def control(
    lease: Lease,
    make_console: Callable[[], Console],
    listeners: Sequence[Listener] = (),
    *,
    host: "HostJob | None" = None,
) -> ControllerExit:
    """The loop gets a thread, since the caller's may have a loop already, as a notebook's does."""
    handover = None
    if lease.holder.yields:
        from runward._controller.handover import Handover

        handover = Handover(lease, host)
    with (
        _explaining_storage(lease.folder),
        lease,
        _in_chain(lease, wakes=host is None) as watcher,
        _importing_snapshot(lease),
        _services(lease, make_console, handover) as services,
        correcting_trackers(lease, services.reporter.warn),
        calling_back(lease, services.reporter.warn, listeners),
    ):
        controller, loop = Controller(services), AwakeLoop()
        post = on_loop(partial(controller.post, ROOT), loop)
        dismiss = on_loop(controller.dismiss, loop)
        # A batch job outlives its controller, so a SIGTERM may simply end this process.
        numbers = (signal.SIGINT, *(() if services.backend.outlives_controller else WARNINGS))
        with _signals_to(post, dismiss, numbers) as interrupts, DaemonThread() as thread:
            ending = thread.submit(_run_loop, loop, controller, services, [handover, watcher])
            try:
                while not wait([ending], 0.5).done:  # Handlers run only when this thread wakes.
                    pass
            finally:
                dismiss()
                wait([ending])
        ending.result()
    return ControllerExit(Snapshot.of_tree(lease.folder, lease.tree), bool(interrupts))


@contextmanager
def _services(
    lease: Lease, make_console: Callable[[], Console], handover: "Handover | None"
) -> Iterator[Services]:
    snapshot, training = Snapshot.of_tree(lease.folder, lease.tree), lease.tree.root.spec.training
    backend = (
        backend_class(training.backend["type"]).create(lease, training) if training else NoBackend()
    )

    def store(run: str) -> CheckpointStore:
        spec = None if lease.tree[run].role is Role.ALLOCATION else training
        return store_for(lease.folder.of(run), spec, sees_outside=backend.is_local)

    def job_runner(run: str, show: Callable[[Lines], None]) -> "JobRunner":
        from runward._batch.runner import JobRunner  # Local runs are spared the import.

        return handover.job_runner(run, show) if handover else JobRunner(lease, run, show)

    def task_log() -> "TaskLog":
        from runward._store.tasks.log import TaskLog

        return TaskLog(lease.folder, lease.tree.root, lease.segment)

    with (
        closing(backend),
        Reporter(snapshot, make_console(), backend) as reporter,
        closing(SearchDriver(snapshot, reporter.warn)) as search,
    ):
        yield Services(
            lease, reporter, backend, search, store, job_runner, time.time, Random(), task_log
        )


def _run_loop(
    loop: AwakeLoop,
    controller: Controller,
    services: Services,
    helpers: "list[Handover | ChainWatcher | None]",
) -> None:
    async def run() -> None:
        async with background_tasks() as tasks:
            crashed = loop.create_future()  # An error in a callback must end the controller too.
            loop.set_exception_handler(partial(_fail, crashed))
            tasks.create_task(asyncio.wait_for(crashed, None))
            tasks.create_task(serve_requests(services.lease, controller))
            tasks.create_task(_keep_up(services.lease, services.reporter))
            for helper in filter(None, helpers):
                tasks.create_task(helper.attend(controller))
            await controller.run()

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(run())


def _fail(crashed: asyncio.Future[None], _: object, context: dict[str, Any]) -> None:
    if not crashed.done():
        crashed.set_exception(context.get("exception") or RuntimeError(context["message"]))


async def _keep_up(lease: Lease, reporter: Reporter) -> None:
    """Redraw the console, flush the journal, and find out if the lease has been lost."""
    for count in itertools.count(1):
        await asyncio.sleep(BEAT_S / 8)
        reporter.refresh()
        if count % 8 == 0:
            lease.check()
            lease.flush()


@contextmanager
def _in_chain(lease: Lease, *, wakes: bool) -> Iterator["ChainWatcher | None"]:
    """A process that a job started would end with that job, so a controller in one `wakes` none."""

    def wake() -> None:
        if wakes and any(waiting_for(lease.folder)):
            from runward._controller.chains import wake_waiting

            wake_waiting(lease.folder)

    wake()
    if lease.tree.root.spec.awaits:
        from runward._controller.chains import ChainWatcher  # Other runs are spared the import.

        with closing(ChainWatcher(lease)) as watcher:
            yield watcher
    else:
        yield None
    if lease.tree.root.is_terminal:
        wake()


def _importing_snapshot(lease: Lease) -> AbstractContextManager[None]:
    """Searchers, stop rules and callbacks are the user's code too."""
    training = lease.tree.root.spec.training
    return serving(copies_of(training.origin, lease.folder)) if training else nullcontext()


@contextmanager
def _explaining_storage(folder: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunwardError(
            f"the run's storage failed, so its controller had to stop: {error}. What was "
            f"committed is safe. Once that is fixed: runward resume {folder.handle}"
        ) from None


@contextmanager
def _signals_to(
    post: Callable[[Event], None], dismiss: Callable[[], None], numbers: Sequence[int]
) -> Iterator[list[int]]:
    """Yields a list that grows with each Ctrl-C."""
    interrupts: list[int] = []

    def handle(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:
            abort = AbortRequested(Why.INTERRUPTED(), force=bool(interrupts))
            dismiss() if len(interrupts) > 1 else post(abort)
            interrupts.append(number)
        else:
            post(Signalled(signal.Signals(number).name, fatal=number == signal.SIGTERM))

    on_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in numbers if on_main}
    try:
        yield interrupts
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
