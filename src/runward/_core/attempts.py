"""Starting, failing and ending the attempts of a group of workers.

The lead agent does that while it lives. When an agent is lost, its open attempt is closed by the
next agent of a requeued job, or else by the controller. All three use an `AttemptLog`.
"""

import math
from collections.abc import Iterator
from random import Random

from msgspec.structs import replace

from runward._core import bad_nodes, retry
from runward._core.events import GroupNews, StoredState
from runward._core.history import History
from runward._core.instructions import StartGroup
from runward._model import records as r
from runward._model.exit_codes import Exit
from runward._model.faults import Failure, Fault, Kind
from runward._model.spec import TrainSpec

Recovered = r.CheckpointCommitted | r.AttemptStarted | r.AttemptFailed | r.AttemptEnded


class AttemptLog:
    """The state of a group's attempts, and the order for its next one."""

    def __init__(self, order: StartGroup) -> None:
        self.next = order
        """How the next attempt would start: its number, its checkpoint and the budgets spent."""
        self.is_open = self._is_decided = self._has_run = False
        self.goes_on = True
        """False once an attempt has ended with no decision to restart."""
        self._started_at = self._seen_at = self._ran_s = 0.0
        self._losses = 0

    @classmethod
    def of(cls, history: History, spec: TrainSpec, now: float) -> "AttemptLog":
        attempt, spent, latest = history.next_attempt, history.spent, history.latest
        order = StartGroup(spec, attempt, spent, latest, history.next_index, history.can_resume)
        failed = history.last_failed
        was_unscored = (
            failed and failed.failure and failed.failure.cause.exit is Exit.METRIC_MISSING
        )
        log = cls(replace(order, has_reported=history.last is not None and not was_unscored))
        if current := history.open_attempt:
            log.is_open, log._has_run = True, bool(current.workers)
            log._is_decided = current.decision is not None or bool(current.resized)
            log._started_at, log._seen_at = current.started_at, now
        return log

    def apply(self, news: GroupNews, time: float) -> None:
        self._seen_at = time
        match news:
            case r.AttemptStarted(attempt):
                self.next, self._started_at = replace(self.next, attempt=attempt + 1), time
                self.is_open, self._is_decided, self._has_run = True, False, False
            case r.WorkersReady():
                self._has_run = True
            case r.CheckpointRead() | r.WarningHandled():
                self.next = replace(self.next, can_resume=True)
            case r.CheckpointCommitted(manifest):
                spent, index = self.next.spent.after_progress(), manifest.index + 1
                latest = manifest if manifest.is_resumable else self.next.latest
                self.next = replace(self.next, latest=latest, next_index=index, spent=spent)
            case r.AttemptFailed(failure, decision):
                self._losses += failure.cause.kind in (Kind.LOST, Kind.TRANSPORT)
                self.next = replace(self.next, spent=decision.spent)
                self._is_decided, self.goes_on = True, decision.restarts
            case r.Resizing(_, slow_node):
                self.next = replace(self.next, spent=self.next.spent.avoiding(slow_node))
                self._is_decided = True
            case r.AttemptEnded(last):
                self.next = replace(self.next, has_reported=self.next.has_reported or bool(last))
                self.is_open, self._ran_s = False, self._ran_s + max(0.0, time - self._started_at)
                self.goes_on &= self._is_decided

    def mean_gap_s(self, now: float) -> float:
        """How long this group has run for each time that it lost a worker with no warning."""
        return (self._ran_s + now - self._started_at) / self._losses if self._losses else math.inf

    def fail(
        self, failure: Failure, now: float, random: Random, *, was_late: bool = False
    ) -> r.AttemptFailed:
        """The record of the open attempt's failure, with what the retry policy decides."""
        order = self.next
        has_served = order.spec.tasks and now - self._started_at >= retry.SERVED_S
        decision = retry.decide_for_workers(
            order.spec.retry,
            order.spent.after_progress() if has_served else order.spent,
            failure.cause,
            random,
            unsaved_s=None if order.latest else now - self._started_at,
            is_script=order.spec.is_script,
            was_late=was_late,
            is_elastic=bool(order.spec.resources.fewest),
            may_overwrite=self._has_run and not order.can_resume,
        )
        decision = bad_nodes.blame(decision, failure.cause, may_move=order.may_move)
        return r.AttemptFailed(failure, decision)

    def recover(self, stored: StoredState, cause: Fault | None, random: Random) -> list[Recovered]:
        """Apply and return the records that a lost agent never sent. They close its attempt.

        `cause` is what became of the agent. With none, the attempt ends without having failed.
        """
        records = []
        for record in self._unsent(stored, cause, random):
            self.apply(record, self._seen_at)
            records.append(record)
        return records

    def _unsent(
        self, stored: StoredState, cause: Fault | None, random: Random
    ) -> Iterator[Recovered]:
        for manifest in sorted(stored.manifests, key=lambda manifest: manifest.index):
            if manifest.index >= self.next.next_index:
                yield r.CheckpointCommitted(manifest)
        last = stored.last
        if last and last.attempt >= self.next.attempt:  # Only its reports show that it began.
            if self.is_open:
                yield r.AttemptEnded(was_lost=True)
            yield r.AttemptStarted(last.attempt)
            self._has_run = True
        if self.is_open:
            if cause and not self._is_decided:
                yield self.fail(Failure((cause,)), self._seen_at, random)
            is_own = last and last.attempt == self.next.attempt - 1
            yield r.AttemptEnded(last if is_own else None, was_lost=True)
