"""Aborting, pausing, resizing and resuming a run, whichever controllers come and go meanwhile."""

import signal
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from runward._batch.successor import with_successor
from runward._core.opening import Errored
from runward._model.errors import RunBusyError, RunEndedError, RunwardError, UsageError
from runward._model.records import ROOT, Entry, Moved, Role
from runward._model.spec import JobSpec, TrainSpec
from runward._model.states import TERMINAL, State
from runward._os.processes import send_signal
from runward._os.suspension import AwakeClock, is_suspended
from runward._present.reasons import say
from runward._present.views import view_of
from runward._store import caches, requests
from runward._store.folder import Folder
from runward._store.intent import Intent
from runward._store.journal.segments import read_on
from runward._store.snapshot import Snapshot
from runward._values.arguments import whole
from runward._values.words import duration
from runward.runs._reading import MAX_READ_GAP_S, read, watch

if TYPE_CHECKING:
    from runward._protocol.remote import Verb

ANSWER_WAIT_S = 60.0
"""How long a controller has to take a request."""

END_WAIT_S = 300.0
"""How long an abort may take beyond the grace period. A scheduler may be slow to cancel a job."""

OUTAGE_WAIT_S = 10.0
"""The same, while the scheduler can't be reached."""

MAX_TAKEOVERS = 3
STACKS_WAIT_S = 10.0


def abort(folder: Folder) -> None:
    """Returns only if the run has been ABORTED, or had ended before."""
    if folder.mirror:
        _elsewhere(folder, "abort", None)
        return
    now = read(folder)
    if now.run.is_terminal:
        return
    is_steered = now.attended or (now.goes_on and now.run.role is Role.TRIAL)
    if not is_steered or now.run.role is Role.WORKER:
        _refuse_part(folder, "abort")
    journal, created_at, takeovers, ending = now.journal, now.run.created_at, 0, None
    while ending is None:
        with requests.awaited_abort(folder, journal.segments) as request:
            takeovers += _await_abort(folder, request, journal.segments, takeovers < MAX_TAKEOVERS)
            requests.remove(request)
        journal, entries = read_on(folder.journal, journal)
        ending = _first_ending(entries, folder.run)
        if (run := journal.tree.get(folder.run)) is None or run.created_at != created_at:
            raise RunwardError(f"{folder.name} was not aborted: another run has taken its name")
    if ending is not State.ABORTED:
        raise RunwardError(f"{folder.name} was not aborted: it ended {ending} first")


def pause(folder: Folder) -> bool:
    """Returns whether a controller took the request."""
    _refuse_part(folder, "pause")
    if folder.mirror:
        return bool(_elsewhere(folder, "pause", bool))
    return _ask(read(folder), requests.Kind.PAUSE)


def resize(folder: Folder, size: int) -> None:
    """Returns once the wish is on record."""
    now = read(folder)
    if not isinstance(spec := now.run.spec, TrainSpec) or not spec.resources.fewest:
        raise UsageError(
            f"{folder.name} is not elastic. Only a training run that was given a range can be "
            "resized: ScalingConfig(num_workers=(2, 8)), or --nnodes 1:4"
        )
    if whole("the number of workers", size, 1) not in (sizes := spec.sizes):
        steps = f", in whole nodes of {sizes.step}" if sizes.step > 1 else ""
        raise UsageError(
            f"{folder.name} can have {sizes[0]} to {sizes[-1]} workers{steps}, not {size}"
        )
    if folder.mirror:
        _elsewhere(folder, "resize", None, size)
    elif not _ask(now, requests.Kind.RESIZE, size=int(size)):
        raise RunwardError(f"{folder.name} was not resized, as it is {read(folder).status}")


