"""Times and sizes as people type them. Where schedulers would disagree, we ask and don't guess."""

import math
import re
from fractions import Fraction

from runward._model.errors import UsageError

_NUMBER = r"(?:\d+(?:\.\d+)?|\.\d+)"
_TERM = re.compile(rf"({_NUMBER}) *([a-z]+)(?:, | and )? *")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+)(?::([0-5]?\d))?(?::([0-5]?\d))?")
_SIZE = re.compile(rf"({_NUMBER}) *([kmgt])(?:i?b|i)?")

_SECONDS = {
    word: seconds
    for words, seconds in (
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86_400),
        ("w week weeks", 604_800),
    )
    for word in words.split()
}


def parse_duration_s(text: str) -> int:
    """'90m', '1h30m', '1.5 hours', '12:00:00' or '1-12:00:00', rounded up to whole seconds."""
    typed = _tidy(text)
    if _is_bare(typed):
        raise UsageError(
            f"the time {text!r} has no unit, and means minutes to Slurm but seconds to PBS:"
            f" write {typed}s, {typed}m or {typed}h"
        )
    if pair := re.fullmatch(r"(\d+):(\d+)", typed):
        large, small = map(int, pair.groups())
        raise UsageError(
            f"the time {text!r} means minutes and seconds to Slurm but hours and minutes to LSF:"
            f" write {large}m{small}s or {large}h{small}m"
        )
    seconds = _read_clock(typed) or _read_terms(typed)
    if not seconds:
        raise UsageError(f"{text!r} is not a time above zero, such as 90m, 1h30m or 1-12:00:00")
    return seconds


def parse_size_mb(text: str) -> int:
    """'512M', '4G', '4 GiB' or '1.5TB', rounded up. As to schedulers, a G is 1024 M."""
    typed = _tidy(text)
    if _is_bare(typed):
        raise UsageError(
            f"the size {text!r} has no unit, and means megabytes to Slurm but bytes to PBS:"
            f" write {typed}M or {typed}G"
        )
    size = _SIZE.fullmatch(typed)
    if not size or not Fraction(size[1]):
        raise UsageError(f"{text!r} is not a size above zero, such as 512M or 4G")
    return math.ceil(Fraction(size[1]) * Fraction(1024) ** ("kmgt".index(size[2]) - 1))


def clock(seconds: int) -> str:
    """'36:00:00'."""
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def _tidy(text: str) -> str:
    return " ".join(text.lower().split())


def _is_bare(typed: str) -> bool:
    """A number that lacks only its unit."""
    return bool(re.fullmatch(_NUMBER, typed) and Fraction(typed))


def _read_clock(typed: str) -> int | None:
    if not (match := _CLOCK.fullmatch(typed)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _read_terms(typed: str) -> int | None:
    terms = _TERM.findall(typed)
    if _TERM.sub("", typed) or any(unit not in _SECONDS for _, unit in terms):
        return None
    if len({_SECONDS[unit] for _, unit in terms}) < len(terms):  # "1m30m" is a slip.
        return None
    return math.ceil(sum(Fraction(number) * _SECONDS[unit] for number, unit in terms))
