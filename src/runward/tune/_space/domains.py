"""The values that parameters may take, and the tree of them that a space is parsed into.

The tree leaves the constants out. Each node knows how many grid cells it spans, so any cell can be
drawn without listing the others.
"""

import dataclasses
import math
import numbers
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from runward._model.errors import UsageError
from runward._values import omega
from runward.tune._space.containers import TAG, Leaf, contents, items_of, join
from runward.tune._space.drafts import (
    ConfigView,
    DeferredCall,
    Draft,
    DrawContext,
    LazyView,
    resolve,
)

MAX_NESTING = 32
"""How many containers, choices and grids may enclose a value."""

_LONG_RANGE = 1000


def _tag(name: str) -> str:
    return dataclasses.field(default=name, kw_only=True, repr=False)


class Domain(Leaf):
    """The values that a parameter may take.

    The domains that users write are dataclasses, whose fields have types that OmegaConf accepts.
    OmegaConf turns each into a config of its fields, and `as_domain` turns that back.
    """

    cells = 1
    """The number of combinations of the grids in this domain."""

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

    def draw(self, context: DrawContext, cell: int, name: str) -> Any:
        raise NotImplementedError

    def walk(self, name: str = "") -> Iterator[tuple[str, "Domain"]]:
        """This domain and all those within it, each with its name."""
        yield name, self


@dataclass(frozen=True)
class Float(Domain):
    """Floats between two bounds, on a linear or a log scale, and multiples of `q` if given."""

    lower: float
    upper: float
    log: bool = False
    q: float | None = None
    runward_domain: str = _tag("Float")

    def draw(self, context: DrawContext, cell: int, name: str) -> float:
        if self.log:
            return self.snap(_log_uniform(context.rng, self.lower, self.upper))
        return self.snap(context.rng.uniform(self.lower, self.upper))

    def snap(self, value: float) -> float:
        """The nearest value in the domain."""
        return min(max(quantise(value, self.q), self.lower), self.upper)


