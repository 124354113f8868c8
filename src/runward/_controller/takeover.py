"""Becoming a run's controller: for a new run, for new code, to resume, or only to abort."""

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from runward._controller.capacity import check_fits
from runward._controller.starting_over import with_starts_over
from runward._controller.trackers import abandon_trackers
from runward._controller.url_claim import claim_for, keeping_url
from runward._core.events import RetryRequested
from runward._core.handover import Takeovers
from runward._core.keys import holds_key
from runward._core.opening import is_done, open_to_abort, open_to_carry_on, open_tree
from runward._core.succession import refusal_of, spec_to_run
from runward._core.tree import RunTree
from runward._model.errors import RunBusyError, RunEndedError, RunwardError, UsageError
from runward._model.reasons import Text
from runward._model.records import ROOT, Entry, Noted, Opened
from runward._model.spec import Function, MapSpec, RootSpec, TrainSpec, with_invocation
from runward._model.states import State
from runward._os.processes import kill_marked
from runward._present.changes import changes_of, check_changes, warnings
from runward._present.reasons import say
from runward._store import files, requests
from runward._store.chains import check_chain, redone_since
from runward._store.code.pickles import Code, python_version, save_all
from runward._store.code.source import holds_only_copies, retire
from runward._store.folder import Folder, is_run
from runward._store.format_1.python import with_current_python
from runward._store.intent import Intent
from runward._store.journal.lease import Lease, read_when_vacant
from runward._store.journal.segments import Journal, read_journal, segment_path
from runward._store.removal import in_the_way
from runward._store.standby import StandbyFolder

YIELD_WAIT_S = 60.0


@contextmanager
def saving(intent: Intent, code: Sequence[Code]) -> Iterator[Intent]:
    """Save a spec's code files, and take them back if the run is not won."""
    folder = intent.folder
    if mirror := folder.mirror:
        raise UsageError(f"{folder.name} is a run on {mirror.site.host}: choose another name")
    if intent.spec and intent.spec.training:
        _check_runnable(intent.spec.training)
    if intent.spec and not intent.is_resume:
        check_chain(folder, intent.spec)
    try:
        if not is_run(folder.path):
            _check_vacant(folder)
        elif intent.fresh:
            intent = replace(intent, moved_to=_move_aside(intent))
        elif not (intent.abort or intent.carries_on):  # A refusal here has touched nothing.
            earlier = read_journal(folder.journal).tree
            check_changes(intent, earlier)  # It is asked again under the lease.
            _check_up_to_date(intent, earlier)
    except OSError as error:
        raise RunwardError(f"can't read the run's folder {folder.path}: {error}") from None
    try:
        files.make_folder(folder.root, durably=True)
        if intent.spec and holds_key(intent.spec):  # The journal needs it, to resume.
            files.make_private(folder.root)
        save_all(code, folder)
        yield intent
    except (OSError, RunwardError) as error:
        with suppress(OSError, RunwardError):  # The error may have come after the run was won.
            following = read_journal(folder.journal).segments + 1
            files.finish_publishing(segment_path(folder.journal, following))
            tree = read_journal(folder.journal).tree if is_run(folder.path) else None
            for name in {item.name for item in code} - (
                tree.root.spec.code_files if tree else set()
            ):
                files.remove(folder.code / name)
        for made in (folder.code, folder.root):
            with suppress(OSError):  # Only if it is empty.
                made.rmdir()
        if isinstance(error, OSError):
            raise RunwardError(f"can't write the run's folder {folder.path}: {error}") from None
        raise


def _check_up_to_date(intent: Intent, tree: RunTree) -> None:
    """Which of a map's values an awaited run's new work has made stale can't be known."""
    run, allowed, name = tree.root, intent.allowed, intent.folder.name
    is_resume = intent.spec is None or intent.is_resume
    if not (isinstance(run.spec, MapSpec) and tree.has_results):
        return
    if allowed is True or "after" in (allowed or ()):
        return
    if is_resume and (run.awaits_runs or run.state is State.FINISHED):
        return
    if redone := redone_since(intent.folder, run):
        raise UsageError(
            f"{redone} has worked again since {name} used it. Run the map with fresh=True "
            "(--fresh) to start anew, or with allow_changes=['after'] (--allow-change) to keep "
            "its values"
        )


def _move_aside(intent: Intent) -> str:
    """Give the run that has the name a numbered one, and return that."""
    folder = intent.folder
    journal = read_when_vacant(folder)
    if journal.tree.may_be_queued:
        raise UsageError(
            f"{folder.name} may still have a batch job, which writes to its folder. "
            f"First end that with: runward abort {folder.handle}"
        )
    if journal.holder and journal.holder.is_local:
        kill_marked(journal.holder.token)
    names = (folder.root.with_name(f"{folder.name}.{number}") for number in itertools.count(1))
    aside = next(path for path in names if not os.path.lexists(path))
    try:
        folder.root.rename(aside)
    except OSError as error:
        raise RunwardError(f"can't move {folder.path} aside: {error}") from None
    abandon_trackers(Folder(aside), journal.tree)
    return aside.name


