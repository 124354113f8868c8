"""Population-based bandits, which choose a clone's config with a model of the results so far."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from runward._core.children.members import Member
from runward._core.children.search import Config
from runward._model.reports import Mode
from runward._store.code.pickling import loads
from runward._values.metrics import flatten, number, view
from runward._values.unsupported import unsupported
from runward.tune._base import require
from runward.tune._space import mutations
from runward.tune._space.functions import randint, uniform
from runward.tune._space.points import pin
from runward.tune.schedulers._population import Population

__all__ = ["PB2"]

MAX_OBSERVATIONS = 300
"""The model learns from so many of the latest turns."""
CANDIDATES = 1000

_KERNELS = list(itertools.product((0.1, 0.3, 1.0), (0.02, 0.2), (0.01, 0.3)))
"""A length scale, a rate of forgetting and a noise. The likeliest is used."""


@unsupported()
class PB2(Population):
    """Population-based bandits (https://arxiv.org/abs/2002.02518). It needs numpy.

    It is `PopulationBasedTraining`, but a clone gets the values with the best upper bound on the
    next interval's gain, by a Gaussian process that forgets over time. `hyperparam_bounds` has a
    lowest and a highest value for each key. With two integers, the values are integers.
    """

    _STORED = (*Population._STORED, "hyperparam_bounds")

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: Mode | None = None,
        perturbation_interval: float = 60.0,
        hyperparam_bounds: Mapping[str, Any] | None = None,
        quantile_fraction: float = 0.25,
        log_config: bool = True,
        require_attrs: bool = True,
        synch: bool = True,
        custom_explore_fn: Callable[[Config], Config] | None = None,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        self._configure(
            perturbation_interval, 0.0, quantile_fraction, custom_explore_fn, require_attrs, synch
        )
        self._hyperparam_bounds = dict(hyperparam_bounds or {})
        require(self, bool(self._hyperparam_bounds), "hyperparam_bounds", hyperparam_bounds)
        for name, pair in self._bounds.items():
            is_pair = isinstance(pair, list | tuple) and len(pair) == 2 and pair[0] < pair[1]
            require(self, is_pair, f"a lowest and a highest value for {name!r}", pair)

    @property
    def _bounds(self) -> dict[str, Any]:
        return flatten(self._hyperparam_bounds)

    @property
    def _parameters(self) -> Config:
        return self._hyperparam_bounds

    def _completed(self, index: int, config: Config) -> Config:
        rng = random.Random(f"{self._seed}/{index}/first")
        completed: Config = mutations.filled(config, _domains(self._hyperparam_bounds), rng)
        return completed

    def _mutate(
        self, donor: Member, members: Sequence[Member], rng: random.Random, others: list[Config]
    ) -> Config:
        draws = np.random.default_rng(rng.getrandbits(64)).random((CANDIDATES, len(self._bounds)))
        seen = sorted(each for member in members for each in self._observations(member))
        chosen = draws[0]
        if len(seen) > 1:
            now = [donor.milestone + 1, donor.score(donor.turns[-1], self._objective)]
            pending = [[*now, *self._place(view(config))] for config in others]
            candidates = np.column_stack([np.tile(now, (CANDIDATES, 1)), draws])
            chosen = draws[np.argmax(_upper_bounds(seen[-MAX_OBSERVATIONS:], pending, candidates))]
        values = {}
        for share, (name, (low, high)) in zip(chosen.tolist(), self._bounds.items(), strict=True):
            value = low + share * (high - low)
            values[name] = round(value) if type(low) is type(high) is int else value
        mutated: Config = pin(loads(donor.spec.pickled), values)
        return mutated

    def _observations(self, member: Member) -> Iterator[list[float]]:
        """For each later turn: its milestone, the score before it, its values and its gain."""
        for before, turn in itertools.pairwise(member.turns):
            clones = [clone for clone in member.clones if clone.attempt <= turn.row.attempt]
            if clones and clones[-1].attempt > before.row.attempt:
                before = clones[-1].turn
            place = self._place(clones[-1].mutated.config if clones else member.first_config)
            start, end = (member.score(each, self._objective) for each in (before, turn))
            if all(map(math.isfinite, observed := [turn.milestone, start, *place, end - start])):
                yield observed

    def _place(self, config: Config) -> list[float]:
        """Each value as a share of its range."""
        values = ((number(config, name), pair) for name, pair in self._bounds.items())
        return [math.nan if x is None else (x - low) / (high - low) for x, (low, high) in values]


def _domains(bounds: Mapping[str, Any]) -> mutations.Mutations:
    def domain(low: Any, high: Any) -> Any:
        return randint(low, high + 1) if type(low) is type(high) is int else uniform(low, high)

    return {k: _domains(v) if isinstance(v, Mapping) else domain(*v) for k, v in bounds.items()}


def _upper_bounds(seen: list[list[float]], pending: list[list[float]], candidates: Any) -> Any:
    """Points that are about to be tried add no information yet, but lower the variance."""
    points, gains = np.array(seen)[:, :-1], np.array(seen)[:, -1]
    gains = (gains - gains.mean()) / (gains.std() or 1.0)
    units = np.ones(points.shape[1] - 1)
    units[0] = np.ptp(points[:, 1]) or 1.0

    def kernel(left: Any, right: Any, length: float, forgetting: float) -> Any:
        apart = left[:, None, :] - right[None, :, :]
        near = np.exp(-0.5 * np.square(apart[..., 1:] / units / length).sum(-1))
        return near * (1 - forgetting) ** (np.abs(apart[..., 0]) / 2)

    def covariance(known: Any, length: float, forgetting: float, noise: float) -> Any:
        return kernel(known, known, length, forgetting) + noise * np.eye(len(known))

    def surprise(settings: tuple[float, float, float]) -> Any:
        matrix = covariance(points, *settings)
        return gains @ np.linalg.solve(matrix, gains) + np.linalg.slogdet(matrix)[1]

    settings = min(_KERNELS, key=surprise)
    known = np.vstack([points, *pending])
    cross = kernel(candidates, known, *settings[:2])
    mean = cross[:, : len(points)] @ np.linalg.solve(covariance(points, *settings), gains)
    explained = (cross * np.linalg.solve(covariance(known, *settings), cross.T).T).sum(1)
    weight = 0.2 + max(0.0, math.log(0.4 * len(points)))
    return mean + np.sqrt(weight * np.clip(1 - explained, 0, None))
