"""The named numbers in one line of a program's output."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from runward._values.metrics import flatten

MAX_LINE_CHARS = 8192
"""The rest of a longer line is not searched."""

_NUMBER = r"""
    [-+]? (?: \d{1,3}(?:,\d{3})+(?:\.\d+)? | (?:\d+(?:\.\d+)? | \.\d+)(?:e[-+]?\d+)?
            | nan | inf(?:inity)? )
"""
_PAIR = re.compile(
    rf"""
    (?<![\w/@]) (?P<name> [^\W\d] (?:[\w/@.-]{{0,80}}\w)? (?:\([\w%@.]{{1,12}}\))? ) ['"]?
    (?: (?P<sign> \s{{0,40}} [=:│┃] \s{{0,80}} ) | \s{{1,40}} )
    (?: (?:tensor|array|np\.\w+|Array) \( )? [\['"]?
    (?P<value> (?> {_NUMBER} ) ) (?P<unit> ms|s )?
    (?! \w | [.,:]\d | [.-][^\W\d] )  # A file's name, a version, a time or a decimal comma.
    (?P<total> \s?/\s?\d )?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_QUALIFIER = re.compile(
    r"""
    (?:\b(?: train(?:ing)? | val(?:id(?:ation)?)? | eval | test | dev | best | top | min | max
           | lowest | highest | prev(?:ious)? | last | avg | average | mean | running | ema
           | total )\]?:?[ ]{1,2})+ \Z
    """,
    re.VERBOSE | re.IGNORECASE,
)
_BEST = re.compile(r"\bbest\b(?!.*\d\.\d)", re.IGNORECASE)
"""A line that recalls the best value gives that first. Later numbers may be new ones."""
_TWO_CELLS = re.compile(r"\s*\|([^|]+)\|([^|]+)\|\s*")
_COUNTERS = ("epoch", "step", "global_step", "iteration", "iter")


class Pair(NamedTuple):
    name: str
    value: float
    is_certain: bool
    """The line leaves no doubt that the word names the number, as "took 3 tries" would."""


def pairs_in(line: str) -> list[Pair]:
    """A word such as "val" or "best" before a name is part of it: "val loss" is not "loss"."""
    line = line[:MAX_LINE_CHARS]
    if cells := _TWO_CELLS.fullmatch(line):
        line = f"{cells[1].strip()}: {cells[2].strip()}"
    start, end = line.find("{"), line.rfind("}") + 1
    if 0 <= start < end and (data := _parsed(line[start:end])):
        numbers = ((name, as_number(value)) for name, value in flatten(data).items())
        prefix = _prefix(line[:start])
        found = [Pair(prefix + name, value, True) for name, value in numbers if value is not None]
        return [*_in_text(line[:start]), *found]
    return list(_in_text(line))


def is_counter(name: str) -> bool:
    return name.lower() in _COUNTERS


def as_number(value: Any) -> float | None:
    """Transformers prints its numbers as strings."""
    if isinstance(value, str):
        with suppress(ValueError):
            text = value.replace(",", "")
            return int(text) if text.lstrip("+-").isdecimal() else float(text)
    return value if type(value) in (int, float) else None


def _parsed(text: str) -> dict[str, Any] | None:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            data = parse(text)
            return data if isinstance(data, dict) and text.count("{") < 100 else None
    return None


def _in_text(line: str) -> Iterator[Pair]:
    for match in _PAIR.finditer(line):
        name, value = match["name"], as_number(match["value"])
        if value is None or (match["total"] and not is_counter(name)):
            continue
        before = line[: match.start()]
        if is_counter(name) and not _BEST.search(before):
            yield Pair(name, value, True)
        else:
            qualifier = _QUALIFIER.search(before, max(0, len(before) - 40))
            words = re.findall(r"\w+", qualifier[0]) if qualifier else []
            prefix = _prefix(before[: qualifier.start()] if qualifier else before)
            yield Pair(prefix + " ".join([*words, name]), value, bool(match["sign"]))


def _prefix(before: str) -> str:
    best = _BEST.search(before, max(0, len(before) - 80))
    return f"{best[0]} " if best else ""
