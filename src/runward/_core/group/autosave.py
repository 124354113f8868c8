"""When the ranks of an attempt save their `State`. They ask between steps, and all act alike."""

import math
from collections.abc import Collection

from runward._core.group import messages as m
from runward._core.group.commits import CommitQueue
from runward._core.group.lockstep import Disagreement
from runward._core.group.outbox import Outbox
from runward._core.group.warning import PreemptionWarning
from runward._model.checkpoints import Manifest
from runward._model.reasons import Why

SAVING_SHARE = 0.01
GUESSED_BYTES_PER_S = 200e6
"""The speed of storage, until a save has shown it."""

ANNOUNCE_S = 0.25
MAX_UNANNOUNCED = 15
"""Ranks that hold nothing for a rescue need to ask only so often."""


def period_s(cost_s: float, trained_s: float) -> float:
    """Even free saves slow down to one a minute, once a thirtieth of the run is that long."""
    return max(cost_s / SAVING_SHARE, min(max(trained_s / 30, 1.0), 60.0))


def period_under_faults_s(cost_s: float, blocked_s: float, mean_gap_s: float) -> float:
    """Young's formula. A background save takes at least a tenth of its time from training."""
    return math.sqrt(2 * max(blocked_s, cost_s / 10) * mean_gap_s)


def differing(marks: Collection[m.Stepped]) -> tuple[str, ...]:
    first = next(iter(marks)).digests
    return tuple(name for name in first if any(x.digests.get(name) != first[name] for x in marks))


class Autosave:
    """Answers the ranks between steps, and hands their automatic saves to the commit queue."""

    def __init__(self, outbox: Outbox, commits: CommitQueue, size: int) -> None:
        self._outbox, self._commits, self._size = outbox, commits, size
        self.arrived: dict[int, m.Stepped] = {}
        """The ranks that have finished the present step."""
        self.completed: dict[int, m.Stepped] = {}
        """What each rank said after the last step that all have finished."""
        self.step_s = self._blocked_s = 0.0
        self._cost_s: float | None = None
        self.is_stopping = False
        """The ranks have been told to save, as for a warning, and to go no further."""
        self.is_stop_wanted = False
        """The controller wants the same after the present step."""
        self.is_resize_wanted = False
        """So does an elastic group, unless that step ends the loop."""
        self.is_awaited = False
        self._staged: dict[int, m.Saved] = {}
        self._owed = 0
        """The saves that were ordered, and that some rank has yet to stage."""
        self._has_heeded_warning = False
        self._ordered_at: float | None = None
        self._started_at = self._completed_at = self._saved_at = outbox.now

    @property
    def is_saving(self) -> bool:
        return bool(self._owed) or self._commits.has_automatic

    @property
    def is_in_loop(self) -> bool:
        """Whether the ranks will come to the end of a step, where they can be told to save."""
        return bool(self.completed) and not self.completed[0].has_left

    @property
    def saved_step(self) -> int:
        latest = self._outbox.log.next.latest
        return latest.state.step if latest and latest.state else 0

    def complete_step(self, warning: PreemptionWarning) -> None:
        """All ranks have arrived. Code that has heard a warning has a say in when they stop."""
        marks, now = list(self.arrived.values()), self._outbox.now
        first, previous = marks[0], self.completed.get(0)
        if 0 < len(left := [mark.rank for mark in marks if mark.has_left]) < self._size:
            raise Disagreement(Why.LOOP_LEFT_UNEVENLY(ranks=sorted(left), step=first.step))
        if previous is None:
            self._saved_at = now
        elif first.step > previous.step:
            self.step_s = (now - self._completed_at) / (first.step - previous.step)
        self.completed, self.arrived, self._completed_at = self.arrived, {}, now

        self._blocked_s = max(mark.saving_s for mark in marks) or self._blocked_s
        heeds = warning.has_come and not self._has_heeded_warning
        self._has_heeded_warning |= heeds
        self.is_stopping |= heeds and not (warning.heard or first.has_left)
        resizes = self.is_resize_wanted and not (first.has_left or warning.has_come)
        self.is_stopping |= self.is_stop_wanted or resizes
        is_new, is_urgent = first.step > self.saved_step, heeds or self.is_stop_wanted or resizes
        saves = any(x.wants_save for x in marks) or (is_new and (is_urgent or self._is_due(first)))
        if saves:
            self._owed, self._ordered_at = self._owed + 1, now
        holds = all(mark.holds for mark in marks)
        unannounced = 0 if holds or not self.step_s else self._unannounced()
        step = m.NextStep(
            saves, self.is_stopping, warning.has_come, holds, differing(marks), unannounced
        )
        self._outbox.do(m.Reply(tuple(range(self._size)), m.Answer(next_step=step)))

    def release(self) -> None:
        """Let ranks go on that wait for their save's commit, if that is done."""
        if self.is_awaited and not self._commits.has_automatic:
            self.is_awaited = False
            self._outbox.do(m.Reply(tuple(range(self._size)), m.Answer()))

    def note_staged(self, saved: m.Saved) -> None:
        self._staged[saved.rank] = saved
        if len(self._staged) == self._size:
            shards = (each.shard for _, each in sorted(self._staged.items()))
            self._commits.add_automatic(tuple(filter(None, shards)), self._staged[0].row)
            self._staged, self._owed = {}, max(0, self._owed - 1)

    def note_committed(self, manifest: Manifest, before: Manifest | None) -> None:
        """`before` is the checkpoint that the run would have gone on from until now.

        If trials may be cloned, only the controller knows whether another needs it.
        """
        is_cloned = self._outbox.log.next.spec.takes_turns
        replaces = manifest.state and manifest.is_resumable and not is_cloned
        if replaces and before and before.is_automatic and not before.is_fallback_for(manifest):
            self._outbox.do(m.Discard(before))
        if manifest.is_automatic and self._ordered_at is not None:
            self._cost_s, self._ordered_at = self._outbox.now - self._ordered_at, None
        if manifest.is_resumable:
            self._saved_at = self._outbox.now

    def _is_due(self, mark: m.Stepped) -> bool:
        latest, now = self._outbox.log.next.latest, self._outbox.now
        trained_s = max(now - self._started_at, latest.row.elapsed_s if latest else 0.0)
        cost_s = mark.size / GUESSED_BYTES_PER_S if self._cost_s is None else self._cost_s
        wait_s = period_s(cost_s, trained_s)
        if not mark.holds and (gap_s := self._outbox.log.mean_gap_s(now)) < math.inf:
            wait_s = min(wait_s, period_under_faults_s(cost_s, self._blocked_s, gap_s))
        return not self.is_saving and now - self._saved_at >= (mark.period_s or wait_s)

    def _unannounced(self) -> int:
        """The lead agent hears every rank, so a large group asks less often."""
        return min(int(ANNOUNCE_S * max(1, self._size / 64) / self.step_s), MAX_UNANNOUNCED)
