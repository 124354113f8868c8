"""One status query for all of a user's jobs on a cluster, whichever controllers watch them.

Controllers on one host list their jobs in a folder under /tmp. The first to find a query due makes
it for every job there, and stores the answer for the rest. Losing the folder only costs a query.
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
from runward._core.job_steps import Failed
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
    """A query's result. Its times are by the monotonic clock, which a host's processes share."""

    asked_at: float = 0.0
    answered_at: float = 0.0
    statuses: dict[str, JobStatus] = {}
    failed: Failed | None = None


class StatusCache:
    """A cluster's shared status query. Creating the object adds one job to those asked about."""

    def __init__(self, cluster: ClusterSpec, holder: Holder, run: str, job_id: str) -> None:
        # An id may name a host or a cluster, whose outage must not hold up jobs elsewhere.
        where = re.findall(r"[@;].*", job_id)
        env = sorted(
            item for item in os.environ.items() if item[0].startswith(_CHOOSES_THE_CLUSTER)
        )
        identity = (holder.host, cluster.scheduler, cluster.host, cluster.ssh_options, where, env)
        self._folder = private_folder() / hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]
        self._jobs = self._folder / "jobs"
        self._entry = files.make_folder(self._jobs) / f"{holder.token}-{run}"
        files.replace(self._entry, msgspec.json.encode(WatchedJob(holder, job_id)))

    def remove_job(self) -> None:
        self._entry.unlink(missing_ok=True)

    @property
    def size(self) -> int:
        return len(files.names_in(self._jobs))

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
                may_be_stuck = any(is_suspended(job.holder.pid) for job in self._live_jobs())
                if overdue_s < TIMEOUT_S and not may_be_stuck:
                    return
            if self.latest != stale:
                return
            ids = [job.job_id for job in self._live_jobs()]
            asked_at, found = time.monotonic(), await query(ids)
            statuses, failed = ({}, found) if isinstance(found, Failed) else (found, None)
            answer = Answer(asked_at, time.monotonic(), statuses, failed)
            files.replace(self._folder / "answer", msgspec.json.encode(answer))

    def _live_jobs(self) -> list[WatchedJob]:
        jobs = []
        for name in files.names_in(self._jobs):
            with suppress(OSError, msgspec.DecodeError):
                job = msgspec.json.decode((self._jobs / name).read_bytes(), type=WatchedJob)
                if job.holder.is_dead:
                    (self._jobs / name).unlink()
                else:
                    jobs.append(job)
        return jobs
