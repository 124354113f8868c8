"""Searchers that users write, with Ray Tune's methods, and how the controller calls one."""

import copy
import random
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any

from runward._core.children.search import Config, NoConfig, SearchRule, Warn
from runward._core.tree import numbered
from runward._model.errors import UsageError
from runward._model.records import Role
from runward._model.spec import Objective
from runward._values.configs import merged
from runward._values.fingerprint import fingerprint
from runward._values.metrics import flatten, number
from runward.train._shipping import ship
from runward.tune._base import Metric, Modes, agreed, objectives_of
from runward.tune._space.domains import Grid, parse_space, pick
from runward.tune._space.hidden import refuse_hidden
from runward.tune._space.seeding import seeded_globals


class Searcher:
    """Derive from this to choose each trial's config. Only `suggest` must be written.

    The controller calls a copy, on a thread of its own, with the global generators seeded. After a
    resume, a fresh copy is asked for the earlier trials again, and is told their results.
    """

    FINISHED = "FINISHED"

    _metric: Metric = None
    _mode: Modes = None

    def __init__(self, metric: Metric = None, mode: Modes = None) -> None:
        objectives_of(metric, mode)
        self._metric, self._mode = metric, mode

    @property
    def metric(self) -> Metric:
        return self._metric

    @property
    def mode(self) -> Modes:
        return self._mode

    def set_search_properties(
        self, metric: Metric, mode: Modes, config: Config, **spec: Any
    ) -> bool:
        """Take the sweep's metric, mode and `param_space`. Return True if it will search that."""
        return False

    def suggest(self, trial_id: str) -> Config | str | None:
        """A config to lay over `param_space`, None to be asked again later, or FINISHED."""
        raise NotImplementedError(f"{type(self).__name__} needs a method suggest(trial_id)")

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """A trial has made a report that has the metric."""

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        """A trial has ended. With `error`, it has no result."""

    def add_evaluated_point(
        self,
        parameters: Config,
        value: float,
        error: bool = False,
        pruned: bool = False,
        intermediate_values: list[float] | None = None,
    ) -> None:
        """After a resume, learn of a trial whose config `suggest` did not give again."""
        raise NotImplementedError


@dataclass
class CustomSearch(SearchRule):
    """Calls a user's `Searcher` as Ray Tune would."""

    searcher: Searcher
    space: Config = field(default_factory=dict)
    objectives: tuple[Objective, ...] = ()

    def __post_init__(self) -> None:
        self._wants_reports = type(self.searcher).on_trial_result is not Searcher.on_trial_result

    @property
    def _own_objectives(self) -> tuple[Objective, ...]:
        return objectives_of(self.searcher.metric, self.searcher.mode)

    @property
    def _parameters(self) -> None:
        return None

    def _plan(self, space: Config, num_samples: int, objectives: Sequence[Objective]) -> int | None:
        ship(self.searcher, {"search_alg": self.searcher})  # This names what can't be copied.
        searcher = self.searcher = copy.deepcopy(self.searcher)
        name, tree = type(searcher).__name__, parse_space(space)
        refuse_hidden(space)
        if objectives:
            self.objectives = agreed(searcher, searcher.metric, searcher.mode, objectives)
        metric, mode = _as_given(self.objectives)
        if not searcher.set_search_properties(metric, mode, space) and tree.parts:
            raise UsageError(
                f"param_space searches {next(iter(tree.parts))!r}, but {name} has not taken the "
                "space: keep param_space for constants, or have set_search_properties return True"
            )
        if grid := next((at for at, domain in tree.walk() if isinstance(domain, Grid)), None):
            raise UsageError(f"{name} can't search the grid_search of {grid!r}: use choice")
        searcher._metric, searcher._mode = searcher._metric or metric, searcher._mode or mode
        self.space = space
        return None if num_samples == -1 else num_samples

    def _start(self, seed: int, warn: Warn) -> None:
        self._seed, self._warn, self._has_warned = seed, warn, False
        self._configs: dict[int, Config] = {}
        self._strays: set[int] = set()
        """The earlier trials whose configs the searcher did not give again."""

    def _suggest(self, index: int) -> Config | NoConfig | None:
        with self._seeded(index, "suggest"):
            given = self.searcher.suggest(_id(index))
        if given is None or given == Searcher.FINISHED:
            return NoConfig.FOR_NOW if given is None else None
        if not isinstance(given, Mapping):
            name = type(self.searcher).__name__
            raise UsageError(f"{name}.suggest must return a dict, None or FINISHED: {given!r:.80}")
        rng = random.Random(f"{self._seed}/{index}")
        config: Config = pick(parse_space(merged(self.space, given)), rng, 0)
        self._configs[index] = config
        return config

    def _recall(self, index: int, config: Config) -> None:
        """A result is never credited to a config that did not earn it."""
        again = self._suggest(index)
        self._configs[index] = config
        if isinstance(again, Mapping) and _is_part(again, config):
            return
        self._strays.add(index)
        if isinstance(again, Mapping):
            self.searcher.on_trial_complete(_id(index), result=None, error=True)

    def _observe(self, index: int, metrics: Mapping[str, Any]) -> None:
        if index not in self._strays and self._has_scores(metrics):
            self.searcher.on_trial_result(_id(index), self._result(index, metrics))

    def _tell(self, index: int, metrics: Mapping[str, Any] | None, *, stopped_early: bool) -> None:
        result = self._result(index, metrics) if metrics and self._has_scores(metrics) else None
        with self._seeded(index, "tell"):
            if index not in self._strays:
                has_failed = metrics is None or (result is None and bool(self.objectives))
                self.searcher.on_trial_complete(_id(index), result=result, error=has_failed)
            elif result:
                self._add_stray(result)
        del self._configs[index]

    def _add_stray(self, result: dict[str, Any]) -> None:
        with suppress(NotImplementedError):
            if len(self.objectives) == 1:
                value = result[self.objectives[0].metric]
                self.searcher.add_evaluated_point(result["config"], value)
                return
        if not self._has_warned:
            self._has_warned = True
            self._warn(
                f"{type(self.searcher).__name__} did not suggest the earlier trials again, so it "
                "can't be told their results. Seed it, or give it add_evaluated_point"
            )

    def _has_scores(self, metrics: Mapping[str, Any]) -> bool:
        return all(number(dict(metrics), each.metric) is not None for each in self.objectives)

    def _result(self, index: int, metrics: Mapping[str, Any]) -> dict[str, Any]:
        return {"config": self._configs[index], "trial_id": _id(index), **flatten(metrics)}

    def _seeded(self, index: int, purpose: str) -> AbstractContextManager[None]:
        return seeded_globals(random.Random(f"{self._seed}/{index}/{purpose}"))


def _id(index: int) -> str:
    return numbered(Role.TRIAL, index)


def _is_part(part: Mapping[str, Any], whole: Mapping[str, Any]) -> bool:
    """A scheduler may have added values to a config."""
    had = flatten(whole)
    return all(fingerprint(x) == fingerprint(had.get(key)) for key, x in flatten(part).items())


def _as_given(objectives: Sequence[Objective]) -> tuple[Metric, Modes]:
    if len(objectives) == 1:
        return objectives[0].metric, objectives[0].mode
    return [each.metric for each in objectives] or None, [each.mode for each in objectives] or None