@dataclass(frozen=True)
class Integer(Domain):
    """The multiples of `q` between two bounds, which are included and are such multiples."""

    lower: int
    upper: int
    log: bool = False
    q: int = 1
    runward_domain: str = _tag("Integer")

    def draw(self, context: DrawContext, cell: int, name: str) -> int:
        first, last = self.lower // self.q, self.upper // self.q
        if self.log:
            return self.snap(int(_log_uniform(context.rng, first, last + 1)) * self.q)
        return context.rng.randint(first, last) * self.q

    def snap(self, value: int) -> int:
        """The nearest value in the domain."""
        return min(max((value + self.q // 2) // self.q * self.q, self.lower), self.upper)


@dataclass(frozen=True)
class Normal(Domain):
    """Floats from a normal distribution, rounded to multiples of `q` if given."""

    mean: float
    sd: float
    q: float | None = None
    runward_domain: str = _tag("Normal")

    def draw(self, context: DrawContext, cell: int, name: str) -> float:
        return quantise(context.rng.normalvariate(self.mean, self.sd), self.q)


@dataclass(frozen=True)
class SampleFrom(Domain):
    """The values that a function given to `tune.sample_from` returns."""

    func: Any
    takes_config: bool
    runward_domain: str = _tag("Function")

    def draw(self, context: DrawContext, cell: int, name: str) -> DeferredCall:
        return DeferredCall(partial(self._evaluate, context, name), context, name)

    def _evaluate(self, context: DrawContext, name: str) -> Any:
        value = self.func(ConfigView(context.config)) if self.takes_config else self.func()
        # The function may return domains, or parts of the config that it was shown.
        domain = parse(value, name)
        if domain is None:
            return value
        _refuse_grids(domain, name, "sample_from")
        return resolve(domain.draw(context, 0, name))


@dataclass(eq=False)
class Options(Domain):
    """The base of the domains that list their values."""

    values: Any
    """A list or a range."""
    parts: dict[int, Any] = dataclasses.field(default_factory=dict, repr=False)
    """The values that are spaces themselves, by position. `parse` fills this in."""

    def walk(self, name: str = "") -> Iterator[tuple[str, Domain]]:
        yield name, self
        for part in self.parts.values():
            yield from part.walk(name)

    def _option(self, position: int, context: DrawContext, cell: int, name: str) -> Any:
        part = self.parts.get(position)
        return self.values[position] if part is None else part.draw(context, cell, name)


@dataclass(eq=False)
class Choice(Options):
    """Listed values, of which each trial gets one at random."""

    runward_domain: str = _tag("Choice")

    @property
    def categories(self) -> Any:
        """Ray's name for the values, which a searcher that was written for it reads."""
        return self.values

    def draw(self, context: DrawContext, cell: int, name: str) -> Any:
        return self._option(context.rng.randrange(len(self.values)), context, 0, name)


@dataclass(eq=False)
class Grid(Options):
    """Listed values, each of which is tried."""

    runward_domain: str = _tag("Grid")

    def __post_init__(self) -> None:
        self.cells = len(self.values) + sum(part.cells - 1 for part in self.parts.values())

    def draw(self, context: DrawContext, cell: int, name: str) -> Any:
        # A value takes one cell, unless it has grids of its own.
        for position, part in self.parts.items():
            if cell < position:
                break
            if cell < position + part.cells:
                return self._option(position, context, cell - position, name)
            cell -= part.cells - 1
        return self.values[cell]


class Subspace(Domain):
    """A mapping, list, tuple, dataclass or OmegaConf config with domains in it."""

    def __init__(self, container: Any, parts: Mapping[Any, Domain]) -> None:
        self.container = container
        self.parts = parts
        self.cells = math.prod(part.cells for part in parts.values())

    def draw(self, context: DrawContext, cell: int, name: str) -> Draft:
        drawn = {}
        for key, part in self.parts.items():
            cell, own = divmod(cell, part.cells)
            drawn[key] = part.draw(context, own, join(name, key))
        return Draft(self.container, drawn)

    def walk(self, name: str = "") -> Iterator[tuple[str, Domain]]:
        yield name, self
        for key, part in self.parts.items():
            yield from part.walk(join(name, key))


@dataclass
class _ReturnedView(Domain):
    """A part of the config that a `sample_from` function was shown, and returned as its value."""

    draft: Draft

    def draw(self, context: DrawContext, cell: int, name: str) -> Draft:
        return self.draft


_BY_TAG = {cls.runward_domain: cls for cls in (Float, Integer, Normal, SampleFrom, Choice, Grid)}


def as_domain(value: Any) -> Domain | None:
    """The domain that `value` is, or that it spells as a mapping."""
    if isinstance(value, Domain):
        return value
    if not isinstance(value, Mapping) or isinstance(value, LazyView):
        return None
    if TAG in value:
        fields = dict(items_of(value))
        if omega.is_config(fields.get("values")):
            fields["values"] = list(items_of(fields["values"]).values())
        cls = _BY_TAG[fields[TAG]]
        domain: Domain = cls(**{f.name: fields[f.name] for f in dataclasses.fields(cls)})
        return domain
    if list(value) == ["grid_search"]:  # Ray's other spelling
        return Grid(listed("grid_search", value["grid_search"]))
    return None


def parse_space(space: Mapping[str, Any]) -> Subspace:
    """The tree of a whole search space, even one that has only constants."""
    return Subspace(space, _parse_each(items_of(space), "", 0))


def parse(value: Any, name: str = "", depth: int = 0) -> Domain | None:
    """The tree of the domains in `value`, or None if it is a constant."""
    check_depth(name, depth)
    value = as_domain(value) or value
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
    if isinstance(value, LazyView):
        return _ReturnedView(value._draft)
    parts = _parse_each(contents(value), name, depth)
    return Subspace(value, parts) if parts else None


def check_depth(name: str, depth: int) -> None:
    if depth > MAX_NESTING:
        raise UsageError(
            f"{name.partition('/')[0]!r} in the search space is nested more than {MAX_NESTING} "
            "deep, or holds itself. Hand such data over with `tune.with_parameters`"
        )


def _parse_each(items: Mapping[Any, Any], name: str, depth: int) -> dict[Any, Domain]:
    parsed = {key: parse(item, join(name, key), depth + 1) for key, item in items.items()}
    return {key: part for key, part in parsed.items() if part is not None}


def _refuse_grids(domain: Domain, name: str, outer: str) -> None:
    if domain.cells > 1:
        raise UsageError(
            f"{name!r} has a grid_search inside a {outer}, which would leave the number of trials "
            "to chance. Use grid_search for both, or choice for the inner one"
        )


def pick(
    domain: Domain, rng: random.Random, cell: int, config: Mapping[str, Any] | None = None
) -> Any:
    """The value in one cell of a tree. Functions read that value, unless given a `config`."""
    context = DrawContext(rng)
    drawn = domain.draw(context, cell, "")
    if config is not None:
        context.config = Draft(dict(config), {})
    elif isinstance(drawn, Draft):
        context.config = drawn
    return resolve(drawn)


def listed(function: str, values: Iterable[Any]) -> Sequence[Any]:
    if isinstance(values, set | frozenset):
        raise UsageError(f"{function} needs a list: a set's order changes. Use sorted(...)")
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise UsageError(f"{function} needs a list of values, not {values!r}")
    if getattr(values, "ndim", None) == 1 and hasattr(values, "tolist"):
        values = values.tolist()  # plain numbers, in place of numpy's
    if omega.is_config(values):
        values = omega.resolved(values).values() if isinstance(values, Sequence) else list(values)
    # OmegaConf can't hold a range, so only one that is long is left unlisted.
    items = values if isinstance(values, range) and values[_LONG_RANGE:] else list(values)
    if not items:
        raise UsageError(f"{function} needs at least one value")
    return items


def as_seed(value: object, argument: str = "random_state") -> int:
    if not isinstance(value, numbers.Integral):
        raise UsageError(f"{argument} must be an integer seed, not a {type(value).__name__}")
    return int(value)


def quantise(value: float, q: float | None) -> float:
    # A float has 15 sound digits. The rest are what turns 3 * 0.1 into 0.30000000000000004.
    return value if q is None else float(f"{round(value / q) * q:.15g}")


def _log_uniform(rng: random.Random, lower: float, upper: float) -> float:
    return math.exp(rng.uniform(math.log(lower), math.log(upper)))
