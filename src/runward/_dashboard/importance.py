"""How much a parameter has to do with the results of a sweep's trials."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import Any

from runward._dashboard.cells import is_blank

MAX_RANGES = 8
TRIALS_PER_RANGE = 5


def importance(values: Sequence[Any], results: Sequence[float]) -> float:
    """The share of the variance in the trials' ranks that the parameter explains, up to 1.

    This is the statistic epsilon squared. It finds an optimum in mid-range, which a correlation
    misses, and is near 0 for an idle parameter however many values that has.
    """
    ranks = _ranks(results)
    groups: dict[Hashable, list[float]] = defaultdict(list)
    for group, rank in zip(_groups(values), ranks, strict=True):
        groups[group].append(rank)
    if len(groups) == len(ranks) or not (total := _squares(ranks)):
        return 0.0
    unexplained = sum(map(_squares, groups.values()))
    return 1 - (unexplained / (len(ranks) - len(groups))) / (total / (len(ranks) - 1))


def _groups(values: Sequence[Any]) -> Sequence[Hashable]:
    """Many numbers fall into ranges with equally many trials. Any other value is its own group."""
    ranges = max(2, min(MAX_RANGES, len(values) // TRIALS_PER_RANGE))
    are_numbers = all(isinstance(value, int | float) and not is_blank(value) for value in values)
    if are_numbers and len(set(values)) > ranges:
        return [rank * ranges // len(values) for rank in _ranks(values)]
    return list(map(repr, values))


def _ranks(values: Sequence[float]) -> list[float]:
    """Equal values share the mean of their ranks."""
    places: dict[float, list[int]] = defaultdict(list)
    for place, value in enumerate(sorted(values)):
        places[value].append(place)
    rank_of = {value: fmean(own) for value, own in places.items()}
    return [rank_of[value] for value in values]


def _squares(values: Sequence[float]) -> float:
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values)
