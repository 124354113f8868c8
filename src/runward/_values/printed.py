"""The named numbers in one line of a program's output."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from runward._model.reports import COUNTERS
from runward._values.metrics import flatten

MAX_LINE_CHARS = 8192
"""The rest of a longer line is not searched."""

_NUMBER = r"""
    [-+]? (?: \d{1,3}(?:,\d{3})+(?:\.\d+)? | (?:\d+(?:\.\d+|\.(?=e))? | \.\d+)(?:e[-+]?\d+)?
            | nan | inf(?:inity)? )
"""
_PAIR = re.compile(
    rf"""
    (?<![\w/@]) (?P<name> [^\W\d] (?:[\w/@.-]{{0,80}}\w)? (?:\([\w%@.]{{1,12}}\))? ) ['"]?
    (?: (?P<sign> \s{{0,40}} [=:│┃] \s{{0,80}} ) | \s{{1,40}} )
    (?: {_NUMBER} \s? (?:-+>|=>|→) \s? )?  # The value before a change.
    (?: (?:tensor|array|np\.\w+|Array) \( )? [\['"]?
    (?P<value> (?> {_NUMBER} ) ) (?P<unit> ms|s )?
    (?! \w | [.,:]\d | [.-][^\W\d] )  # A file's name, a version, a time or a decimal comma.
    (?P<total> \s?/\s?\d )?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_PHASES = r"train(?:ing)?|val(?:id(?:ation)?)?|eval|test|dev"
_PHASE = re.compile(rf"(?<![^\W_])(?:{_PHASES})(?![^\W_])", re.IGNORECASE)
_QUALIFIER = re.compile(
    rf"""
    (?:\b(?: {_PHASES} | best | top | min | max | lowest | highest | prev(?:ious)? | last | avg
           | average | mean | running | ema | total )\]?:?[ ]{{1,2}})+ \Z
    """,
    re.VERBOSE | re.IGNORECASE,
)
_BEST = re.compile(r"\bbest\b(?!\s?[=:]\s?-?(?:inf|nan|none|\d)|.*\d\.\d)", re.IGNORECASE)
"""A line that recalls the best value gives that first. Later numbers may be new ones."""
_TWO_CELLS = re.compile(r"\s*\|([^|]+)\|([^|]+)\|\s*")
_COUNTED = re.compile(r" (?:epoch|step|round|check|record|time|iteration)s\b(?!\s?[=:\d])")
"""As in "no better val_loss 5 epochs"."""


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
        return [*_in_text(line[:start]), *found, *_in_text(line[end:])]
    return list(_in_text(line))


def is_counter(name: str) -> bool:
    return name.lower() in COUNTERS


def as_number(value: Any) -> float | None:
    """Transformers prints its numbers as strings."""
    if isinstance(value, str):
        with suppress(ValueError):
            text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", value)
            return int(text) if text.lstrip("+-").isdecimal() else float(text)
    return value if type(value) in (int, float) else None


def _parsed(text: str) -> dict[str, Any] | None:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            data = parse(text)
            return data if isinstance(data, dict) and text.count("{") < 100 else None
    return None


def _in_text(line: str) -> Iterator[Pair]:
    """A phase holds for the names after it too, as in "val loss: 0.3 acc: 0.9"."""
    phase: list[str] = []
    for match in _PAIR.finditer(line):
        name, value, before = match["name"], as_number(match["value"]), line[: match.start()]
        if value is None or (match["total"] and not is_counter(name)):
            continue
        if is_counter(name) and not _BEST.search(before):
            yield Pair(name, value, True)
        elif match["sign"] or not _COUNTED.match(line, match.end()):
            qualifier = _QUALIFIER.search(before, max(0, len(before) - 40))
            words = re.findall(r"\w+", qualifier[0]) if qualifier else []
            prefix = _prefix(before[: qualifier.start()] if qualifier else before)
            if _PHASE.search(" ".join([*words, name])):
                phase = list(filter(_PHASE.fullmatch, words))
            else:
                words = phase + words
            yield Pair(prefix + " ".join([*words, name]), value, bool(match["sign"]))


def _prefix(before: str) -> str:
    best = _BEST.search(before, max(0, len(before) - 80))
    return f"{best[0]} " if best else ""
