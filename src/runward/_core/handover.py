"""When a controller that has no person behind it leaves the run to the next one."""

import math
import zlib
from collections.abc import Container
from enum import Enum, auto

from runward._core.chain import awaited_jobs
from runward._core.history import History
from runward._core.tree import RunTree
from runward._model.data import Data
from runward._model.jobs import Phase
from runward._model.records import Role
from runward._model.states import State

MAX_FRUITLESS_TAKEOVERS = 5
FOLLOW_UP_LIMIT_S = 600


class Seat(Enum):
    """Where such a controller runs."""

    LOGIN_NODE = auto()
    WORK_JOB = auto()
    FOLLOW_UP_JOB = auto()


class Standing(Enum):
    """What would become of the run if its controller left now."""

    WORKING = auto()
    """The controller's own job still has agents, so staying costs nothing."""
    COVERED = auto()
    """Another job will take over."""
    AWAITING = auto()
    """It waits for jobs that host no controller of its, so a follow-up job has to."""
    PAUSED = auto()
    """It has no job, and a person has paused it or has to resume a run that it waits for."""
    STUCK = auto()
    """It waits for a job that can't be submitted for now."""
    BUSY = auto()


_PATIENCE_S = {
    Standing.WORKING: math.inf,
    Standing.COVERED: 1.0,  # The pool asks for its jobs one after another.
    Standing.AWAITING: 1.0,
    Standing.PAUSED: 0.5,
}
_IN_TROUBLE_S = {
    Seat.LOGIN_NODE: {Standing.STUCK: math.inf, Standing.BUSY: math.inf},
    Seat.WORK_JOB: {Standing.STUCK: 5.0, Standing.BUSY: 60.0},
    Seat.FOLLOW_UP_JOB: dict.fromkeys((Standing.STUCK, Standing.BUSY), 0.8 * FOLLOW_UP_LIMIT_S),
}


def patience_s(standing: Standing, seat: Seat) -> float:
    """How long the controller stays while the run stands so. A work job may hold GPUs."""
    return (_PATIENCE_S | _IN_TROUBLE_S[seat])[standing]


def standing_of(tree: RunTree, own: str | None, ready: Container[str]) -> Standing:
    """`own` is the controller's allocation, and `ready` has those whose standbys are alive."""
    live, root = tree.live_allocations, tree.root
    if own in live:
        return Standing.WORKING
    if root.awaits_runs:
        if root.state is State.PAUSED:
            return Standing.PAUSED
        return Standing.AWAITING if awaited_jobs(root) else Standing.BUSY
    if root.spec.training is None and root.job and root.job.id and root.outcome is None:
        is_queued = root.open_attempt and root.job.phase in (Phase.WAITING, Phase.RUNNING)
        return Standing.AWAITING if is_queued and not root.attempts[-1].failure else Standing.BUSY
    if not live and root.state is State.PAUSED:
        return Standing.PAUSED if root.pause_wanted else Standing.STUCK
    unsent = [job for job in live.values() if not (job.job and job.job.id)]
    if not all(job.reason for job in unsent):
        return Standing.BUSY
    if any(_will_take_over(job, name in ready) for name, job in live.items()):
        return Standing.COVERED
    return Standing.STUCK if unsent else Standing.BUSY


def _will_take_over(allocation: History, is_ready: bool) -> bool:
    """A job counts once the scheduler has said that it can run."""
    job = allocation.job
    if job is None or allocation.outcome is not None:
        return False
    return job.phase is Phase.WAITING or (job.phase is Phase.RUNNING and is_ready)


class Takeovers(Data, frozen=True):
    """Counts the takeovers by standbys, so that a chain of jobs that achieves nothing ends."""

    progress: int = -1
    count: int = 0

    @property
    def are_fruitless(self) -> bool:
        return self.count > MAX_FRUITLESS_TAKEOVERS

    def with_another(self, tree: RunTree) -> "Takeovers":
        progress = sum(
            run.next_index + len(run.validations) + run.is_terminal + _own_attempts(run)
            for run in tree.values()
            if run.role is not Role.ALLOCATION
        )
        progress += zlib.crc32(" ".join(awaited_jobs(tree.root)).encode())
        progress += len(tree.root.attempts) * (tree.root.spec.training is None)
        return Takeovers(progress, self.count + 1 if progress == self.progress else 1)


def _own_attempts(run: History) -> int:
    """A sweep's attempts have no workers, and are only the spans of its controllers."""
    return sum(bool(attempt.workers) for attempt in run.attempts)
