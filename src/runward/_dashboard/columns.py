"""A block of a metrics file, turned into a column of numbers for each metric.

Rows that all have one shape are decoded into structs, which saves about a third of the time.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, compress, groupby
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from runward._model.reports import Metrics

ELAPSED = "\0elapsed_s"
"""The name of the column of times, which no metric has."""
_NUMBERS = frozenset({int, float, bool})
_Shape = TypeVar("_Shape")


class Column(NamedTuple):
    """One metric's values in some reports of one attempt."""

    attempt: int
    metric: str
    reports: Sequence[int]
    values: Sequence[float] | None
    """None for the reports at which the metric was NaN or infinite."""


class _Row(msgspec.Struct, Generic[_Shape], gc=False):
    """The part of a `Row` that a plot needs."""

    attempt: int
    report: int
    metrics: _Shape


class _Time(_Row[float], gc=False):
    metrics: float = msgspec.field(name="elapsed_s")


_ANY_SHAPE = msgspec.json.Decoder(_Row[Metrics])
_TIME = msgspec.json.Decoder(_Time)


def columns(block: bytes) -> list[Column]:
    """Parse a block of whole lines. A line that a crash left torn is skipped."""
    with suppress(msgspec.DecodeError, ValueError):
        return list(_of_one_shape(block))
    return [
        column
        for attempt, reports, metrics in _by_attempt(_readable_rows(block, _ANY_SHAPE))
        for column in _of_any_shape(attempt, reports, metrics)
    ]


def times(block: bytes) -> list[Column]:
    """How long the user's code had run at each report."""
    return [
        Column(attempt, ELAPSED, reports, seconds)
        for attempt, reports, seconds in _by_attempt(_readable_rows(block, _TIME))
    ]


def _of_one_shape(block: bytes) -> Iterator[Column]:
    """This fast path raises unless every row has the first one's metrics and types."""
    first = _ANY_SHAPE.decode(block[: block.index(b"\n")]).metrics
    numeric = tuple(name for name, value in first.items() if type(value) in _NUMBERS)
    decoder = _decoder(numeric, tuple(name for name in first if name not in numeric))
    for attempt, reports, metrics in _by_attempt(decoder.decode_lines(block)):
        for at, name in enumerate(numeric):
            yield Column(attempt, name, reports, list(map(attrgetter(f"_{at}"), metrics)))


@lru_cache(maxsize=64)
def _decoder(numeric: tuple[str, ...], text: tuple[str, ...]) -> msgspec.json.Decoder[_Row[Any]]:
    fields = [
        (f"_{at}", float if at < len(numeric) else str | None, msgspec.field(name=name))
        for at, name in enumerate(numeric + text)
    ]
    shape = msgspec.defstruct("Shape", fields, gc=False, forbid_unknown_fields=True)
    return msgspec.json.Decoder(_Row[shape])  # type: ignore[valid-type]


def _readable_rows(block: bytes, decoder: msgspec.json.Decoder[Any]) -> list[_Row[Any]]:
    with suppress(msgspec.DecodeError, ValueError):
        return decoder.decode_lines(block)
    rows = []
    for line in block.splitlines():
        with suppress(msgspec.DecodeError, ValueError):
            rows.append(decoder.decode(line))
    return rows


def _by_attempt(rows: list[_Row[_Shape]]) -> Iterator[tuple[int, Sequence[int], list[_Shape]]]:
    if rows and rows[0].attempt == rows[-1].attempt:
        groups = [rows]
    else:
        groups = [list(group) for _, group in groupby(rows, attrgetter("attempt"))]
    for group in groups:
        span = range(group[0].report, group[-1].report + 1)
        reports = span if len(span) == len(group) else [row.report for row in group]
        yield group[0].attempt, reports, [row.metrics for row in group]


def _of_any_shape(
    attempt: int, reports: Sequence[int], metrics: list[Metrics], prefix: str = ""
) -> Iterator[Column]:
    for name in dict.fromkeys(chain.from_iterable(metrics)):
        values: list[Any] = [found.get(name) for found in metrics]
        types = list(map(type, values))
        if list in types:  # A tensor of shape (1,) counts as its number.
            values = [v[0] if type(v) is list and len(v) == 1 else v for v in values]
            types = list(map(type, values))
        if any(plain := list(map(_NUMBERS.__contains__, types))):
            at = list(compress(reports, plain))
            yield Column(attempt, prefix + name, at, list(compress(values, plain)))
        if dict not in types:
            continue
        dicts = {at: v for at, v in zip(reports, values, strict=True) if type(v) is dict}
        if odd := [at for at, value in dicts.items() if _is_not_finite(value)]:
            yield Column(attempt, prefix + name, odd, None)
        yield from _of_any_shape(attempt, list(dicts), list(dicts.values()), f"{prefix}{name}/")


def _is_not_finite(value: Metrics) -> bool:
    return len(value) == 1 and "$float" in value
