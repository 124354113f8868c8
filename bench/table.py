"""Figures as the rows of a Markdown table, each held against its target."""

import operator
import statistics
from dataclasses import astuple, dataclass

HEADER = "| Measure | Of | Figure | Ratio | Target | Verdict |\n|---|---|---|---|---|---|"
MISSED = "MISSED"

_TESTS = {"at most": operator.le, "under": operator.lt, "at least": operator.ge}


@dataclass
class Row:
    measure: str
    of: str
    figure: str
    ratio: str = ""
    target: str = ""
    verdict: str = ""

    def __str__(self):
        cells = (" ".join(cell.replace("|", "/").split()) for cell in astuple(self))
        return f"| {' | '.join(cells)} |"


@dataclass
class Target:
    relation: str
    """One of "at most", "under" and "at least"."""
    limit: float
    relative: bool = False
    """The limit is a multiple of the baseline."""
    above_baseline: bool = False
    """The limit is added to the baseline."""

    def text(self, unit):
        limit = f"{self.limit:.3g}x baseline" if self.relative else in_units(self.limit, unit)
        return f"{self.relation} {limit}{' above baseline' * self.above_baseline}"

    def verdict(self, value, baseline):
        if value is None or ((self.relative or self.above_baseline) and baseline is None):
            return MISSED
        limit = self.limit * baseline if self.relative else self.limit
        limit += baseline if self.above_baseline else 0
        return "met" if _TESTS[self.relation](value, limit) else MISSED


def compare(measure, key, unit, ours, *, target=None, baseline=None, peers=()):
    """A row for each contender, with the median of its samples under `key`.

    Ratios are to the baseline or, if there is none, to the first of `ours`.
    """
    reference = baseline or ours[0]
    base = _median(reference, key)
    for contender in [*ours, *filter(None, [baseline]), *peers]:
        value = _median(contender, key)
        if contender.is_peer and value is None and not (contender.failures or contender.skipped):
            continue
        row = Row(measure, contender.name, _figure(contender, value, unit))
        if contender is baseline:
            row.ratio = "baseline"
        elif contender is not reference and value is not None and base:
            row.ratio = f"{_digits(value / base)}x {'baseline' if baseline else reference.name}"
        if target and any(contender is one for one in ours):
            row.target = target.text(unit)
            row.verdict = MISSED if contender.failures else target.verdict(value, base)
        yield row
        measure = ""


def in_units(value, unit):
    if unit == "s" and value < 1:
        value, unit = (value * 1e3, "ms") if value >= 1e-3 else (value * 1e6, "µs")
    return f"{_digits(value)} {unit}"


def _digits(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _median(contender, key):
    return statistics.median(samples) if (samples := contender.samples[key]) else None


def _figure(contender, value, unit):
    parts = [] if value is None else [in_units(value, unit)]
    if failures := contender.failures:
        parts.append(f"FAILED in {len(failures)} of {contender.repeats} runs: {failures[-1]}")
    if contender.skipped:
        parts.append(f"skipped: {contender.skipped}")
    return "; ".join(parts) or "no figure"
