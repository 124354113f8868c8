"""How population-based training changes a config."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from runward._model.errors import UsageError
from runward._values import omega
from runward._values.arguments import mapping
from runward.tune._space.containers import contents, is_section, join, rebuild
from runward.tune._space.domains import (
    Domain,
    Float,
    Integer,
    Options,
    SampleFrom,
    as_domain,
    check_depth,
    listed,
    pick,
)

Mutations = dict[str, Any]
"""By key: a list, a domain, a function, or further mutations."""


def checked(mutations: Mapping[str, Any], name: str = "", depth: int = 0) -> Mutations:
    check_depth(name, depth)
    found: Mutations = {}
    for key, given in mapping("hyperparam_mutations", mutations).items():
        way, where = as_domain(given) or given, f"hyperparam_mutations[{join(name, key)!r}]"
        if isinstance(way, SampleFrom):
            raise UsageError(f"{where} can't be a sample_from: give the function itself")
        if isinstance(way, Domain) or callable(way):
            found[key] = list(way.values) if isinstance(way, Options) else way
        elif is_section(way):
            found[key] = checked(way, join(name, key), depth + 1)
        else:
            found[key] = list(listed(where, way))
    return found


def filled(config: Any, mutations: Mutations, rng: random.Random, name: str = "") -> Any:
    """The config, with a value drawn for each key that it lacks."""
    changes, items = dict[str, Any](), contents(config)
    for key, way in mutations.items():
        if not isinstance(way, dict):
            changes |= {} if key in items else {key: _drawn(way, rng)}
        elif key in items and not (is_section(items[key]) or contents(items[key])):
            where = join(name, key)
            raise UsageError(f"hyperparam_mutations looks inside {where!r}, which is no dict")
        else:
            changes[key] = filled(items.get(key, {}), way, rng, join(name, key))
    return rebuild(config, changes) if changes else config


def _drawn(way: Any, rng: random.Random) -> Any:
    if isinstance(way, list):
        return rng.choice(way)
    return pick(way, rng, 0) if isinstance(way, Domain) else way()


@dataclass
class Mutator:
    """Changes each value that has a mutation."""

    rng: random.Random
    resample_probability: float
    factors: Sequence[float]

    def mutated(self, config: Any, mutations: Mutations) -> Any:
        items = omega.resolved(config) if omega.is_config(config) else contents(config)
        changes = {
            key: (self.mutated if isinstance(way, dict) else self._changed)(items.get(key, {}), way)
            for key, way in mutations.items()
        }
        return rebuild(config, changes)

    def _changed(self, value: Any, way: Any) -> Any:
        rng, is_listed = self.rng, isinstance(way, list)
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if rng.random() < self.resample_probability or not (
            value in way if is_listed else is_number
        ):
            return _drawn(way, rng)
        if is_listed:
            return way[min(max(way.index(value) + rng.choice([-1, 1]), 0), len(way) - 1)]
        scaled = value * rng.choice(self.factors)
        if isinstance(way, Integer):
            return way.snap(round(scaled))
        if isinstance(way, Float):  # A momentum of 0.9 must not become 1.08.
            return way.snap(scaled)
        return round(scaled) if isinstance(value, Integral) else scaled
