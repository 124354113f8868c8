"""The searchers that are made of another."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from runward._core.children.search import Config, NoConfig, SearchRule, Warn
from runward._model.errors import UsageError
from runward._model.reports import Metrics
from runward._model.spec import Objective
from runward._values.arguments import provided, whole
from runward._values.configs import changed
from runward._values.metrics import number
from runward._values.unsupported import unsupported
from runward.tune._base import StoredAsSettings
from runward.tune.search._custom import CustomSearch, Searcher

TRIAL_INDEX = "__trial_index__"


@unsupported()
class ConcurrencyLimiter(StoredAsSettings):
    """A searcher, of whose trials at most `max_concurrent` run at once. `batch` isn't supported."""

    _STORED = ("searcher", "max_concurrent")

    def __init__(
        self, searcher: Searcher | SearchRule, max_concurrent: int, batch: bool = False
    ) -> None:
        if batch:
            raise UsageError("trials aren't batched: leave batch out, or use max_concurrent=1")
        unwrapped(searcher, None)
        self._searcher = searcher
        self._max_concurrent = whole("max_concurrent", max_concurrent, 1)


def unwrapped(given: object, limit: int | None) -> tuple[SearchRule, int | None]:
    """Check a searcher. Returns it as the controller calls it, and the lowest limit on trials."""
    if isinstance(given, ConcurrencyLimiter):
        return unwrapped(
            given._searcher, min(given._max_concurrent, limit or given._max_concurrent)
        )
    if isinstance(given, Repeater) and given._limit:
        return given, min(given._limit, limit or given._limit)
    if isinstance(given, Searcher):
        return CustomSearch(given), limit
    return provided("search_alg", given, SearchRule, Searcher), limit


@unsupported()
class Repeater(StoredAsSettings, SearchRule):
    """Runs each of a searcher's configs `repeat` times, and tells it the mean.

    `num_samples` counts the repeats too. With `set_index`, each has its number, from 0, in
    `config["__trial_index__"]`, which can serve as a seed.
    """

    _STORED = ("searcher", "repeat", "set_index", "limit", "objectives")

    def __init__(
        self,
        searcher: Searcher | SearchRule | ConcurrencyLimiter,
        repeat: int = 1,
        set_index: bool = True,
    ) -> None:
        self._searcher, configs_at_once = unwrapped(searcher, None)
        self._repeat, self._set_index = whole("repeat", repeat, 1), set_index
        self._limit = configs_at_once and configs_at_once * self._repeat

    @property
    def _own_objectives(self) -> tuple[Objective, ...]:
        return self._searcher._own_objectives

    @property
    def _own_settings(self) -> Config:
        return self._searcher._own_settings | {"repeat": self._repeat}

    @property
    def _parameters(self) -> Config | None:
        own = self._searcher._parameters
        return own if own is None or not self._set_index else own | {TRIAL_INDEX: 0}

    def _plan(self, space: Config, num_samples: int, objectives: Sequence[Objective]) -> int | None:
        if num_samples != -1 and num_samples % self._repeat:
            raise UsageError(
                f"num_samples counts every repeat, so it must be a multiple of {self._repeat}, "
                f"not {num_samples}"
            )
        self._objectives = tuple(objectives)
        configs = self._searcher._plan(space, num_samples // self._repeat, objectives)
        return configs and configs * self._repeat

    def _skip_covered(self, configs: Sequence[Metrics], planned: int | None) -> int | None:
        total = self._searcher._skip_covered(
            configs[:: self._repeat], planned and planned // self._repeat
        )
        return total and total * self._repeat

    def _start(self, seed: int, warn: Warn) -> None:
        self._searcher._start(seed, warn)
        self._results: dict[int, list[Mapping[str, Any]]] = defaultdict(list)

    def _suggest(self, index: int) -> Config | NoConfig | None:
        group, place = divmod(index, self._repeat)
        if place == 0:
            config = self._searcher._suggest(group)
            if config is None or config is NoConfig.FOR_NOW:
                return config
            self._config = config
        return changed(self._config, {TRIAL_INDEX: place}) if self._set_index else self._config

    def _recall(self, index: int, config: Config) -> None:
        group, place = divmod(index, self._repeat)
        if place == 0:
            self._config = changed(config, {})
            self._config.pop(TRIAL_INDEX, None)
            self._searcher._recall(group, self._config)

    def _tell(self, index: int, metrics: Mapping[str, Any] | None, *, stopped_early: bool) -> None:
        """A config has failed if any repeat has, or the search would seek those that diverge."""
        group = index // self._repeat
        self._results[group].append(metrics or {})
        if len(self._results[group]) < self._repeat:
            return
        results, means = self._results.pop(group), {}
        for name in (objective.metric for objective in self._objectives):
            found = (number(dict(result), name) for result in results)
            values = [value for value in found if value is not None and not math.isnan(value)]
            if len(values) == self._repeat:
                means[name] = sum(values) / len(values)
        is_scored = len(means) == len(self._objectives)
        self._searcher._tell(group, means if is_scored else None, stopped_early=False)