def resume(folder: Folder, *, detach: bool, failed: bool = False, hands_over: bool = False) -> bool:
    """Returns whether a new controller was started. A run that ends meanwhile stays as it ends."""
    if folder.mirror:
        return _resume_elsewhere(folder, detach=detach, failed=failed)
    part = Snapshot.read(folder)
    trial = folder.run if part.run.role is Role.TRIAL else None
    if trial is None:
        _refuse_part(folder, "resume")
    elif part.run.state is State.FINISHED:
        return False
    asked = part.of(ROOT)

    from runward._controller import main

    errored: Errored = "resume" if failed and not trial else "keep"
    intent = Intent(str(folder.root), None, errored, trial, unless_ended=not asked.run.is_terminal)
    intent, holder = replace(intent, hands_over=hands_over), asked.journal.holder
    if asked.run.is_aborting and (holder and holder.yields) and read(folder.of(ROOT)).goes_on:
        return False
    if asked.attended and not (holder and holder.yields):
        main.log_in(intent)
        _continue_controller(asked)
        retries = asked.kind == "sweep" and (failed or part.run.is_terminal)
        is_taken = not retries or _ask(asked, requests.Kind.RETRY, folder)
        if is_taken and ((trial and retries) or _ask(asked, requests.Kind.RESUME)):
            return False
    try:
        if detach:
            main.detach(intent)
        elif main.run_controller(intent).interrupted:
            raise KeyboardInterrupt
    except (RunBusyError, RunEndedError):
        return False
    return True


def stacks(folder: Folder) -> str:
    """Where a live run's workers are, or why that can't be said. Empty if there are none."""
    snapshot = Snapshot.read(folder)
    if not snapshot.attended or not snapshot.run.open_attempt or snapshot.trials:
        return ""
    if folder.mirror:
        return str(_elsewhere(folder, "stacks", str))
    try:
        request = requests.send(folder, requests.Kind.STACKS, snapshot.journal.segments)
    except PermissionError:
        return "Only the run's owner can ask for its stacks."
    reply = requests.reply_path(request)
    try:
        for now in watch(folder, STACKS_WAIT_S):
            if caches.exists(reply):
                text = reply.read_text(encoding="utf-8")
                return f"Now: {text}" if text else ""
            if not now.attended:
                return ""
        return f"The controller gave no stacks within {STACKS_WAIT_S:g} s. It may be suspended."
    finally:
        request.unlink(missing_ok=True)
        reply.unlink(missing_ok=True)


def _elsewhere(folder: Folder, verb: "Verb", kind: Any, size: int = 0) -> Any:
    from runward._remote.watching import steer

    return steer(folder, verb, kind, size)


def _resume_elsewhere(folder: Folder, *, detach: bool, failed: bool) -> bool:
    from runward._protocol.remote import Started
    from runward._remote.follow import follow

    started = _elsewhere(folder, "resume failed" if failed else "resume", Started | None)
    if started and not detach and follow(folder.of(ROOT), started)[1]:
        raise KeyboardInterrupt
    return started is not None


def _summon(folder: Folder) -> None:
    """Give a run that waits for a job to take it over a controller for now."""
    from runward._controller.main import detach

    with suppress(RunBusyError, RunEndedError):
        detach(Intent(str(folder.root), carries_on=True, hands_over=True))


def _waiting(folder: Folder) -> Iterator[tuple[Snapshot, float]]:
    """The run, and how long it has been watched, less the time that this process was suspended."""
    clock = AwakeClock(longest_s=2 * MAX_READ_GAP_S)
    began = clock()
    for now in watch(folder):
        yield now, clock() - began


def _ask(
    snapshot: Snapshot, kind: requests.Kind, about: Folder | None = None, size: int = 0
) -> bool:
    """Wait until a controller takes a request. False if the run is left with none."""
    while snapshot.goes_on:
        segment = snapshot.journal.segments + (not snapshot.attended)
        request = requests.send(about or snapshot.folder, kind, segment, size)
        if not snapshot.attended:
            _summon(snapshot.folder)
        for now, waited_s in _waiting(snapshot.folder):
            # In this order, since a new controller removes the last one's requests unread.
            is_gone, snapshot = not caches.exists(request), with_successor(now.refreshed())
            if snapshot.journal.segments != segment:
                break
            if is_gone:
                return True
            if not snapshot.attended:
                break
            if waited_s > ANSWER_WAIT_S:
                raise _no_answer(snapshot, kind)
        requests.remove(request)
    return False


