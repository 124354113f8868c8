"""Search spaces: the domains that users write, and how a config is drawn from them.

`parse` turns a space into a tree of domains that leaves the constants out. Each node knows how many
grid cells it spans, so any cell can be drawn without listing the others. Drawing has two steps,
because a `sample_from` function may read any other value: `draw` makes every random choice and
leaves a `_Call` for each function, and `_settle` calls them, in the order that their reads demand.
"""

import copy
import dataclasses
import inspect
import math
import numbers
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runward._core.errors import UsageError

MAX_NESTING = 32
"""How many containers, choices and grids may enclose a value."""


class Domain:
    """The values that a parameter may take."""

    cells = 1
    """How many combinations its grids have."""

    def sample(
        self,
        config: Mapping[str, Any] | None = None,
        size: int = 1,
        random_state: int | None = None,
    ) -> Any:
        """One random value, or a list of `size`. `config` is for `sample_from` to read."""
        # Going through the global generator makes this repeatable inside `sample_from`.
        seed = random.getrandbits(64) if random_state is None else as_seed(random_state)
        rng = random.Random(seed)
        tree = parse(self) or self
        values = [pick(tree, rng, rng.randrange(tree.cells), config) for _ in range(size)]
        return values[0] if size == 1 else values

    def draw(self, drawing: "_Drawing", cell: int, name: str) -> Any:
        raise NotImplementedError

    def walk(self, name: str = "") -> Iterator[tuple[str, "Domain"]]:
        """This domain and all those within it, each with its name."""
        yield name, self


@dataclass(frozen=True)
class Float(Domain):
    lower: float
    upper: float
    log: bool = False
    q: float | None = None

    def draw(self, drawing: "_Drawing", cell: int, name: str) -> float:
        if self.log:
            return self.snap(_log_uniform(drawing.rng, self.lower, self.upper))
        return self.snap(drawing.rng.uniform(self.lower, self.upper))

    def snap(self, value: float) -> float:
        """The nearest value in the domain."""
        return min(max(_quantise(value, self.q), self.lower), self.upper)


