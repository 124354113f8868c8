"""Starting a controller: in this process, or in a process of its own."""

import os
import sys
from collections.abc import Sequence
from concurrent.futures import Future

import msgspec

from runward._controller.callbacks.news import Listener
from runward._controller.detaching import start_controller
from runward._controller.hosting import ControllerExit, control
from runward._controller.resnapshot import with_fix
from runward._controller.takeover import saving, take_over
from runward._model.errors import LeaseLostError, RunEndedError, RunwardError
from runward._model.spec import JobSpec
from runward._os.threads import DaemonThread
from runward._present.console import Console, open_console
from runward._store import files
from runward._store.code.pickles import Code
from runward._store.code.recording import Recorder
from runward._store.intent import Intent
from runward._store.journal.lease import Lease
from runward._store.journal.segments import last_holder
from runward._store.mirror import site_of
from runward._store.snapshot import Snapshot


def run_controller(
    intent: Intent, code: Sequence[Code] = (), listeners: Sequence[Listener] = ()
) -> ControllerExit:
    """Take the run over and see it to its end. On another host, start it there and follow it."""
    if site_of(intent.spec):
        from runward._remote import follow, launch

        return ControllerExit(*follow.follow(intent.folder, launch.launch(intent, code)))
    lease, recorder = _lease_for(intent, code)
    with recorder:
        return _see_through(intent, lease, listeners)


def _see_through(intent: Intent, lease: Lease, listeners: Sequence[Listener]) -> ControllerExit:
    while True:
        try:
            return control(lease, open_console, listeners)
        except (
            LeaseLostError
        ):  # This process has stalled. If a job stood in, it gives the run back.
            if not ((holder := last_holder(intent.folder.journal)) and holder.yields):
                raise
        try:
            lease = take_over(Intent(intent.root, carries_on=True))
        except RunEndedError:
            return ControllerExit(Snapshot.read(intent.folder), interrupted=False)


def run_on_thread(intent: Intent, code: Sequence[Code]) -> Future[ControllerExit]:
    """Returns once the run is taken over. Signals are left to the caller."""
    lease, recorder = _lease_for(intent, code)

    def run() -> ControllerExit:
        with recorder:
            return control(lease, open_console)

    with DaemonThread() as thread:
        return thread.submit(run)


def _lease_for(intent: Intent, code: Sequence[Code]) -> tuple[Lease, Recorder]:
    log_in(intent)
    intent, fix = with_fix(intent)
    recorder = Recorder(intent, [*code, *fix])
    with saving(recorder.intent, [*code, *fix]) as intent:
        return take_over(intent), recorder


def log_in(intent: Intent) -> None:
    """Open a batch job's SSH connection while a person is there to answer its prompts."""
    spec = intent.spec or Snapshot.read(intent.folder).run.spec
    if isinstance(spec, JobSpec) and spec.cluster.host:
        from runward._batch.ssh import transport_for

        transport_for(spec.cluster).log_in()


def detach(intent: Intent, code: Sequence[Code] = ()) -> None:
    """Returns once a controller in the background holds the run."""
    if site_of(intent.spec):
        from runward._remote import launch

        launch.launch(intent, code)
        return
    log_in(intent)
    intent, fix = with_fix(intent)
    recorder = Recorder(intent, [*code, *fix])
    with saving(recorder.intent, [*code, *fix]) as intent:
        start_controller(intent)
    recorder.save()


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
    control(lease, Console)