def _await_abort(folder: Folder, request: Path, segment: int, may_take_over: bool) -> bool:
    """Wait until the run ends or gets a new controller. Returns whether that was started here."""
    for now, waited_s in _waiting(folder):
        if now.run.is_terminal or now.journal.segments != segment or not caches.exists(request):
            break
        if now.attended:
            _continue_controller(now)
            _expect_progress(now, waited_s)
        elif folder.run != ROOT and now.goes_on and may_take_over:
            early = requests.send(folder, requests.Kind.ABORT, segment + 1)  # It soon leaves again.
            _summon(folder)
            for now in watch(folder, ANSWER_WAIT_S):
                if now.run.is_terminal or not now.attended:
                    break
            requests.remove(early)
            return True
        elif folder.run != ROOT:
            raise RunwardError(
                f"{folder.name} was not aborted, as {folder.root.name} has lost its controller. "
                f"Abort all of it, or first: runward resume {folder.of(ROOT).handle} --detach"
            )
        elif not may_take_over:
            raise RunwardError(f"the abort was cut short: see {folder.controller_log}")
        elif _abort_in_background(folder):
            return True
    return False


def _continue_controller(snapshot: Snapshot) -> None:
    """If it is on this host and suspended, as by Ctrl-Z."""
    holder = snapshot.journal.holder
    if holder and holder.is_local and is_suspended(holder.pid):
        send_signal([holder.pid], signal.SIGCONT)


def _expect_progress(now: Snapshot, waited_s: float) -> None:
    """Raise if an abort is not worth waiting for any longer. Its controller still has it."""
    name = now.folder.name
    if not now.run.is_aborting:
        if waited_s > ANSWER_WAIT_S:
            raise _no_answer(now, requests.Kind.ABORT)
        return
    grace_s = 0.0 if isinstance(now.settings, JobSpec) else now.training.grace_s
    if waited_s > grace_s + OUTAGE_WAIT_S and (trouble := _scheduler_trouble(now)):
        raise RunwardError(f"{name} is not yet ABORTED, and its controller keeps trying: {trouble}")
    if waited_s > grace_s + END_WAIT_S:
        raise RunwardError(
            f"{name} is not yet ABORTED after {duration(waited_s)}, and its controller keeps "
            f"trying: {view_of(now).detail()}"
        )


def _scheduler_trouble(snapshot: Snapshot) -> str:
    """What keeps a batch job that is to be cancelled from its scheduler, if anything does."""
    if snapshot.kind == "job":
        return say(snapshot.run.reason)
    live = (job for job in snapshot.allocations.values() if not job.is_terminal)
    return next((say(job.reason) for job in live if job.reason), "")


def _no_answer(snapshot: Snapshot, kind: requests.Kind) -> RunwardError:
    holder = snapshot.journal.holder
    return RunwardError(
        f"the controller (process {holder.pid if holder else '?'}) has not answered in "
        f"{ANSWER_WAIT_S:g} s, and may be suspended. It will {kind} when it wakes."
    )


def _first_ending(entries: Iterable[Entry], run: str) -> State | None:
    """The journal tells of an ending even if the run has been resumed since."""
    moves = (x.record for x in entries if x.run == run and isinstance(x.record, Moved))
    return next((move.state for move in moves if move.state in TERMINAL), None)


def _refuse_part(folder: Folder, verb: str) -> None:
    if folder.run != ROOT:
        parts = {Role.TRIAL: ("a trial", "its sweep"), Role.WORKER: ("a worker", "its map")}
        role = Snapshot.read(folder).run.role or Role.ALLOCATION
        what, owner = parts.get(role, ("a run's job", "that run"))
        raise UsageError(f"{folder.name} is {what}: {verb} {owner}, {folder.root.name}")


def _abort_in_background(folder: Folder) -> bool:
    """Returns whether a controller was started for it."""
    from runward._controller.main import detach

    with suppress(RunBusyError, RunEndedError):
        detach(Intent(str(folder.root), abort=True))
        return True
    return False
