"""Rank 0's results in a swept script: what it reports or, failing that, what it prints."""

import time

import msgspec
from msgspec.structs import replace

from runward._agent.printed import OutputReader, Printed
from runward._core.group import messages as m
from runward._core.group.lockstep import decode_row
from runward._model.checkpoints import Manifest
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.reasons import Why
from runward._model.reports import Row
from runward._model.spec import Printout
from runward._values.metrics import freeze, numeric_names

_MAX_STEPS = 64


class ScriptScores:
    """Numbers the printed reports, and notices a script that ends without the sweep's metric."""

    def __init__(self, printout: Printout, attempt: int, checkpoint: Manifest | None) -> None:
        self._metrics, self._attempt = printout.metrics, attempt
        self._reader = OutputReader(printout) if printout.is_read else None
        self._count = checkpoint.row.report if checkpoint else 0
        self._clock_zero = time.monotonic() - (checkpoint.row.elapsed_s if checkpoint else 0.0)
        self._seen: dict[str, None] = {}
        self._counts: dict[int, int] = {}
        """After each of a `State`'s last steps, the number of printed reports."""

    def read(self, is_stderr: bool, data: bytes) -> list[m.RowPrinted]:
        return self._rows(self._reader.feed(is_stderr, data)) if self._reader else []

    def stop_reading(self) -> None:
        """What a script prints once it is told to stop, as from a handler, is no result."""
        self._reader = None

    def follow(self, event: m.FromChild) -> list[m.FromChild]:
        """Return the events that are to take this one's place."""
        match event:
            case m.Report(row=row):
                self._seen = {} if self._reader else self._seen
                self._reader = None
                if self._missing:
                    self._seen |= dict.fromkeys(numeric_names(decode_row(row).trial_metrics))
            case m.Stepped(step=step) if self._reader:
                self._counts[step] = self._count
                if len(self._counts) > _MAX_STEPS:
                    del self._counts[next(iter(self._counts))]
            case m.Saved(row=row, shard=m.Shard(state=state)) if self._reader and state:
                # A restart from this save goes on with the numbers of the printed reports.
                count = self._counts.get(state.step, self._count)
                return [replace(event, row=replace(row, report=count))]
            case m.Exited(fault=fault):
                rows = self._rows(self._reader.finish()) if self._reader and not fault else []
                return [*rows, *([self._unscored()] if self._missing and not fault else []), event]
        return [event]

    @property
    def _missing(self) -> str | None:
        """A sweep needs its first metric. The others are for its scheduler or its stop rule."""
        return None if self._metrics[0] in self._seen else self._metrics[0]

    def _unscored(self) -> m.Unscored:
        names = [*(self._reader.names if self._reader else self._seen)]
        why = Why.METRIC_MISSING(metric=self._missing, names=names, is_printed=bool(self._reader))
        return m.Unscored(Fault(Kind.USER, Exit.METRIC_MISSING, why))

    def _rows(self, found: list[Printed]) -> list[m.RowPrinted]:
        rows, elapsed_s = [], time.monotonic() - self._clock_zero
        for values, is_correction in found:
            self._count += not is_correction
            self._seen |= {name: None for name in self._metrics if name in values}
            row = Row(
                self._attempt, self._count, time.time(), elapsed_s, freeze(values), is_printed=True
            )
            rows.append(m.RowPrinted(msgspec.json.encode(row) + b"\n"))
        return rows