def _check_vacant(folder: Folder) -> None:
    if (name := in_the_way(folder.root)) and not is_run(folder.path):
        raise UsageError(
            f"{folder.path} is no run, but already has {name!r} in it, which the new run would "
            "take over: choose another name, or move that folder away"
        )


def take_over(intent: Intent, notes: Sequence[Text] = ()) -> Lease:
    with _vacated(intent) as journal:
        return _take_over(intent, journal, notes)


@contextmanager
def _vacated(intent: Intent) -> Iterator[Journal]:
    """A controller that has no person behind it is asked to leave, unless this is such a one."""
    folder, until = intent.folder, time.monotonic() + YIELD_WAIT_S
    with ExitStack() as asked:
        segments: set[int] = set()
        while True:
            try:
                journal = read_when_vacant(folder)
                break
            except RunBusyError:
                held = read_journal(folder.journal)
                is_unasked = intent.carries_on and intent.hands_over
                if (
                    is_unasked
                    or not (held.holder and held.holder.yields)
                    or time.monotonic() > until
                ):
                    raise
            if held.segments not in segments:
                segments.add(held.segments)
                request = requests.send(folder, requests.Kind.YIELD, held.segments)
                asked.callback(requests.remove, request)
            time.sleep(0.1)
        yield journal


def _take_over(intent: Intent, journal: Journal, notes: Sequence[Text]) -> Lease:
    folder = intent.folder
    intent = keeping_url(intent, journal.tree)
    spec = _spec_for(intent, journal.tree)
    check_changes(intent, journal.tree)
    spec = (claim := claim_for(intent, spec, journal.tree)).spec
    if spec.training and not (intent.spec or intent.abort):
        _check_runnable(spec.training)
    if journal.holder and journal.holder.is_local:
        kill_marked(journal.holder.token)  # First, since the next to come will know only of us.
    now = time.time()
    openings = with_starts_over(_openings(intent, spec, journal.tree), folder, spec, journal.tree)
    entries = [Entry(run, now, opened) for run, opened in openings]
    noted = notes if intent.carries_on else warnings(intent, spec, journal.tree)
    entries += [Entry(ROOT, now, Noted(text)) for text in noted]
    with ExitStack() as on_error:
        lease = Lease(folder, journal, entries, intent.token, yields=intent.hands_over)
        on_error.enter_context(lease)
        claim.make()
        on_error.pop_all()
    if (lease.tree.allocations or spec.awaits) and not intent.carries_on:
        with suppress(OSError):
            StandbyFolder(folder).takeovers = Takeovers()
    if not lease.tree.live_allocations:
        _remove_old_code(folder, lease.tree)
    return lease


def _remove_old_code(folder: Folder, tree: RunTree) -> None:
    """The source that any attempt has run is kept. Pickles may hold whole datasets."""
    used = {attempt.invocation for run in tree.values() for attempt in run.attempts}
    specs = (spec.training for key, spec in tree.root.earlier_specs.items() if key in used)
    kept = {spec.origin.source for spec in specs if spec}
    with suppress(OSError):  # The next controller tries again.
        for name in {*files.names_in(folder.code)} - tree.root.spec.code_files:
            if name in kept:
                retire(folder.code / name)
            elif name.endswith((".pickle", ".start")) or holds_only_copies(folder.code / name):
                files.remove(folder.code / name)


def _spec_for(intent: Intent, tree: RunTree) -> RootSpec:
    if intent.spec and tree and (reason := refusal_of(tree, intent.spec)):
        folder = intent.folder
        raise UsageError(say(reason, name=folder.name, path=folder.path, handle=folder.handle))
    spec = spec_to_run(tree, intent.spec, new_token=os.urandom(4).hex())
    spec = with_invocation(spec, intent.invocation) if intent.invocation else spec
    return spec if intent.spec or intent.abort else with_current_python(spec)


def _check_runnable(spec: TrainSpec) -> None:
    origin = spec.origin
    if isinstance(spec.task, Function) and origin.python != python_version():
        raise RunwardError(
            f"the run's code was pickled by Python {origin.python}, and this is "
            f"{python_version()}. Resume it with {origin.executable} -m runward, "
            "or call fit() again."
        )
    if not Path(origin.cwd).is_dir():
        raise RunwardError(f"the run's working directory, {origin.cwd}, is gone: make it again")
    check_fits("the run", spec.resources, spec)
    if spec.validation:
        check_fits("a validation", spec.validation.resources, spec)


def _openings(intent: Intent, spec: RootSpec, tree: RunTree) -> Iterator[tuple[str, Opened]]:
    if tree and (intent.spec is None or intent.is_resume):  # It may have ended meanwhile.
        ending_stands = intent.abort or intent.unless_ended or intent.carries_on
        retry = RetryRequested(intent.errored == "resume", intent.only)
        if is_done(tree, retry) or (ending_stands and tree.root.is_terminal):
            raise RunEndedError(f"{intent.folder.name} is already {tree.root.state}")
    if intent.abort:
        return open_to_abort(tree)
    if intent.carries_on:
        return open_to_carry_on(tree)
    return open_tree(
        tree,
        spec,
        has_new_code=intent.spec is not None,
        is_changed=bool(changes_of(intent, tree)),
        errored=intent.errored,
        new_specs=intent.trials,
        only=intent.only,
    )
