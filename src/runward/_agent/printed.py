"""Turning what a script prints into reports, for a sweep whose script makes none.

A line that has one of the sweep's metrics is a report. A progress bar makes one for each pass, with
the value that it showed last.
"""

import codecs
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from runward._model.spec import Printout
from runward._values.printed import MAX_LINE_CHARS, as_number, is_counter, pairs_in

MAX_NAMES = 100
"""So many of the names in the output are remembered, to show if the metric is not among them."""
MAX_BARS = 100

Values = dict[str, float]

_BREAK = re.compile(r"(\r{0,2}\n|\r(?!\r?\Z)|\x1b\[\d{0,4}[AFG])")
_ESCAPE = re.compile(r"\x1b\[[0-9;:?]*[A-Za-z]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|\x08")
_GAUGE = re.compile(r"\b\d+%\s?\|[^|]*\||[━╸╺█]{5,}|\[[=>.#\- ]{10,}\]|\b\d\w* \[\d+:\d\d, ")
_BAR_END = re.compile(r"\[\d+:[\d:]+[<,](?:[^\[\]]|\[[^\[\]]*\])*\](?=\s*\S)")
"""The end of a tqdm bar, where a line that was logged meanwhile may follow."""
_COUNT = re.compile(r"\b(\d{1,18})/(\d{1,18})")
_EPOCHS = re.compile(r"^\D*\bepochs?\b\D*\d+%|\depochs?/s|s/epoch", re.IGNORECASE)
"""A bar that counts epochs, and not the batches of one."""
_EVALUATION = re.compile(r"val|test|dev", re.IGNORECASE)
_NUMBERS = re.compile(r"[-+]?[\d.]+(?:e[-+]?\d+)?|\bnan\b|\binf\b|\s+", re.IGNORECASE)


class Printed(NamedTuple):
    values: Values
    is_correction: bool = False
    """It takes the place of the last report: a bar's, or one that lacked this metric."""


@dataclass
class _Bar:
    """One progress bar, through its passes."""

    count: float = 0
    epoch: float | None = None
    shown: Values = field(default_factory=dict)
    """What it last showed in this pass, if that had a metric."""
    reported: dict[str, str] = field(default_factory=dict)
    has_reported: bool = False
    """In this pass."""
    was_bare: bool = False
    """tqdm has drawn this pass with no metric, so any that it shows is its own."""