@dataclass(frozen=True)
class Integer(Domain):
    """Both bounds are included, and are multiples of `q`."""

    lower: int
    upper: int
    log: bool = False
    q: int = 1

    def draw(self, drawing: "_Drawing", cell: int, name: str) -> int:
        first, last = self.lower // self.q, self.upper // self.q
        if self.log:
            return self.snap(int(_log_uniform(drawing.rng, first, last + 1)) * self.q)
        return drawing.rng.randint(first, last) * self.q

    def snap(self, value: int) -> int:
        """The nearest value in the domain."""
        return min(max((value + self.q // 2) // self.q * self.q, self.lower), self.upper)


@dataclass(frozen=True)
class Normal(Domain):
    mean: float
    sd: float
    q: float | None = None

    def draw(self, drawing: "_Drawing", cell: int, name: str) -> float:
        return _quantise(drawing.rng.normalvariate(self.mean, self.sd), self.q)


@dataclass(frozen=True)
class Function(Domain):
    func: Callable[..., Any]
    takes_config: bool

    def draw(self, drawing: "_Drawing", cell: int, name: str) -> "_Call":
        return _Call(self, drawing, name)


@dataclass(eq=False)
class Options(Domain):
    values: Sequence[Any]
    parts: Mapping[int, Domain] = dataclasses.field(default_factory=dict, repr=False)
    """The values that are spaces themselves, by position. `parse` fills this in."""

    def walk(self, name: str = "") -> Iterator[tuple[str, Domain]]:
        yield name, self
        for part in self.parts.values():
            yield from part.walk(name)

    def _option(self, position: int, drawing: "_Drawing", cell: int, name: str) -> Any:
        part = self.parts.get(position)
        return self.values[position] if part is None else part.draw(drawing, cell, name)


class Choice(Options):
    def draw(self, drawing: "_Drawing", cell: int, name: str) -> Any:
        return self._option(drawing.rng.randrange(len(self.values)), drawing, 0, name)


class Grid(Options):
    def __init__(self, values: Sequence[Any], parts: Mapping[int, Domain]) -> None:
        super().__init__(values, parts)
        self.cells = len(values) + sum(part.cells - 1 for part in parts.values())

    def draw(self, drawing: "_Drawing", cell: int, name: str) -> Any:
        # A value takes one cell, unless it has grids of its own.
        for position, part in self.parts.items():
            if cell < position:
                break
            if cell < position + part.cells:
                return self._option(position, drawing, cell - position, name)
            cell -= part.cells - 1
        return self.values[cell]


class Nest(Domain):
    """A dict, list, tuple or dataclass with domains in it."""

    def __init__(self, container: Any, parts: Mapping[Any, Domain]) -> None:
        self.container = container
        self.parts = parts
        self.cells = math.prod(part.cells for part in parts.values())

    def draw(self, drawing: "_Drawing", cell: int, name: str) -> "_Draft":
        drawn = {}
        for key, part in self.parts.items():
            cell, own = divmod(cell, part.cells)
            drawn[key] = part.draw(drawing, own, join(name, key))
        return _Draft(self.container, drawn)

    def walk(self, name: str = "") -> Iterator[tuple[str, Domain]]:
        yield name, self
        for key, part in self.parts.items():
            yield from part.walk(join(name, key))


def grid_search(values: Iterable[Any]) -> Domain:
    """Try every one of `values`, with every combination of the other grids."""
    return Grid(_listed("grid_search", values), {})


def choice(categories: Iterable[Any]) -> Domain:
    """One of `categories`, each as likely as the others."""
    return Choice(_listed("choice", categories))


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
        return Function(func, takes_config=True)
    if _accepts(func):
        return Function(func, takes_config=False)
    raise UsageError("sample_from needs a function that takes the config, or no arguments")


def _accepts(func: Callable[..., Any], *arguments: Any) -> bool:
    try:
        inspect.signature(func).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # some built-ins, such as `time.time`, don't say
        return not arguments
    return True


def _listed(function: str, values: Iterable[Any]) -> Sequence[Any]:
    if isinstance(values, set | frozenset):
        raise UsageError(f"{function} needs a list: a set's order changes. Use sorted(...)")
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise UsageError(f"{function} needs a list of values, not {values!r}")
    if getattr(values, "ndim", None) == 1 and hasattr(values, "tolist"):
        values = values.tolist()  # plain numbers, in place of numpy's
    listed = values if isinstance(values, range) else list(values)
    if not listed:
        raise UsageError(f"{function} needs at least one value")
    return listed


def _floats(
    function: str, lower: float, upper: float, q: float | None = None, *, log: bool = False
) -> Float:
    _check_bounds(function, lower, upper, log)
    lower, upper = float(lower), float(upper)
    if q is None:
        return Float(lower, upper, log)
    q = _step(function, q)
    first = _quantise(_count(lower, q, math.ceil) * q, q)
    last = _quantise(_count(upper, q, math.floor) * q, q)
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
    """How many times `q` goes into `bound`, though 0.3 / 0.1 is a little under 3."""
    ratio = bound / q
    return round(ratio) if math.isclose(ratio, round(ratio), rel_tol=1e-12) else inwards(ratio)


def _quantise(value: float, q: float | None) -> float:
    # A float has 15 sound digits. The rest are what turns 3 * 0.1 into 0.30000000000000004.
    return value if q is None else float(f"{round(value / q) * q:.15g}")


def _log_uniform(rng: random.Random, lower: float, upper: float) -> float:
    return math.exp(rng.uniform(math.log(lower), math.log(upper)))


def as_seed(value: object, argument: str = "random_state") -> int:
    if not isinstance(value, numbers.Integral):
        raise UsageError(f"{argument} must be an integer seed, not a {type(value).__name__}")
    return int(value)


def join(name: str, key: object) -> str:
    """A nested value's name, such as "optimizer/lr"."""
    return f"{name}/{key}" if name else str(key)


def contents(value: Any) -> Mapping[Any, Any]:
    """What a container holds, by key, position or field. Empty for any other value."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Domain):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    return {}


def rebuild(container: Any, changes: Mapping[Any, Any]) -> Any:
    """A copy of a container, of the same type, with some of its contents replaced."""
    if isinstance(container, tuple):
        items = [changes.get(position, item) for position, item in enumerate(container)]
        return getattr(container, "_make", type(container))(items)
    if not isinstance(container, dict | list):
        return dataclasses.replace(container, **changes)
    rebuilt = copy.copy(container)
    for key, value in changes.items():
        rebuilt[key] = value
    return rebuilt


def parse(value: Any, name: str = "", depth: int = 0) -> Domain | None:
    """The tree of the domains in `value`, or None if it is a constant."""
    if depth > MAX_NESTING:
        raise UsageError(
            f"{name.partition('/')[0]!r} in the search space is nested more than {MAX_NESTING} "
            "deep, or holds itself. Hand such data over with `tune.with_parameters`"
        )
    if isinstance(value, dict) and value.keys() == {"grid_search"}:  # Ray's other spelling
        value = grid_search(value["grid_search"])
    if isinstance(value, Options):
        values = () if isinstance(value.values, range) else value.values
        parts = _parse_each(contents(values), name, depth)
        if isinstance(value, Grid):
            return Grid(value.values, parts)
        for part in parts.values():
            _refuse_grids(part, name, "choice")
        return Choice(value.values, parts)
    if isinstance(value, Domain):
        return value
    if isinstance(value, _View):
        return _Viewed(value._draft)
    parts = _parse_each(contents(value), name, depth)
    return Nest(value, parts) if parts else None


def _parse_each(items: Mapping[Any, Any], name: str, depth: int) -> dict[Any, Domain]:
    parsed = {key: parse(item, join(name, key), depth + 1) for key, item in items.items()}
    return {key: part for key, part in parsed.items() if part is not None}


def _refuse_grids(domain: Domain, name: str, outer: str) -> None:
    if domain.cells > 1:
        raise UsageError(
            f"{name!r} has a grid_search inside a {outer}, which would leave the number of trials "
            "to chance. Use grid_search for both, or choice for the inner one"
        )


def parse_space(space: dict[str, Any]) -> Nest:
    """The tree of a whole search space, even one that has only constants."""
    return Nest(space, _parse_each(space, "", 0))


def pin(space: Any, point: Mapping[Any, Any], name: str = "") -> Any:
    """`space` with the values that `point` gives, in nested dicts or under names like "a/b"."""
    for key, value in point.items():
        items = contents(space)
        if key not in items and isinstance(key, str) and "/" in key:
            key, _, rest = key.partition("/")
            value = {rest: value}
        if key not in items and isinstance(key, str) and key.isdecimal():
            key = int(key)
        if key not in items:
            raise UsageError(
                f"points_to_evaluate sets {join(name, key)!r}, which is not in the search space"
            )
        if isinstance(value, dict) and contents(items[key]):
            value = pin(items[key], value, join(name, key))
        space = rebuild(space, {key: value})
    return space


def as_points(points: Iterable[Mapping[str, Any]] | None) -> list[Mapping[str, Any]]:
    listed = list(points or ())
    if not all(isinstance(point, Mapping) for point in listed):
        raise UsageError("points_to_evaluate must be a list of dicts, each a config or part of one")
    return listed


def pick(
    domain: Domain, rng: random.Random, cell: int, config: Mapping[str, Any] | None = None
) -> Any:
    """The value in one cell of a tree. Functions read that value, unless given a `config`."""
    drawing = _Drawing(rng)
    drawn = domain.draw(drawing, cell, "")
    if config is not None:
        drawing.config = _Draft(dict(config), {})
    elif isinstance(drawn, _Draft):
        drawing.config = drawn
    return _settle(drawn)


@dataclass
class _Draft:
    """A container whose domains have been drawn, though their functions may not have run."""

    container: Any
    drawn: Mapping[Any, Any]


@dataclass
class _Drawing:
    """What the domains share while one config is drawn."""

    rng: random.Random
    config: _Draft = dataclasses.field(default_factory=lambda: _Draft({}, {}))
    calling: list["_Call"] = dataclasses.field(default_factory=list)
    results: dict["_Call", Any] = dataclasses.field(default_factory=dict)


@dataclass(eq=False)
class _Call:
    """A `sample_from` function, which runs when its value is first needed."""

    function: Function
    drawing: _Drawing
    name: str

    def result(self) -> Any:
        calling, results = self.drawing.calling, self.drawing.results
        if self in calling:
            cycle = " -> ".join(call.name for call in [*calling[calling.index(self) :], self])
            raise UsageError(f"sample_from values depend on each other in a cycle: {cycle}")
        if self not in results:
            calling.append(self)
            try:
                results[self] = self._run()
            finally:
                calling.pop()
        return results[self]

    def _run(self) -> Any:
        arguments = [_Spec(self.drawing.config)] if self.function.takes_config else []
        value = self.function.func(*arguments)
        # The function may return domains, or parts of the config that it was shown.
        domain = parse(value, self.name)
        if domain is None:
            return value
        _refuse_grids(domain, self.name, "sample_from")
        return _settle(domain.draw(self.drawing, 0, self.name))


def _settle(value: Any) -> Any:
    if isinstance(value, _Call):
        return value.result()
    if isinstance(value, _Draft):
        return rebuild(value.container, {key: _settle(item) for key, item in value.drawn.items()})
    return value


def _has_calls(value: Any) -> bool:
    if isinstance(value, _Draft):
        return any(_has_calls(item) for item in value.drawn.values())
    return isinstance(value, _Call)


class _View:
    """A container as a function sees it, when other functions' values are among its contents.

    Settling all of it at once could call a function that is waiting for the one that reads.
    """

    def __init__(self, draft: _Draft) -> None:
        self._draft = draft
        self._items = {**contents(draft.container), **draft.drawn}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._items:
            raise AttributeError(f"the config has no {name!r} here")
        value = self._read(name)
        return _DictView(_Draft(value, {})) if type(value) is dict else value

    def __len__(self) -> int:
        return len(self._items)

    def _read(self, key: Any) -> Any:
        value = self._items[key]
        if not isinstance(value, _Draft) or not _has_calls(value):
            return _settle(value)
        if isinstance(value.container, dict):
            return _DictView(value)
        return _ListView(value) if isinstance(value.container, list | tuple) else _View(value)


class _ListView(_View, Sequence[Any]):
    def __getitem__(self, index: Any) -> Any:
        found = range(len(self))[index]
        return [self._read(i) for i in found] if isinstance(found, range) else self._read(found)


class _DictView(_View, Mapping[Any, Any]):
    def __getitem__(self, key: Any) -> Any:
        return self._read(key)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __contains__(self, key: object) -> bool:
        return key in self._items


class _Spec(_DictView):
    """The whole config, which older functions reach as `spec.config` or `spec["config"]`."""

    @property
    def config(self) -> _DictView:
        return _DictView(self._draft)

    def __getitem__(self, key: Any) -> Any:
        return self.config if key == "config" and key not in self else self._read(key)


@dataclass
class _Viewed(Domain):
    """A view that a function returned, to be replaced by what it shows."""

    draft: _Draft

    def draw(self, drawing: _Drawing, cell: int, name: str) -> _Draft:
        return self.draft
