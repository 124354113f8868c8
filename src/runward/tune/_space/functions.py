"""The functions that users write a space with. Each checks its arguments at once."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

from runward._model.errors import UsageError
from runward.tune._space.domains import (
    Choice,
    Domain,
    Float,
    Grid,
    Integer,
    Normal,
    SampleFrom,
    listed,
    quantise,
)


def grid_search(values: Iterable[Any]) -> Domain:
    """Try every one of `values`, with every combination of the other grids."""
    return Grid(listed("grid_search", values), {})


def choice(categories: Iterable[Any]) -> Domain:
    """One of `categories`, each as likely as the others."""
    return Choice(listed("choice", categories))


def uniform(lower: float, upper: float) -> Domain:
    """A float between `lower` and `upper`."""
    return _floats("uniform", lower, upper)


def quniform(lower: float, upper: float, q: float) -> Domain:
    """A multiple of `q` from `lower` to `upper`, both included."""
    return _floats("quniform", lower, upper, q)


def loguniform(lower: float, upper: float, base: None = None) -> Domain:
    """A float between `lower` and `upper`, with each order of magnitude as likely as the next."""
    _refuse_base("loguniform", base)
    return _floats("loguniform", lower, upper, log=True)


def qloguniform(lower: float, upper: float, q: float, base: None = None) -> Domain:
    """As `loguniform`, rounded to a multiple of `q`."""
    _refuse_base("qloguniform", base)
    return _floats("qloguniform", lower, upper, q, log=True)


def randint(lower: int, upper: int) -> Domain:
    """An integer from `lower` up to, but not including, `upper`."""
    return _integers("randint", lower, upper)


def qrandint(lower: int, upper: int, q: int = 1) -> Domain:
    """A multiple of `q` from `lower` to `upper`. `upper` is included unless `q` is 1."""
    return _integers("qrandint", lower, upper, q)


def lograndint(lower: int, upper: int, base: None = None) -> Domain:
    """As `randint`, with each order of magnitude as likely as the next."""
    _refuse_base("lograndint", base)
    return _integers("lograndint", lower, upper, log=True)


def qlograndint(lower: int, upper: int, q: int, base: None = None) -> Domain:
    """As `qrandint`, with each order of magnitude as likely as the next."""
    _refuse_base("qlograndint", base)
    return _integers("qlograndint", lower, upper, q, log=True)


def randn(mean: float = 0.0, sd: float = 1.0) -> Domain:
    """A float from a normal distribution."""
    return _normal("randn", mean, sd)


def qrandn(mean: float, sd: float, q: float) -> Domain:
    """As `randn`, rounded to a multiple of `q`."""
    return _normal("qrandn", mean, sd, q)


def sample_from(func: Callable[..., Any]) -> Domain:
    """What `func(config)` or `func()` returns. It may read any of the config's other values."""
    if not callable(func):
        raise UsageError(f"sample_from needs a function, not {func!r}")
    if _accepts(func, {}):
        return SampleFrom(func, takes_config=True)
    if _accepts(func):
        return SampleFrom(func, takes_config=False)
    raise UsageError("sample_from needs a function that takes the config, or no arguments")


def _accepts(func: Callable[..., Any], *arguments: Any) -> bool:
    try:
        inspect.signature(func).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # some built-ins, such as `time.time`, don't say
        return not arguments
    return True


def _floats(
    function: str, lower: float, upper: float, q: float | None = None, *, log: bool = False
) -> Float:
    _check_bounds(function, lower, upper, log)
    lower, upper = float(lower), float(upper)
    if q is None:
        return Float(lower, upper, log)
    q = _step(function, q)
    first = quantise(_count(lower, q, math.ceil) * q, q)
    last = quantise(_count(upper, q, math.floor) * q, q)
    if first > last:
        raise UsageError(f"{function} has no multiple of q={q} from {lower} to {upper}")
    return Float(max(first, lower), min(last, upper), log, q)


def _integers(function: str, lower: int, upper: int, q: int = 1, *, log: bool = False) -> Integer:
    _check_bounds(function, lower, upper, log)
    _step(function, q)
    for name, value in (("lower", lower), ("upper", upper), ("q", q)):
        if value != int(value):
            raise UsageError(f"{function} needs a whole number for {name}, not {value!r}")
    lower, upper, q = int(lower), int(upper), int(q)
    if q == 1:
        if lower == upper:
            raise UsageError(f"{function}({lower}, {upper}) is empty: upper is not included")
        return Integer(lower, upper - 1, log)
    first, last = lower + -lower % q, upper - upper % q
    if first > last:
        raise UsageError(f"{function} has no multiple of q={q} from {lower} to {upper}")
    return Integer(first, last, log, q)


def _normal(function: str, mean: float, sd: float, q: float | None = None) -> Normal:
    _check_finite(function, mean=mean, sd=sd)
    if sd < 0:
        raise UsageError(f"{function} needs sd to be 0 or more, not {sd}")
    return Normal(float(mean), float(sd), None if q is None else _step(function, q))


def _check_finite(function: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise UsageError(f"{function} needs a finite number for {name}, not {value!r}")


def _check_bounds(function: str, lower: float, upper: float, log: bool) -> None:
    _check_finite(function, lower=lower, upper=upper)
    if lower > upper:
        raise UsageError(f"{function} has lower={lower} above upper={upper}")
    if log and lower <= 0:
        raise UsageError(
            f"{function} needs lower to be above 0, not {lower}. "
            "Give the bounds themselves, not their logarithms"
        )


def _step(function: str, q: float) -> float:
    _check_finite(function, q=q)
    if q <= 0:
        raise UsageError(f"{function} needs q to be above 0, not {q}")
    return float(q)


def _refuse_base(function: str, base: object) -> None:
    if base is not None:
        raise UsageError(f"{function} has no `base`: all give the same values. Leave it out")


def _count(bound: float, q: float, inwards: Callable[[float], int]) -> int:
    """Return how often `q` goes into `bound`, allowing for 0.3 / 0.1 being just under 3."""
    ratio = bound / q
    return round(ratio) if math.isclose(ratio, round(ratio), rel_tol=1e-12) else inwards(ratio)
