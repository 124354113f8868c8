"""Running a controller: on a thread of this process, or in a process of its own."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType

import msgspec

from runward._backends.ray import session as ray_session
from runward._backends.registry import outlives_controller
from runward._controller.callbacks.delivery import calling_back
from runward._controller.callbacks.news import Listener
from runward._controller.controller import Controller
from runward._controller.resnapshot import with_fix
from runward._controller.takeover import saving, take_over
from runward._core.events import AbortRequested, Dismissed, Event, Signalled
from runward._model import errors
from runward._model.data import Data
from runward._model.errors import RunwardError
from runward._model.records import ROOT
from runward._model.spec import JobSpec, training_of
from runward._os.processes import python_command
from runward._present.console import Console, open_console
from runward._present.reporter import Reporter
from runward._protocol.worker import WARNINGS
from runward._store import files
from runward._store.code.frozen.imports import serving
from runward._store.code.pickles import Code
from runward._store.code.source import copies_of
from runward._store.folder import Folder
from runward._store.intent import Intent
from runward._store.journal.lease import Lease
from runward._store.journal.segments import Journal
from runward._store.snapshot import Snapshot


class Attended(Data, frozen=True):
    snapshot: Snapshot
    interrupted: bool
    """By Ctrl-C."""


def attend(
    intent: Intent, code: Sequence[Code] = (), listeners: Sequence[Listener] = ()
) -> Attended:
    """Take the run over and see it to its end."""
    log_in(intent)
    intent, fix = with_fix(intent)
    with saving(intent, [*code, *fix]) as intent:
        lease = take_over(intent)
    return _see_through(lease, open_console, listeners)


def log_in(intent: Intent) -> None:
    """Open a batch job's SSH connection while a person is there to answer its prompts."""
    spec = intent.spec or Snapshot.read(intent.folder).run.spec
    if isinstance(spec, JobSpec) and spec.cluster.host:
        from runward._batch.ssh import transport_for

        transport_for(spec.cluster).log_in()


def _see_through(
    lease: Lease, make_console: Callable[[], Console], listeners: Sequence[Listener] = ()
) -> Attended:
    """The loop gets a thread, since the caller's may have a loop already, as a notebook's does."""
    raised: list[BaseException] = []
    done = threading.Event()

    def control() -> None:
        try:
            controller.run()
        except BaseException as error:
            raised.append(error)
        finally:
            done.set()

    snapshot = Snapshot(lease.folder, Journal(lease.histories), held=True)
    # A batch job outlives its controller, so a SIGTERM may simply end this process.
    numbers = (signal.SIGINT, *(() if outlives_controller(lease.histories) else WARNINGS))
    with (
        _explaining_storage(lease.folder),
        lease,
        _importing_snapshot(lease),
        Reporter(snapshot, make_console()) as narrator,
    ):
        controller = Controller(lease, narrator)
        with (
            calling_back(lease, narrator.warn, listeners),
            _signals_to(controller.post_from_any_thread, numbers) as interrupts,
        ):
            threading.Thread(target=control, name="runward-controller", daemon=True).start()
            try:
                while not done.wait(0.5):  # Python runs handlers only when this thread wakes.
                    pass
            finally:
                controller.post_from_any_thread(Dismissed())
                done.wait()
        if raised:
            raise raised[0]
    return Attended(snapshot.of(lease.folder.run), bool(interrupts))


def _importing_snapshot(lease: Lease) -> AbstractContextManager[None]:
    """Searchers, stop rules and callbacks are the user's code too."""
    spec = lease.histories[ROOT].spec
    if isinstance(spec, JobSpec):
        return nullcontext()
    return serving(copies_of(training_of(spec).origin, lease.folder))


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
def _signals_to(post: Callable[[Event], None], numbers: Sequence[int]) -> Iterator[list[int]]:
    """Yields a list that grows with each Ctrl-C."""
    interrupts: list[int] = []

    def handle(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:
            abort = AbortRequested("interrupted by Ctrl-C", force=bool(interrupts))
            post(Dismissed() if len(interrupts) > 1 else abort)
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
            env=os.environ | ray_session.for_new_controller(),
            start_new_session=True,
        )
        kind, _, message = started.stdout.decode().partition("\n")
        if kind != "held":
            error = getattr(errors, kind, RunwardError)
            raise error(message or f"the controller did not start:\n{started.stderr.decode()}")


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
    _see_through(lease, Console)
