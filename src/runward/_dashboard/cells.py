"""The values in a table's column: how they are sorted, and how they are told apart."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

FEWEST_DIGITS, MOST_DIGITS = 4, 12
_Row = TypeVar("_Row")


def sorted_by(rows: Sequence[_Row], cell: Callable[[_Row], Any], order: str) -> list[_Row]:
    """Whichever the order, rows with no value or with NaN come last."""
    valued = [row for row in rows if not is_blank(cell(row))]
    valued.sort(key=lambda row: sort_key(cell(row)), reverse=order == "desc")
    return valued + [row for row in rows if is_blank(cell(row))]


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def sort_key(value: Any) -> tuple[bool, Any]:
    """Numbers by size, and then the rest as text."""
    return (False, value) if isinstance(value, int | float) else (True, str(value))


def digits_for(values: Iterable[Any]) -> int:
    """The fewest significant digits with which numbers that differ look different."""
    floats = {value for value in values if isinstance(value, float) and not math.isnan(value)}
    for digits in range(FEWEST_DIGITS, MOST_DIGITS):
        if len({spelled(value, digits) for value in floats}) == len(floats):
            return digits
    return MOST_DIGITS


def spelled(value: Any, digits: int) -> str:
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)
