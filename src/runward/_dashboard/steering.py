"""Abort, pause and resume, each by running the CLI in a process of its own.

They may wait long, unpickle the run's code or become its controller. The server does none of that.
"""

import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.records import ROOT, Role
from runward._model.states import State
from runward._present.next_step import resume_sees_fix
from runward._present.trial_failures import failure_groups
from runward._store.snapshot import Snapshot

COMMANDS = {"pause": ["pause"], "resume": ["resume", "--detach"], "abort": ["abort"]}


def verbs_for(snapshot: Snapshot) -> list[str]:
    """Those that would change something."""
    run, attended = snapshot.run, snapshot.goes_on
    if snapshot.folder.run != ROOT:
        # A batch job that holds nodes, or a map's worker, is the run's to end.
        return ["abort"] if attended and run.role is Role.TRIAL else []
    held_back = run.pause_wanted or run.state is State.PAUSED
    applies = {
        "pause": attended and not held_back and run.outcome is None,
        "resume": held_back if attended else run.state is not State.FINISHED,
        "abort": not run.is_terminal,
    }
    return [verb for verb in COMMANDS if applies[verb]]


def buttons_for(snapshot: Snapshot) -> list[str]:
    """The verbs that a page offers."""
    return [verb for verb in verbs_for(snapshot) if verb != "resume" or not _would_recur(snapshot)]


def _would_recur(snapshot: Snapshot) -> bool:
    """Whether the run has ended on bugs or refusals, for which `resume` would see no fix."""
    run = snapshot.run
    if run.state is not State.ERRORED:
        return False
    of_trials = [group.failure for group in failure_groups(snapshot.trials)]
    causes = [failure.cause for failure in ([run.fatal] if run.fatal else of_trials)]
    return bool(causes) and all(_is_lasting(x) and not resume_sees_fix(run, x) for x in causes)


def _is_lasting(fault: Fault) -> bool:
    may_pass = fault.is_external or fault.exit in (Exit.WORKER_HUNG, Exit.OUT_OF_WALLTIME)
    return fault.kind is Kind.REFUSED or not may_pass


class Refusal(NamedTuple):
    message: str
    as_of: float
    """The run's `updated_at`. Once the run moves on, the refusal is old news."""


class Steering:
    """Aborts, pauses and resumes runs for the dashboard, by running the CLI."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._under_way: set[tuple[Path, str]] = set()
        self._refusals: dict[Path, Refusal] = {}

    def start(self, snapshot: Snapshot, verb: str) -> None:
        """Returns at once. A second click, while the first is under way, does nothing."""
        key = snapshot.folder.path, verb
        with self._lock:
            if key in self._under_way:
                return
            self._under_way.add(key)
        self._refusals.pop(snapshot.folder.path, None)
        threading.Thread(target=self._perform, args=(snapshot, verb), daemon=True).start()

    def under_way(self, snapshot: Snapshot) -> list[str]:
        return [verb for verb in COMMANDS if (snapshot.folder.path, verb) in self._under_way]

    def refusal(self, snapshot: Snapshot) -> str:
        """Why the last request came to nothing."""
        refusal = self._refusals.get(snapshot.folder.path)
        return refusal.message if refusal and refusal.as_of == snapshot.run.updated_at else ""

    def _perform(self, snapshot: Snapshot, verb: str) -> None:
        path = snapshot.folder.path
        try:
            subprocess.run(
                [sys.executable, "-P", "-m", "runward", *COMMANDS[verb], path],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                start_new_session=True,  # Out of reach of a Ctrl-C that is meant for the server.
                check=True,
            )
        except (subprocess.CalledProcessError, OSError) as error:
            why = str(getattr(error, "stderr", "") or error).strip().removeprefix("runward: ")
            self._refusals[path] = Refusal(f"Could not {verb}: {why}", snapshot.run.updated_at)
        finally:
            self._under_way.discard((path, verb))
