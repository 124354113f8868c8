"""When workers are known to have run in a batch job, where they need no controller."""

from collections.abc import Iterable, Mapping

import msgspec

from runward._model import records as r
from runward._model.reports import Row


class Stint(msgspec.Struct):
    """One attempt, from its start to its last sign of life."""

    start: float
    end: float
    is_restart: bool = False


class _Track:
    """The stints of one run or trial."""

    def __init__(self) -> None:
        self.stints: list[Stint] = []
        self.open: Stint | None = None
        self._attempt, self._saved_s, self._has_failed = 0, 0.0, False

    def follow(self, record: r.Record, time: float) -> None:
        match record:
            case r.AttemptStarted(attempt, _, at, allocation):
                self.open = None
                if allocation:
                    self._begin(at or time)
                self._attempt, self._has_failed = attempt, False
            case r.CheckpointCommitted(manifest):
                self._saved_s = manifest.row.elapsed_s
                self.live_until(manifest.row.time)
            case r.AttemptFailed():
                self._has_failed = True
            case r.AttemptEnded(last, returned, _, at):
                # An attempt that vanished with its job is closed only once that is noticed.
                was_told = not record.was_lost and (at or returned or self._has_failed)
                self.live_until((at or time) if was_told else last.time if last else 0.0)
                self.open = None

    def see(self, row: Row) -> None:
        """The report may be of an attempt that no controller has heard of yet."""
        if self.open is None and row.attempt > self._attempt:
            self._begin(row.time - max(0.0, row.elapsed_s - self._saved_s))
        self.live_until(row.time)

    def live_until(self, time: float) -> None:
        if self.open:
            self.open.end = max(self.open.end, time)

    def _begin(self, time: float) -> None:
        self.open = Stint(time, time, self._has_failed)
        self.stints.append(self.open)


def stints_of(
    entries: Iterable[r.Entry], reports: Mapping[str, Row | None], until: float
) -> list[Stint]:
    """Those of the runs in `reports`, earliest first. An open one lasts at least to `until`."""
    tracks = {run: _Track() for run in reports}
    for entry in entries:
        if entry.run in tracks:
            tracks[entry.run].follow(entry.record, entry.time)
    for run, track in tracks.items():
        if row := reports[run]:
            track.see(row)
        track.live_until(until)
    return sorted((s for track in tracks.values() for s in track.stints), key=lambda s: s.start)
