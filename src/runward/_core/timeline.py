"""Where a run's time went: its journal folded into spans of controller states.

A controller that dies records nothing, so an unattended span begins at the last sign of life.
Workers in a batch job go on without it, and that part of the span counts as what they did.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from itertools import pairwise

from msgspec.structs import replace

from runward._core.stints import Stint, stints_of
from runward._model import records as r
from runward._model.data import Data
from runward._model.reasons import Text, Why
from runward._model.reports import Row
from runward._model.spec import JobSpec, MapSpec, Script, SweepSpec, TrainSpec
from runward._model.states import TERMINAL, UNATTENDED, State


class Use(StrEnum):
    """What a span's time was spent on."""

    QUEUED = "queued"
    WORKING = "working"
    LOST = "lost"
    """Restarting, and the work that a later attempt had to do again."""
    DRAINING = "draining"
    PAUSED = "paused"
    UNATTENDED = "unattended"
    ENDED = "ended"
    """Between an ending and a `resume`."""


class Span(Data, frozen=True):
    state: str
    """A controller state, hidden ones included, or UNATTENDED."""
    use: Use
    start: float
    end: float
    reason: Text = ""

    @property
    def length_s(self) -> float:
        return self.end - self.start


_USES: dict[str, Use] = {
    State.INITIALIZING: Use.QUEUED,
    State.SCHEDULING: Use.QUEUED,
    State.RESCHEDULING: Use.QUEUED,
    State.RUNNING: Use.WORKING,
    State.PREEMPTING: Use.WORKING,
    State.RESTARTING: Use.LOST,
    State.SHUTTING_DOWN: Use.DRAINING,
    State.PAUSED: Use.PAUSED,
    UNATTENDED: Use.UNATTENDED,
    **dict.fromkeys(TERMINAL, Use.ENDED),
}
_AT_REST = (Use.PAUSED, Use.ENDED)
"""These need no controller."""


def timeline(
    entries: Sequence[r.Entry],
    run: str,
    *,
    now: float,
    attended: bool,
    seen_at: float = 0.0,
    in_jobs: Mapping[str, Row | None] | None = None,
) -> list[Span]:
    """Spans with no gaps between them, from the run's opening until its end or `now`.

    The entries of other runs in the journal count as signs of life, and so does `seen_at`.
    If the run or its trials train in batch jobs, `in_jobs` has the last report of each.
    """
    own = [entry for entry in entries if entry.run == run]
    signs = sorted([seen_at, *_signs_of_life(entries, workers_too=not in_jobs)])
    changes: list[Span] = []

    def change(state: str, time: float, reason: Text = "") -> None:
        use = _USES[state]
        if changes:
            time = max(time, changes[-1].start)  # Clocks step, and differ between hosts.
            if use is Use.QUEUED and changes[-1].use is Use.LOST:
                use = Use.LOST
        changes.append(Span(state, use, time, time, reason))

    def lose_controller(before: float) -> None:
        if changes and changes[-1].use not in _AT_REST:
            change(UNATTENDED, signs[max(0, bisect_left(signs, before) - 1)])

    for entry in own:
        match entry.record:
            case r.Opened():
                lose_controller(before=entry.time)
                change(State.INITIALIZING, entry.time)
            case r.Moved(state, reason):
                change(state, entry.time, reason)
            case r.Waiting(reason) if reason and changes[-1].state == State.SCHEDULING:
                changes[-1] = replace(changes[-1], reason=reason)
    if not attended:
        lose_controller(before=now)
    if changes and changes[-1].use is not Use.ENDED:
        change(changes[-1].state, now)
    spans = [replace(span, end=following.start) for span, following in pairwise(changes)]
    if in_jobs:
        spans = list(_with_stints(spans, stints_of(entries, in_jobs, now if attended else 0.0)))
    redone = list(_redone(own))
    return [part for span in spans for part in _split(span, redone)]


def totals(spans: Iterable[Span]) -> dict[Use, float]:
    """The seconds spent on each use that occurs, in the order of `Use`."""
    seconds: dict[Use, float] = {}
    for span in spans:
        seconds[span.use] = seconds.get(span.use, 0.0) + span.length_s
    return {use: seconds[use] for use in Use if use in seconds}


def _signs_of_life(entries: Iterable[r.Entry], *, workers_too: bool) -> Iterator[float]:
    for entry in entries:
        yield entry.time
        # A successor records the last report that was made under the controller before it.
        if workers_too and isinstance(entry.record, r.AttemptEnded) and entry.record.last:
            yield entry.record.last.time


def _with_stints(spans: Iterable[Span], stints: Sequence[Stint]) -> Iterator[Span]:
    """A new controller takes a moment to find the workers, and those don't queue meanwhile."""
    is_catching_up = False
    for span in spans:
        is_catching_up = span.use is Use.UNATTENDED or (is_catching_up and span.use is Use.QUEUED)
        if span.use is Use.UNATTENDED:
            yield from _fill(span, stints)
        elif is_catching_up and any(s.start < span.start and span.end <= s.end for s in stints):
            yield replace(span, use=Use.WORKING)
        else:
            yield span


def _fill(gap: Span, stints: Iterable[Stint]) -> Iterator[Span]:
    """Before a stint, its job was queued or restarting. What follows the last is unknown."""
    at = gap.start
    for stint in stints:
        if stint.start < gap.end and stint.end > at:
            if stint.start > at:
                use = Use.LOST if stint.is_restart else Use.QUEUED
                yield replace(gap, use=use, start=at, end=stint.start)
            start, at = max(at, stint.start), min(stint.end, gap.end)
            if at > start:
                yield replace(
                    gap, use=Use.WORKING, start=start, end=at, reason=Why.WORKING_IN_JOB()
                )
    if at < gap.end:
        yield replace(gap, start=at, reason=Why.NO_WORKERS_KNOWN())


def _redone(entries: Iterable[r.Entry]) -> Iterator[tuple[float, float]]:
    """From each attempt's last checkpoint to the start of the attempt that went back to it.

    A job or a script may save in ways of its own. Unless it reports a checkpoint, what it lost
    is not known. What a sweep lost shows in its trials.
    """
    unsaved_since, is_known = None, False
    for entry in entries:
        match entry.record:
            case r.Opened(JobSpec() | SweepSpec() | MapSpec() | TrainSpec(task=Script())):
                pass
            case r.Opened():
                is_known = True
            case r.AttemptStarted(at=at):
                if is_known and unsaved_since is not None:
                    yield unsaved_since, max(unsaved_since, at or entry.time)
                unsaved_since = at or entry.time
            case r.CheckpointCommitted(manifest) if manifest.is_resumable:
                unsaved_since, is_known = manifest.row.time, True
            case r.AttemptEnded(returned=True):
                unsaved_since = None


def _split(span: Span, redone: Sequence[tuple[float, float]]) -> Iterator[Span]:
    at = bisect_left(redone, (span.end,)) - 1
    if span.use is not Use.WORKING or at < 0 or redone[at][1] <= span.start:
        yield span
        return
    lost_from = max(span.start, redone[at][0])
    if lost_from > span.start:
        yield replace(span, end=lost_from)
    yield replace(span, use=Use.LOST, start=lost_from)
