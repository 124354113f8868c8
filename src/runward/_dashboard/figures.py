"""Plots as plain data, which `static/plots.js` draws."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import msgspec


class Trace(msgspec.Struct, omit_defaults=True):
    """A line or a set of dots. Its role chooses how it is drawn."""

    role: Literal[
        "kept",
        "lost",
        "validation",
        "trial",
        "best",
        "dot",
        "best-dot",
        "failed-dot",
        "front",
        "stage",
        "run",
        "unsmoothed",
    ]
    x: list[float]
    y: list[float]
    trials: list[str] = []
    """The trial of each point, or one that all the points belong to."""
    colour: int | None = None
    """In a comparison, the run's place among those that were picked."""


class Mark(msgspec.Struct, omit_defaults=True):
    """One or more events at one place on the x axis."""

    role: Literal["restart", "clone", "not-finite", "failed"]
    x: float
    count: int = 1


class Plot(msgspec.Struct, omit_defaults=True):
    title: str
    traces: list[Trace]
    marks: list[Mark] = []
    along: str = "report"
    """What a curve's x axis counts."""
    parameter: str | None = None
    """What is along the x axis of a plot that has a dot for each trial."""
    log_x: bool = False
    labels: list[str] = []
    """For a parameter that is no number: the values at x = 0, 1, 2 and so on."""


class Plots(msgspec.Struct):
    plots: list[Plot]
    note: str = ""


def trace_of(role: Any, points: Iterable[tuple[float, float]], trials: Sequence[str] = ()) -> Trace:
    """True and false are drawn as 1 and 0."""
    finite = [point for point in points if math.isfinite(point[1])]
    return Trace(role, [x for x, _ in finite], [float(y) for _, y in finite], list(trials))
