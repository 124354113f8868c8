"""Population-based training. Each decision follows from the seed and the turns on record."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from runward._core.children.members import Member
from runward._core.children.search import Config, Turn
from runward._core.verdicts import Continue, Pause, TrialVerdict
from runward._model.errors import UsageError
from runward._model.reports import Mode
from runward._model.spec import Objective
from runward._store.code.pickling import loads
from runward._values.unsupported import unsupported
from runward.tune._base import require
from runward.tune._space import mutations
from runward.tune._space.seeding import seeded_globals
from runward.tune.schedulers._ranking import RankingScheduler


class Population(RankingScheduler):
    """Pauses each trial at every interval, and replaces the worst by changed copies of the best.

    A milestone is the number of intervals that a trial has trained for.
    """

    _STORED: ClassVar[tuple[str, ...]] = (
        *RankingScheduler._STORED,
        "perturbation_interval",
        "burn_in_period",
        "quantile_fraction",
        "custom_explore_fn",
        "require_attrs",
        "synch",
    )
    _takes_turns = True

    def _configure(
        self,
        interval: float,
        burn_in: float,
        quantile: float,
        explore: Callable[[Config], Config] | None,
        require_attrs: bool,
        synch: bool,
    ) -> None:
        require(self, 0 < interval < math.inf, "perturbation_interval to be above 0", interval)
        require(self, 0 <= burn_in < math.inf, "burn_in_period to be 0 or more", burn_in)
        require(self, 0 <= quantile <= 0.5, "quantile_fraction from 0 to 0.5", quantile)
        require(self, explore is None or callable(explore), "a function to explore with", explore)
        self._perturbation_interval, self._burn_in_period = interval, burn_in
        self._quantile_fraction, self._custom_explore_fn = quantile, explore
        self._require_attrs, self._synch = require_attrs, synch

    def _mutate(
        self, donor: Member, members: Sequence[Member], rng: random.Random, others: list[Config]
    ) -> Config:
        """A clone's config. `others` are those of the clones that were made just before it."""
        raise NotImplementedError

    def _plan(self, objective: Objective | None, planned: int | None) -> Objective:
        require(self, planned is not None, "num_samples to be the population's size", -1)
        return super()._plan(objective, planned)

    def _start(self, seed: int) -> None:
        self._seed = seed

    def _judge(self, trial: str, metrics: Mapping[str, Any]) -> TrialVerdict:
        time, value = self._read(metrics)
        if time is None and value is not None and self._require_attrs:
            raise UsageError(
                f"{trial} has reported no number for the time_attr {self._time_attr!r}: report "
                f"it, or give {type(self).__name__} another time_attr or require_attrs=False"
            )
        first = max(self._perturbation_interval, self._burn_in_period)
        if time is None or not first <= time < math.inf:
            return Continue()
        intervals = 1 + math.floor((time - first) / self._perturbation_interval + 1e-9)
        return Pause(intervals, needs_score=True, needs_checkpoint=True)

    def _choose(self, members: Mapping[str, Member], *, can_grow: bool) -> Iterator[Turn]:
        """Those that have trained least go first, and new trials before any."""
        live = [member for member in members.values() if not member.has_ended]
        if can_grow or not (paused := [member for member in live if member.is_paused]):
            return
        milestone = min(member.milestone for member in paused)
        if self._synch and any(member.holds_up(milestone) for member in live):
            return
        due = [member for member in paused if member.milestone == milestone]
        worst, donors = self._quantiles(live, milestone)
        made: list[Config] = []
        for member in due if self._synch else due[:1]:
            if member.name in worst and donors:
                rng = random.Random(f"{self._seed}/{member.spec.index}/{len(member.turns)}")
                donor = rng.choice(donors)
                with seeded_globals(rng):
                    made.append(self._explored(self._mutate(donor, [*members.values()], rng, made)))
                yield Turn(member.name, donor, made[-1])
            else:
                yield Turn(member.name)

    def _quantiles(self, live: list[Member], milestone: float) -> tuple[set[str], list[Member]]:
        """No trial is compared with a score that had more training than its own could have."""

        def score(member: Member) -> float:
            # A round that a kill has cut short is decided again, as if it had made no clone yet.
            in_round = member.turn_at(milestone) if self._synch else None
            return member.score(in_round or member.weights_at(milestone), self._objective)

        scores = {member.name: score(member) for member in live if member.turns}
        ranked = sorted((m for m in live if m.turns), key=lambda m: scores[m.name], reverse=True)
        count = min(math.ceil(len(ranked) * self._quantile_fraction), len(ranked) // 2)
        donors = [m for m in ranked[:count] if m.checkpoint and scores[m.name] > -math.inf]
        return {member.name for member in ranked[len(ranked) - count :]}, donors

    def _explored(self, config: Config) -> Config:
        if self._custom_explore_fn is None:
            return config
        explored = self._custom_explore_fn(config)
        if not isinstance(explored, Mapping):
            raise UsageError(f"custom_explore_fn must return the config, not {explored!r:.80}")
        return explored


@unsupported()
class PopulationBasedTraining(Population):
    """Population-based training (https://arxiv.org/abs/1711.09846).

    Each trial is paused at its first checkpoint in each `perturbation_interval`. One in the worst
    `quantile_fraction` goes on from the checkpoint of one in the best, with that one's config
    mutated.

    Args:
        hyperparam_mutations: By key, a list of values, a domain, a function that draws a value, or
            a dict of those. A key that `param_space` lacks is drawn for each trial.
        resample_probability: How often a value is drawn anew. Otherwise it moves to a neighbour
            in its list, or is multiplied by one of `perturbation_factors`.
        custom_explore_fn: Is given each mutated config, and returns the one to use.
        log_config: Clones are always on record: see `Result.lineage`.
        require_attrs: End the sweep if a report has the metric and lacks `time_attr`.
        synch: Compare only once all trials have come. The result then depends on neither the
            number of slots nor any fault. With False, no trial waits for another.
    """

    _STORED = (
        *Population._STORED,
        "hyperparam_mutations",
        "resample_probability",
        "perturbation_factors",
    )

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: Mode | None = None,
        perturbation_interval: float = 60.0,
        burn_in_period: float = 0.0,
        hyperparam_mutations: Mapping[str, Any] | None = None,
        quantile_fraction: float = 0.25,
        resample_probability: float = 0.25,
        perturbation_factors: Sequence[float] = (1.2, 0.8),
        custom_explore_fn: Callable[[Config], Config] | None = None,
        log_config: bool = True,
        require_attrs: bool = True,
        synch: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        self._configure(
            perturbation_interval,
            burn_in_period,
            quantile_fraction,
            custom_explore_fn,
            require_attrs,
            synch,
        )
        can_mutate = bool(hyperparam_mutations or custom_explore_fn)
        require(self, can_mutate, "hyperparam_mutations or custom_explore_fn", None)
        chance, factors = resample_probability, tuple(perturbation_factors)
        require(self, 0 <= chance <= 1, "resample_probability from 0 to 1", chance)
        require(self, bool(factors), "some perturbation_factors", factors)
        self._hyperparam_mutations = mutations.checked(hyperparam_mutations or {})
        self._resample_probability, self._perturbation_factors = chance, factors

    @property
    def _parameters(self) -> Config:
        return self._hyperparam_mutations

    def _completed(self, index: int, config: Config) -> Config:
        with seeded_globals(rng := random.Random(f"{self._seed}/{index}/first")):
            completed: Config = mutations.filled(config, self._hyperparam_mutations, rng)
        return completed

    def _mutate(
        self, donor: Member, members: Sequence[Member], rng: random.Random, others: list[Config]
    ) -> Config:
        mutator = mutations.Mutator(rng, self._resample_probability, self._perturbation_factors)
        mutated: Config = mutator.mutated(loads(donor.spec.pickled), self._hyperparam_mutations)
        return mutated
