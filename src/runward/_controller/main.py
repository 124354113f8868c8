"""Running a controller: on a thread of this process, or in a process of its own."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial
from random import Random
from types import FrameType
from typing import TYPE_CHECKING, Any

import msgspec

from runward._backends.base import Backend, NoBackend
from runward._backends.registry import backend_class
from runward._controller.callbacks.delivery import calling_back
from runward._controller.callbacks.news import Listener
from runward._controller.controller import Controller, Services
from runward._controller.inbox import serve_requests
from runward._controller.resnapshot import with_fix
from runward._controller.search import SearchDriver
from runward._controller.takeover import saving, take_over
from runward._core.events import AbortRequested, Event, Signalled
from runward._model import errors
from runward._model.data import Data
from runward._model.errors import RunwardError
from runward._model.reasons import Why
from runward._model.records import ROOT, Role
from runward._model.spec import JobSpec
from runward._os.awake_loop import AwakeLoop
from runward._os.processes import python_command
from runward._os.tasks import background_tasks
from runward._os.threads import DaemonThread, on_loop
from runward._present.console import Console, open_console
from runward._present.reporter import Reporter
from runward._protocol.controller import Lines
from runward._protocol.worker import WARNINGS
from runward._store import files
from runward._store.checkpoints.store import CheckpointStore, store_for
from runward._store.code.frozen.imports import serving
from runward._store.code.pickles import Code
from runward._store.code.source import copies_of
from runward._store.folder import Folder
from runward._store.intent import Intent
from runward._store.journal.lease import BEAT_S, Lease
from runward._store.snapshot import Snapshot

if TYPE_CHECKING:
    from runward._batch.runner import JobRunner


class Attended(Data, frozen=True):
    """How a run stood when its controller left."""

    snapshot: Snapshot
    interrupted: bool
    """The user pressed Ctrl-C."""


def run_controller(
    intent: Intent, code: Sequence[Code] = (), listeners: Sequence[Listener] = ()
) -> Attended:
    """Take the run over and see it to its end."""
    log_in(intent)
    intent, fix = with_fix(intent)
    with saving(intent, [*code, *fix]) as intent:
        lease = take_over(intent)
    return _control(lease, open_console, listeners)


def log_in(intent: Intent) -> None:
    """Open a batch job's SSH connection while a person is there to answer its prompts."""
    spec = intent.spec or Snapshot.read(intent.folder).run.spec
    if isinstance(spec, JobSpec) and spec.cluster.host:
        from runward._batch.ssh import transport_for

        transport_for(spec.cluster).log_in()


def _control(
    lease: Lease, make_console: Callable[[], Console], listeners: Sequence[Listener] = ()
) -> Attended:
    """The loop gets a thread, since the caller's may have a loop already, as a notebook's does."""
    snapshot = Snapshot.of_tree(lease.folder, lease.tree)
    with ExitStack() as stack:
        for context in (_explaining_storage(lease.folder), lease, _importing_snapshot(lease)):
            stack.enter_context(context)
        backend = stack.enter_context(closing(_backend_for(lease)))
        outlives = backend.outlives_controller
        reporter = stack.enter_context(Reporter(snapshot, make_console(), outlives=outlives))
        search = stack.enter_context(closing(SearchDriver(snapshot, reporter.warn)))
        stack.enter_context(calling_back(lease, reporter.warn, listeners))

        def checkpoints(run: str) -> CheckpointStore:
            training = (
                None if lease.tree[run].role is Role.ALLOCATION else snapshot.run.spec.training
            )
            return store_for(lease.folder.of(run), training)

        jobs = partial(_job_runner, lease)
        services = Services(
            lease, reporter, backend, search, checkpoints, jobs, time.time, Random()
        )
        controller, loop = Controller(services), AwakeLoop()
        post, dismiss = (
            on_loop(partial(controller.post, ROOT), loop),
            on_loop(controller.dismiss, loop),
        )
        # A batch job outlives its controller, so a SIGTERM may simply end this process.
        numbers = (signal.SIGINT, *(() if outlives else WARNINGS))
        interrupts = stack.enter_context(_signals_to(post, dismiss, numbers))
        ending = stack.enter_context(DaemonThread()).submit(_run_loop, loop, controller, services)
        try:
            while not wait([ending], 0.5).done:  # Python runs handlers only when this thread wakes.
                pass
        finally:
            dismiss()
            wait([ending])
        ending.result()
    return Attended(snapshot.of(ROOT), bool(interrupts))


def _run_loop(loop: AwakeLoop, controller: Controller, services: Services) -> None:
    async def run() -> None:
        async with background_tasks() as tasks:
            crashed = loop.create_future()  # An error in a callback must end the controller too.
            loop.set_exception_handler(partial(_fail, crashed))
            tasks.create_task(asyncio.wait_for(crashed, None))
            tasks.create_task(serve_requests(services.lease, controller))
            tasks.create_task(_keep_up(services.lease, services.reporter))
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


def _backend_for(lease: Lease) -> Backend:
    if training := lease.tree.root.spec.training:
        return backend_class(training.backend["type"]).create(lease, training)
    return NoBackend()


def _job_runner(lease: Lease, run: str, show: Callable[[Lines], None]) -> "JobRunner":
    from runward._batch.runner import JobRunner  # Local runs are spared the import.

    return JobRunner(lease, run, show)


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


def detach(intent: Intent, code: Sequence[Code] = ()) -> None:
    """Returns once a controller in the background holds the run."""
    log_in(intent)
    intent, fix = with_fix(intent)
    with saving(intent, [*code, *fix]) as intent:
        started = subprocess.run(
            python_command(__name__),
            input=msgspec.json.encode(intent),
            capture_output=True,
            env=os.environ | _environment_for(intent),
            start_new_session=True,
        )
        kind, _, message = started.stdout.decode().partition("\n")
        if kind != "held":
            error = getattr(errors, kind, RunwardError)
            raise error(message or f"the controller did not start:\n{started.stderr.decode()}")


def _environment_for(intent: Intent) -> dict[str, str]:
    training = (intent.spec or Snapshot.read(intent.folder).run.spec).training
    return backend_class(training.backend["type"]).controller_environment() if training else {}


def main() -> None:
    """A detached controller. Forking orphans it, so that its starter has nothing to reap."""
    intent = msgspec.json.decode(sys.stdin.buffer.read(), type=Intent)
    if os.fork():
        os._exit(0)
    try:
        lease = take_over(intent)
    except (OSError, RunwardError) as error:
        print(type(error).__name__, error, sep="\n", end="")
        return
    print("held", flush=True)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    log = files.open_to_append(lease.folder.controller_log)
    os.dup2(log, 1)
    os.dup2(log, 2)
    _control(lease, Console)
