"""Sees that the tracker runs of the user's own code end with their run's true status.

A worker that is killed leaves its tracker run as running, and one that fails may call it finished.
"""

import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec

from runward._model.records import ROOT
from runward._os.processes import python_command
from runward._store import files
from runward._store.journal.lease import Lease

POLL_S = 2.0
PATIENCE_S, PATIENCE_EACH_S = 30.0, 10.0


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


class _Corrector(threading.Thread):
    def __init__(self, lease: Lease, warn: Callable[[str], None]) -> None:
        super().__init__(name="runward-trackers", daemon=True)
        self._lease, self._warn = lease, warn
        self.is_ending = threading.Event()
        self._seen: set[object] = set()
        self._has_warned = False

    def run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self.is_ending.wait(POLL_S)
            with suppress(OSError):  # The controller tells of storage that has failed.
                if names := files.names_in(self._lease.folder.trackers):
                    self._correct([ROOT, *names], is_last)

    def _correct(self, names: list[str], is_last: bool) -> None:
        from runward._core.trackers import resting_status  # Other runs are spared the imports.
        from runward._trackers import correcting

        tree, root = self._lease.tree, self._lease.folder.root
        rests = {
            correcting.Rest(name, status, run.next_attempt - 1)
            for name in names
            if (run := tree.get(name)) and (status := resting_status(run, tree.root))
        }
        new, self._seen = rests if is_last else rests - self._seen, {*rests}
        if not (wrong := [each for each in new for _ in correcting.due(root, each)]):
            return
        try:
            problem = subprocess.run(
                python_command(correcting.__name__, root),
                input=msgspec.json.encode({*wrong}),
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                timeout=PATIENCE_S + PATIENCE_EACH_S * len(wrong),
            ).stdout.decode()
        except subprocess.TimeoutExpired:
            problem = "the tracker did not answer"
        if problem and not self._has_warned:
            self._has_warned = True
            self._warn(f"a tracker may show the wrong status, as it could not be told: {problem}")