class OutputReader:
    """Reads both of a process's streams, piece by piece."""

    def __init__(self, printout: Printout) -> None:
        self._metrics = printout.metrics
        self._pattern = re.compile(printout.pattern) if printout.pattern else None
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]
        self._unfinished, self._is_redrawing = ["", ""], [False, False]
        self._bars: dict[str, _Bar] = {}
        self._epoch: Values = {}
        self._last: tuple[str | None, Values] = "", {}
        """The last report, with the shape of its line. A bar's has none."""
        self._echoes: set[str | None] = set()
        """The shapes of the lines that have repeated the last report."""
        self.names: dict[str, None] = {}

    def feed(self, is_stderr: bool, data: bytes) -> list[Printed]:
        text = self._unfinished[is_stderr] + self._decoders[is_stderr].decode(data)
        *parts, rest = _BREAK.split(text)
        self._unfinished[is_stderr], found = rest[: 2 * MAX_LINE_CHARS], list[Printed]()
        for frame, end in zip(parts[::2], parts[1::2], strict=True):
            ends_line = end.endswith("\n")
            is_redrawn = self._is_redrawing[is_stderr] or not ends_line
            self._is_redrawing[is_stderr] = not ends_line
            found += self._read(_ESCAPE.sub("", frame[: 2 * MAX_LINE_CHARS]), is_redrawn, ends_line)
        return found

    def finish(self) -> list[Printed]:
        """The process has exited."""
        found = [*self.feed(False, b"\n"), *self.feed(True, b"\n")]
        return found + [each for bar in self._bars.values() for each in self._end_pass(bar)]

    def _read(self, frame: str, is_redrawn: bool, ends_line: bool) -> Iterator[Printed]:
        if ends_line and (end := _BAR_END.search(frame)) and _GAUGE.search(frame, 0, end.end()):
            yield from self._read(frame[: end.end()], is_redrawn=True, ends_line=False)
            frame, is_redrawn = frame[end.end() :], False
        values, gauge = self._values_in(frame), _GAUGE.search(frame)
        has_metric = any(name in values for name in self._metrics)
        if gauge or (is_redrawn and has_metric):
            yield from self._redraw(frame, gauge, values if has_metric else {}, ends_line)
        elif has_metric:
            for bar in self._bars.values():  # Whatever they still show is older than this.
                bar.reported, bar.has_reported = self._wanted(bar.shown), bool(bar.shown)
            yield from self._report(_NUMBERS.sub("", frame), values)

    def _values_in(self, frame: str) -> Values:
        pairs = pairs_in(frame)
        values = {p.name: p.value for p in pairs if p.is_certain or p.name in self._metrics}
        if len(self.names) < MAX_NAMES:
            self.names |= {p.name: None for p in pairs if p.is_certain or type(p.value) is float}
        for name in [name for name in values if is_counter(name) and name not in self._metrics]:
            values[name.lower()] = values.pop(name)
        if "epoch" in values:  # Keras gives it on a line of its own.
            self._epoch = {"epoch": values["epoch"]}
        if self._pattern:
            values = {name: values[name] for name in values if is_counter(name)}
            values |= self._matched(self._pattern, frame)
        return self._epoch | values

    def _matched(self, pattern: re.Pattern[str], frame: str) -> Values:
        if (match := pattern.search(frame[:MAX_LINE_CHARS])) is None:
            return {}
        texts = match.groupdict() or {self._metrics[0]: match[1]}
        return {name: x for name, text in texts.items() if (x := as_number(text)) is not None}

    def _redraw(
        self, frame: str, gauge: re.Match[str] | None, values: Values, ends_line: bool
    ) -> Iterator[Printed]:
        label = frame[: gauge.start()] if gauge else ""
        key = _NUMBERS.sub("", label)
        if key not in self._bars and len(self._bars) >= MAX_BARS:
            yield from self._end_pass(self._bars.pop(next(iter(self._bars))))
        bar, counts = self._bars.setdefault(key, _Bar()), _COUNT.findall(frame)
        after = _COUNT.search(frame, gauge.end()) if gauge else None
        count, total = map(int, after.groups() if after else counts[-1] if counts else (0, 0))
        epoch = self._epoch.get("epoch")
        is_anew = bool(gauge and bar.shown and not (values or count))
        if count < bar.count or epoch != bar.epoch or is_anew:
            # Lightning's bar starts an epoch with the last one's values, which may be new.
            if values and total and not count and bar.count:
                bar.shown = values | ({} if bar.epoch is None else {"epoch": bar.epoch})
            yield from self._end_pass(bar)
        bar.count, bar.epoch = count, epoch
        bar.was_bare |= not values and "%|" in frame
        if values and (count or not total or bar.was_bare):
            bar.shown = values
        is_evaluation = any(_EVALUATION.search(name) for name in self._wanted(bar.shown))
        # The end of a line may only be the cursor's move to a bar below, so it ends no pass.
        is_due = _EPOCHS.search(frame) or (ends_line and (count >= total or is_evaluation))
        if ends_line and not gauge and not total:
            yield from self._end_pass(bar)
        elif is_due and self._wanted(bar.shown) != bar.reported:
            yield from self._report_bar(bar)

    def _end_pass(self, bar: _Bar) -> Iterator[Printed]:
        if not bar.has_reported or self._wanted(bar.shown) != bar.reported:
            yield from self._report_bar(bar)
        bar.shown, bar.has_reported, bar.was_bare = {}, False, False

    def _report_bar(self, bar: _Bar) -> Iterator[Printed]:
        if bar.shown:
            bar.reported, bar.has_reported = self._wanted(bar.shown), True
            yield from self._report(None, bar.shown)

    def _report(self, shape: str | None, values: Values) -> Iterator[Printed]:
        """Make a new report, unless the values belong to the last one."""
        (last_shape, last), new = self._last, self._wanted(values)
        is_same_step = bool(last) and all(
            last.get(name, value) == value for name, value in values.items() if is_counter(name)
        )
        is_echo = (
            is_same_step
            and shape not in (last_shape, *self._echoes)
            and all(
                name in last and math.isclose(values[name], last[name], rel_tol=5e-3 * (not shape))
                for name in new
            )
        )
        corrects_bar = shape is not None and last_shape is None and is_same_step
        if is_echo and not corrects_bar:
            self._echoes.add(shape)
        elif is_same_step and last.keys().isdisjoint(new):
            self._last = last_shape, last | values
            yield Printed(last | values, is_correction=True)
        else:
            self._last, self._echoes = (shape, values), set()
            yield Printed(values, corrects_bar)

    def _wanted(self, values: Values) -> dict[str, str]:
        """As text, by which NaN equals itself."""
        return {name: repr(values[name]) for name in self._metrics if name in values}
