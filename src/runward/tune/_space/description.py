"""Describing a search space as text, and finding the grid cell that a trial's config is in."""

import re
from collections.abc import Hashable, Iterator
from typing import Any

from runward._core.experiment import GRID, Experiment, Part
from runward._values.fingerprint import MAX_FIELDS, fingerprint, settings
from runward.tune._space.containers import contents, join
from runward.tune._space.domains import (
    Domain,
    Float,
    Grid,
    Integer,
    Normal,
    Options,
    SampleFrom,
    Subspace,
    parse_space,
)

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def of_space(space: dict[str, Any]) -> Experiment:
    return {Part.SPACE.key(name): text for name, text in _parameters(parse_space(space), "")}


def candidates_in(space: dict[str, Any]) -> dict[str, Any]:
    """The constants, the options and the `sample_from` functions of a space, by name."""
    found: dict[str, Any] = {}
    for name, domain in parse_space(space).walk():
        if isinstance(domain, SampleFrom):
            found[name] = domain.func
        elif isinstance(domain, Options):
            values = enumerate(domain.values[:MAX_FIELDS])
            found |= {f"{name}/{at}": value for at, value in values if at not in domain.parts}
        elif isinstance(domain, Subspace):
            items = contents(domain.container).items()
            found |= {join(name, key): value for key, value in items if key not in domain.parts}
    return found


def _parameters(subspace: Subspace, prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in contents(subspace.container).items():
        name, part = join(prefix, key) or "''", subspace.parts.get(key)
        if part is None:
            yield from ((inner, fingerprint(item)) for inner, item in settings(value, name))
        elif isinstance(part, Subspace):
            yield from _parameters(part, name)
        else:
            yield name, _text(part)


def _text(domain: Domain) -> str:
    if isinstance(domain, Subspace):
        return fingerprint(dict(_parameters(domain, "")))
    if isinstance(domain, SampleFrom):
        return f"sample_from({fingerprint(domain.func)})"
    if isinstance(domain, Float | Integer | Normal):
        return _as_written(domain)
    assert isinstance(domain, Options)
    is_grid, parts = isinstance(domain, Grid), domain.parts
    if isinstance(domain.values, range) and not (is_grid and len(domain.values) <= 100_000):
        return f"{GRID if is_grid else 'choice'}({domain.values})"
    values = [
        fingerprint(_text(parts[at]) if at in parts else value)
        for at, value in enumerate(domain.values)
    ]
    # A value that was drawn doesn't show which cell it came from, so such a grid can't grow.
    if is_grid and all(isinstance(part, Subspace) for part in parts.values()):
        return "\n".join([GRID, *values])
    return f"{GRID if is_grid else 'choice'}({', '.join(values)})"


def _as_written(domain: Float | Integer | Normal) -> str:
    """The call that gives this domain, such as `loguniform(0.001, 1)`."""
    step = None if isinstance(domain, Integer) and domain.q == 1 else domain.q
    if isinstance(domain, Normal):
        name, bounds = "randn", [domain.mean, domain.sd]
    else:
        name = "log" * domain.log + ("uniform" if isinstance(domain, Float) else "randint")
        bounds = [domain.lower, domain.upper + (isinstance(domain, Integer) and not step)]
    arguments = ", ".join(map(fingerprint, [*bounds, step] if step else bounds))
    return f"{'q' if step else ''}{name}({arguments})"


def cell_of(tree: Domain, shown: Any) -> Hashable:
    """What the grids gave a config, from its view. Values drawn at random are left out."""
    if isinstance(tree, Subspace):
        items = {str(key): item for key, item in contents(shown).items()}
        return tuple(cell_of(part, items.get(str(key))) for key, part in tree.parts.items())
    if not isinstance(tree, Grid):
        return None
    return _without(shown, "", {name for part in tree.parts.values() for name in _drawn(part)})


def _drawn(domain: Domain) -> Iterator[str]:
    return (name for name, each in domain.walk() if not isinstance(each, Subspace | Grid))


def _without(shown: Any, name: str, drawn: set[str]) -> str:
    if name in drawn:
        return ""
    if items := contents(shown):
        return repr(sorted((str(k), _without(v, join(name, k), drawn)) for k, v in items.items()))
    return fingerprint(_ADDRESS.sub("", shown) if isinstance(shown, str) else shown)
