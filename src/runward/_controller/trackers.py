"""Sees that the tracker runs of the user's own code end with their run's true status.

A worker that is killed leaves its tracker run as running, and one that fails may call it finished.
"""

import subprocess
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from runward._core.tree import RunTree
from runward._model.records import ROOT
from runward._model.states import State
from runward._os.processes import python_command
from runward._store import files
from runward._store.folder import Folder
from runward._store.journal.lease import Lease

if TYPE_CHECKING:
    from runward._trackers.correcting import Rest

POLL_S = 2.0
PATIENCE_S, PATIENCE_EACH_S = 30.0, 10.0

_UNTOLD = "a tracker may show the wrong status, as it could not be told: {}"


@contextmanager
def correcting_trackers(lease: Lease, warn: Callable[[str], None]) -> Iterator[None]:
    """Surrounds the controller's work."""
    corrector = _Corrector(lease, warn)
    corrector.start()
    try:
        yield
    finally:
        corrector.is_ending.set()
        with suppress(KeyboardInterrupt):  # It is meant for the wait, as with callbacks.
            corrector.join()


def abandon_trackers(folder: Folder, tree: RunTree) -> None:
    """End the tracker runs of a run that has lost its controller, and is giving way to another."""
    _correct(folder.root, _rests(folder, tree, is_abandoned=True))


class _Corrector(threading.Thread):
    def __init__(self, lease: Lease, warn: Callable[[str], None]) -> None:
        super().__init__(name="runward-trackers", daemon=True)
        self._lease, self._warn = lease, warn
        self.is_ending = threading.Event()
        self._seen: set[Rest] = set()
        self._has_warned = False

    def run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self.is_ending.wait(POLL_S)
            with suppress(OSError):  # The controller tells of storage that has failed.
                rests = _rests(self._lease.folder, self._lease.tree)
                new, self._seen = rests if is_last else rests - self._seen, rests
                if (problem := _correct(self._lease.folder.root, new)) and not self._has_warned:
                    self._has_warned = True
                    self._warn(_UNTOLD.format(problem))


def _rests(folder: Folder, tree: RunTree, *, is_abandoned: bool = False) -> "set[Rest]":
    if not (names := files.names_in(folder.trackers)):
        return set()
    from runward._core.trackers import resting_status  # Other runs are spared the imports.
    from runward._trackers.correcting import Rest

    otherwise = State.ABORTED if is_abandoned else None
    return {
        Rest(name, status, run.next_attempt - 1, is_abandoned)
        for name in (ROOT, *names)
        if (run := tree.get(name)) and (status := resting_status(run, tree.root) or otherwise)
    }


def _correct(root: Path, rests: "Collection[Rest]") -> str:
    """Return what went wrong, if anything did."""
    if not rests:
        return ""
    from runward._trackers import correcting

    if not (wrong := [each for each in rests for _ in correcting.due(root, each)]):
        return ""
    try:
        return subprocess.run(
            python_command(correcting.__name__, root),
            input=msgspec.json.encode({*wrong}),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            timeout=PATIENCE_S + PATIENCE_EACH_S * len(wrong),
        ).stdout.decode()
    except subprocess.TimeoutExpired:
        return "the tracker did not answer"
