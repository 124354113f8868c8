"""Which runs wait for which. A run names those that it awaits, and leaves a mark with each."""

import os
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from runward._core.history import History
from runward._core.tree import RunTree
from runward._model.errors import RunwardError, UsageError
from runward._model.spec import Spec, items_of
from runward._model.states import State
from runward._store import files
from runward._store.folder import Folder, is_run
from runward._store.journal.segments import read_journal

NOTHING_TO_DO_S = 15.0
"""A run that is started again with no work left has finished again by then."""


def reference(to: Folder, *, by: Folder) -> str:
    """A run in the same folder goes by its name, so that the folder can be moved."""
    return to.root.name if to.root.parent == by.root.parent else str(to.root)


def awaited_by(folder: Folder, spec: Spec) -> list[Folder]:
    return [Folder(folder.root.parent / each) for each in spec.awaits]


def check_chain(folder: Folder, spec: Spec) -> None:
    """Refuse a run that is unknown, and a circle."""
    for each in awaited_by(folder, spec):
        if not is_run(each.root):
            raise UsageError(f"there is no run {each.name!r} in {each.root.parent} to wait for")
    paths, seen = [[each] for each in awaited_by(folder, spec)], set[Path]()
    while paths:
        *_, last = path = paths.pop()
        if (real := last.root.resolve()) == folder.root.resolve():
            circle = " after ".join(each.name for each in (folder, *path))
            raise UsageError(f"{folder.name} would wait for itself: {circle}")
        if real not in seen and not last.mirror:
            seen.add(real)
            with suppress(OSError, RunwardError, KeyError):  # It has been deleted since.
                further = awaited_by(last, read_journal(last.journal).tree.root.spec)
                paths += ([*path, each] for each in further)


def redone_since(folder: Folder, run: History) -> str | None:
    """An awaited run that has worked again, in whole or in part, since this run used it."""
    for each in awaited_by(folder, run.spec):
        until = time.monotonic() + NOTHING_TO_DO_S
        with suppress(OSError, RunwardError, KeyError):
            while True:
                tree = read_journal(each.journal).tree
                if max(_changes_of(tree)) > run.updated_at:
                    return each.name
                if tree.root.state is State.FINISHED:
                    break
                if tree.root.is_terminal or time.monotonic() > until:
                    return each.name
                time.sleep(0.2)
    return None


def _changes_of(tree: RunTree) -> Iterator[float]:
    """When work began, or a map got other items. A parent has an attempt at each call."""
    root, parts = tree.root, tree.workers or tree.trials or tree
    yield root.created_at
    yield from (attempt.started_at for part in parts.values() for attempt in part.attempts)
    for before, after in pairwise(root.attempts):
        if items_of(before.ran_with or root.spec) != items_of(after.ran_with or root.spec):
            yield after.started_at


def leave_mark(awaited: Folder, by: Folder) -> None:
    """The run may be another user's, or on another host."""
    path = os.fsencode(reference(by, by=awaited))
    with suppress(OSError):
        if is_run(awaited.root) and not awaited.mirror:
            files.replace(files.make_folder(_marks(awaited)) / f"{zlib.crc32(path):08x}", path)


def waiting_for(folder: Folder) -> Iterator[Folder]:
    """This user's runs that have left a mark here. They may no longer be waiting."""
    for name in files.without_drafts(files.names_in(_marks(folder))):
        with suppress(OSError):
            root = folder.root.parent / os.fsdecode((_marks(folder) / name).read_bytes())
            if root.stat().st_uid == os.geteuid():
                yield Folder(root)


def yet_to_start_from(folder: Folder) -> Folder | None:
    """A live run that waits for this one, and has not taken its checkpoint to start from."""
    for waiting in waiting_for(folder):
        with suppress(OSError, RunwardError, KeyError):
            run = read_journal(waiting.journal).tree.root
            if (start := run.spec.untaken_start) and not run.is_terminal:
                source = (waiting.root.parent / start.source).resolve()
                if source.is_relative_to(folder.root.resolve()):
                    return waiting
    return None


def _marks(folder: Folder) -> Path:
    return folder.root / "awaited-by"
