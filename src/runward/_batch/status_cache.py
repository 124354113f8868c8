"""One status query for all of a user's jobs on a cluster, whichever controllers watch them.

Controllers on one host pin their jobs to a board, a folder under /tmp. Whoever finds a query due
makes it for every job there, and pins the answer for the rest. Nothing here outlives its use:
losing the board only costs a query.
"""

import fcntl
import hashlib
import os
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec

from runward._batch.transport import TIMEOUT_S, private_folder
from runward._core.job.steps import Failed
from runward._model.data import Data
from runward._model.jobs import JobStatus
from runward._model.spec import ClusterSpec
from runward._os.suspension import is_suspended
from runward._store import files
from runward._store.holder import Holder

_CHOOSES_THE_CLUSTER = ("PATH", "SLURM_CONF", "SLURM_CLUSTERS", "SGE_", "PBS_", "LSF_")

Query = Callable[[list[str]], Awaitable[dict[str, JobStatus] | Failed]]


class WatchedJob(Data, frozen=True):
    holder: Holder
    job_id: str


class Answer(Data, frozen=True):
    """Times are by the monotonic clock, which all the processes of a host share."""

    asked_at: float = 0.0
    answered_at: float = 0.0
    statuses: dict[str, JobStatus] = {}
    failed: Failed | None = None


class StatusCache:
    def __init__(self, cluster: ClusterSpec, holder: Holder, run: str, job_id: str) -> None:
        """WatchedJob a job to its cluster's board."""
        # An id may name a host or a cluster, whose outage must not hold up jobs elsewhere.
        where = re.findall(r"[@;].*", job_id)
        env = sorted(
            item for item in os.environ.items() if item[0].startswith(_CHOOSES_THE_CLUSTER)
        )
        identity = (holder.host, cluster.scheduler, cluster.host, cluster.ssh_options, where, env)
        self._holder = holder
        self._folder = private_folder() / hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]
        self._pins = self._folder / "jobs"
        pin = msgspec.json.encode(WatchedJob(self._holder, job_id))
        self._pin = files.make_folder(self._pins) / f"{holder.token}-{run}"
        files.replace(self._pin, pin)

    def unpin(self) -> None:
        self._pin.unlink(missing_ok=True)

    @property
    def size(self) -> int:
        return len(files.names_in(self._pins))

    @property
    def latest(self) -> Answer:
        with suppress(OSError, msgspec.DecodeError):
            answer = msgspec.json.decode((self._folder / "answer").read_bytes(), type=Answer)
            if answer.answered_at <= time.monotonic():  # Else it is from before a reboot.
                return answer
        return Answer()

    async def refresh(self, stale: Answer, query: Query, overdue_s: float) -> None:
        """Make the query, unless another controller is making it or just has."""
        with open(files.open_to_append(self._folder / "lock"), "rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                may_be_stuck = any(is_suspended(pin.holder.pid) for pin in self._live_pins())
                if overdue_s < TIMEOUT_S and not may_be_stuck:
                    return
            if self.latest != stale:
                return
            ids = [pin.job_id for pin in self._live_pins()]
            asked_at, found = time.monotonic(), await query(ids)
            statuses, failed = ({}, found) if isinstance(found, Failed) else (found, None)
            answer = Answer(asked_at, time.monotonic(), statuses, failed)
            files.replace(self._folder / "answer", msgspec.json.encode(answer))

    def _live_pins(self) -> list[WatchedJob]:
        pins = []
        for name in files.names_in(self._pins):
            with suppress(OSError, msgspec.DecodeError):
                pin = msgspec.json.decode((self._pins / name).read_bytes(), type=WatchedJob)
                if pin.holder.is_dead:
                    (self._pins / name).unlink()
                else:
                    pins.append(pin)
        return pins
