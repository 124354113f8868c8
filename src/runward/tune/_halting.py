"""A `Stopper` in a sweep, where it has a say in which trials start as well as in which stop.

It goes in the plan, wrapped around the searcher and the scheduler, so that both see one copy of it
and a resume replays the history into that copy.
"""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from runward._core.search import Config, Plan, Searcher, TrialScheduler
from runward._core.spec import Objective
from runward.train._stopping import Stopper, rule_for
from runward.tune.schedulers import FIFOScheduler


def with_stopper(plan: Plan, stopper: Stopper) -> Plan:
    scheduler = _HaltingScheduler(plan.scheduler or FIFOScheduler(), stopper)
    return replace(plan, searcher=HaltingSearcher(plan.searcher, stopper), scheduler=scheduler)


class HaltingSearcher:
    def __init__(self, searcher: Searcher, stopper: Stopper) -> None:
        self.searcher, self._stopper = searcher, stopper

    def plan(self, space: Config, num_samples: int, objective: Objective | None) -> int | None:
        return self.searcher.plan(space, num_samples, objective)

    def start(self, seed: int) -> None:
        self.searcher.start(seed)

    def suggest(self, index: int) -> Config | None:
        return None if self._stopper.stop_all() else self.searcher.suggest(index)

    def recall(self, index: int, config: Config) -> None:
        self.searcher.recall(index, config)

    def tell(self, index: int, metrics: Mapping[str, Any] | None, *, stopped_early: bool) -> None:
        self.searcher.tell(index, metrics, stopped_early=stopped_early)


class _HaltingScheduler:
    def __init__(self, scheduler: TrialScheduler, stopper: Stopper) -> None:
        self._scheduler, self._rule = scheduler, rule_for(stopper, validates=False)

    def plan(self, objective: Objective | None) -> Objective | None:
        return self._scheduler.plan(objective)

    def judge(self, trial: str, metrics: Mapping[str, Any]) -> str | None:
        verdict = self._scheduler.judge(trial, metrics)
        return self._rule(trial, metrics) or verdict
