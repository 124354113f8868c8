"""Summing an attempt's measurements, and telling the controller of them now and then."""

import math
from collections.abc import Collection

from msgspec.structs import replace

from runward._core.group import messages as m
from runward._core.group.outbox import Outbox
from runward._core.group.stragglers import WINDOW, StragglerFinder
from runward._model import records as r
from runward._model.reasons import Reason, Why
from runward._model.timing import GpuUse, Overhead, Straggler, Timing

MIN_GAP_S, MAX_GAP_S = 5.0, 600.0
"""Between two records. Within these limits it is a tenth of the attempt's age."""
MIN_SLOW_S = 1.5
"""A machine's hiccup may last through many short steps."""
IDLE_SHARE, IDLE_S = 0.05, 600.0


class Timekeeper:
    """Takes the ranks' times between steps, and the agents' readings of their GPUs."""

    def __init__(self, outbox: Outbox, size: int) -> None:
        self._outbox, self._finder, self._size = outbox, StragglerFinder(size), size
        self._started_at = self._told_at = outbox.now
        self._timing = self._told = Timing()
        self._judged_step = self._readings = 0
        self._suspect: Straggler | None = None
        self._idle_since: dict[tuple[str, str], float] = {}
        self._noted: set[Why] = set()

    def complete_step(self, marks: Collection[m.Stepped], step_s: float) -> None:
        timing, step = self._timing, next(iter(marks)).step
        for mark in marks:
            self._finder.add(mark.rank, mark.laps)
        overhead = Overhead(
            timing.overhead.data_s + max(mark.data_s for mark in marks),
            timing.overhead.saving_s + max(mark.saving_s for mark in marks),
        )
        first_s = self._age_s if timing.first_step_s is None else timing.first_step_s
        self._timing = replace(timing, first_step_s=first_s, overhead=overhead)
        if step >= self._judged_step + max(4, self._size // 64):
            self._judged_step = step
            self._judge(step_s)
        self._tell_if_due()

    @property
    def straggler(self) -> Straggler | None:
        return self._timing.straggler

    def note_saved(self) -> None:
        self._timing = replace(self._timing, saved_overhead=self._timing.overhead)

    def read_gpus(self, reading: m.GpusRead) -> None:
        now, use = self._outbox.now, self._timing.gpus or GpuUse(0.0, 0.0)
        for gpu, each in reading.gpus.items():
            self._readings += 1
            busy = use.busy + (each.busy - use.busy) / self._readings
            use = GpuUse(busy, max(use.memory, each.memory))
            if each.busy >= IDLE_SHARE:
                self._idle_since.pop((reading.host, gpu), None)
            elif now - self._idle_since.setdefault((reading.host, gpu), now) >= IDLE_S:
                self._note(Why.GPU_IDLE(node=reading.host, gpu=gpu, waited_s=IDLE_S))
        self._timing = replace(
            self._timing, age_s=self._age_s, gpus=use if self._readings else None
        )
        self._tell_if_due()

    def tell(self) -> None:
        if self._timing != self._told:
            self._told, self._told_at = self._timing, self._outbox.now
            self._outbox.send(r.Timed(replace(self._timing, age_s=self._age_s)))

    @property
    def _age_s(self) -> float:
        return self._outbox.now - self._started_at

    def _judge(self, step_s: float) -> None:
        before = self._suspect
        if slow := self._finder.slowest(step_s, before.rank if before else None):
            is_same = before is not None and before.rank == slow.rank
            since_s = before.since_s if before and is_same else self._age_s - 0.75 * WINDOW * step_s
            self._suspect = Straggler(*slow, max(0.0, since_s))
        else:
            self._suspect = None
        has_lasted = self._suspect and self._age_s - self._suspect.since_s >= MIN_SLOW_S
        self._timing = replace(self._timing, straggler=self._suspect if has_lasted else None)
        if named := self._timing.straggler:
            why = Why.SLOW_DATA if named.is_data else Why.SLOW_COMPUTE
            self._note(why(rank=named.rank, ratio=round(named.ratio, 1)))

    def _tell_if_due(self) -> None:
        """A new straggler is told of at once. Its recovery waits, so that neither can flap."""
        was, now = self._told.straggler, self._timing.straggler
        gap_s = min(max(MIN_GAP_S, self._age_s / 10), MAX_GAP_S)
        if (was.rank if was else None) != (now.rank if now else None):
            gap_s = MIN_GAP_S if was else -math.inf
        if self._outbox.now - self._told_at >= gap_s:
            self.tell()

    def _note(self, warning: Reason) -> None:
        if warning.why not in self._noted:
            self._noted.add(warning.why)
            self._outbox.send(r.Noted(warning))
