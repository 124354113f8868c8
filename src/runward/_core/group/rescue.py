"""Committing the last completed step from a surviving rank's memory, before the ranks are stopped.

Every survivor is asked which steps it holds whole. The first that has a useful one writes it, with
the parts that other ranks sent after that step. If it fails to, the next is tried.
"""

import math
from collections.abc import Callable, Collection

from runward._core.group import messages as m
from runward._core.group.autosave import Autosave, differing
from runward._core.group.commits import CommitQueue
from runward._core.group.outbox import Outbox
from runward._model import records as r
from runward._model.reasons import Why

OFFER_WAIT_S = 5.0
"""With the length of a step, as a survivor may have to finish the one that it is in."""
WRITE_WAIT_S = 20.0
SLOWEST_BYTES_PER_S = 20e6


class Rescue:
    """One attempt's rescue, which holds the attempt's end back until it is over."""

    def __init__(self, outbox: Outbox, autosave: Autosave, commits: CommitQueue) -> None:
        self._outbox, self._autosave, self._commits = outbox, autosave, commits
        self._is_under_way = self._has_begun = self._is_suspect = False
        self._ends: list[Callable[[], None]] = []
        self._silent: set[int] = set()
        self._offers: dict[int, tuple[int, ...]] = {}
        self._writer: int | None = None
        self._wait_until = self._limit = math.inf

    @property
    def deadline(self) -> float:
        return min(self._wait_until, self._limit) if self._is_under_way else math.inf

    @property
    def is_pending(self) -> bool:
        return bool(self._ends)

    def begin(
        self, survivors: Collection[int], limit_s: float, is_suspect: bool, then: Callable[[], None]
    ) -> None:
        """With nothing to rescue, `then` is called at once. A later call may shorten the limit."""
        autosave, now = self._autosave, self._outbox.now
        self._limit = min(self._limit, now + limit_s)
        marks = (*autosave.completed.values(), *autosave.arrived.values())
        is_useful = any(mark.digests and mark.step > autosave.saved_step for mark in marks)
        if not self._has_begun and limit_s and survivors and is_useful:
            self._is_under_way, self._is_suspect, self._silent = True, is_suspect, set(survivors)
            self._wait_until = now + OFFER_WAIT_S + autosave.step_s
            self._outbox.do(m.Reply(tuple(sorted(survivors)), m.AskOffer()))
        self._has_begun = True
        self._ends.append(then)
        self.advance()

    def note_offer(self, rank: int, steps: tuple[int, ...]) -> None:
        """A rank that has died, or has failed to write, offers nothing."""
        self._silent.discard(rank)
        self._offers[rank] = steps
        if rank == self._writer:
            self._writer = None

    def note_staged(self, saved: m.Saved) -> None:
        if self._is_under_way and saved.shard and saved.shard.state:
            self._is_under_way = False
            if saved.shard.state.step > self._autosave.saved_step:
                self._commits.add_rescue(saved.shard, saved.row)

    def advance(self) -> None:
        if self._outbox.now >= self.deadline:
            self._give_up()
        elif self._is_under_way and self._writer is None and not self._commits.is_busy:
            self._choose_writer()  # Only now, as the commit under way may be of a later step.
        while self._ends and not (self._is_under_way or self._commits.has_automatic):
            self._ends.pop(0)()

    def _choose_writer(self) -> None:
        saved_step = self._autosave.saved_step
        for rank, steps in self._offers.items():
            for marks in (self._autosave.completed, self._presumed()):
                is_offered = rank in marks and saved_step < marks[rank].step in steps
                if is_offered and (parts := _parts_for(rank, marks)):
                    self._order(rank, marks[rank], parts)
                    return
            if steps and max(steps) <= saved_step:
                self._silent.clear()  # All that was completed is saved.
        if not self._silent:
            self._give_up()

    def _presumed(self) -> dict[int, m.Stepped]:
        """The step that only some ranks have finished, if the rest would hold the same after it.

        A large state is not copied, so a rank that has made that step no longer has the one before.
        """
        before, arrived = self._autosave.completed, self._autosave.arrived
        if not (arrived and before and before[0].digests):
            return {}
        if differing(before.values()) or differing(arrived.values()):
            return {}
        return dict.fromkeys(before, next(iter(arrived.values())))

    def _order(self, rank: int, mark: m.Stepped, parts: dict[str, dict[int, bytes | None]]) -> None:
        self._writer = rank
        self._wait_until = self._outbox.now + WRITE_WAIT_S + mark.size / SLOWEST_BYTES_PER_S
        self._outbox.do(m.Reply((rank,), m.WriteRescue(mark.step, parts, self._is_suspect)))

    def _give_up(self) -> None:
        is_late, self._is_under_way = self._outbox.now >= self.deadline, False
        completed, saved_step = self._autosave.completed, self._autosave.saved_step
        if (step := completed[0].step if completed else 0) > saved_step:
            self._outbox.tell(r.Noted(Why.NOT_RESCUED(step=step, saved=saved_step, late=is_late)))


def _parts_for(writer: int, marks: dict[int, m.Stepped]) -> dict[str, dict[int, bytes | None]]:
    """Empty if some rank had a part that the writer lacks, and that was too large to send."""
    parts: dict[str, dict[int, bytes | None]] = {}
    for name, own in marks[writer].digests.items():
        for rank, mark in marks.items():
            digest = mark.digests.get(name)
            if rank and digest == marks[0].digests.get(name):
                continue
            if digest != own and name not in mark.parts:
                return {}
            parts.setdefault(name, {})[rank] = None if digest == own else mark.parts[name]
    return parts
