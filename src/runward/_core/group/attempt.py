"""What the group machine knows of its present attempt. All of it is forgotten at a restart."""

from runward._core.group.lockstep import Lockstep
from runward._core.group.messages import Returned
from runward._core.group.root_cause import RootCause
from runward._core.group.warning import Notice
from runward._model.checkpoints import Manifest
from runward._model.records import AttemptEnded, Worker


class LiveAttempt:
    def __init__(self, size: int, latest: Manifest | None, now: float) -> None:
        self._size, self.started_at = size, now
        self.lockstep = Lockstep(size, latest.row.report if latest else 0)
        self.inquiry = RootCause()

        self.workers: dict[int, Worker] = {}
        self.alive = set(range(size))
        self.past_start = self.ready = self.has_reported = False
        self.asking: dict[int, int] = {}
        """Ranks that wait for the controller, and so aren't hung, with their questions' numbers."""
        self.wants_verdict = False
        """What they wait for. The answer to an earlier attempt's question may still come."""
        self.noted: set[str] = set()

        self.committing = False
        self.can_commit = True
        self.contributors: set[int] | None = None

        self.unread = latest
        """The checkpoint that it is to go on from, until it reads that or makes one of its own."""
        self.has_read = False

        self.notice = Notice()
        self.was_late = False
        """Much of its job's time was gone when it started."""

        self.settled = self.succeeded = False
        self.returned = Returned(0)
        """By rank 0."""
        self.restart_in_s: float | None = None
        self.start_error: str | None = None
        self.is_left_open = False
        """It was cut short by the scheduler, and is judged once that has said why."""

    @property
    def has_assembled(self) -> bool:
        return self.past_start and len(self.workers) == self._size

    @property
    def is_at_rest(self) -> bool:
        """Every rank has failed, has returned or waits for others, so no more can be learned."""
        lockstep = self.lockstep
        at_rest = (self.inquiry.faults, lockstep.returned, lockstep.joined, lockstep.awaiting)
        # The sum is cheap, and the union is not.
        return sum(map(len, at_rest)) >= self._size == len(set().union(*at_rest))

    def ending(self) -> AttemptEnded:
        returned = self.returned if self.succeeded else Returned(0)
        last = self.lockstep.last_row
        return AttemptEnded(last, self.succeeded, returned.value, value_file=returned.file)

    @property
    def is_done(self) -> bool:
        return len(self.lockstep.returned) == self._size and not self.committing
