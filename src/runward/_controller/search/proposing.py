"""The searcher's side of a sweep: new trials' specs, and the results that it learns from."""

from collections import deque
from collections.abc import Callable
from functools import cache

from runward._controller.capacity import check_fits
from runward._controller.search.history import Ended, result_of, results_of, spec_of
from runward._core import events as e
from runward._core.children.search import Config, NoConfig, Plan, Warn
from runward._model.errors import UsageError
from runward._model.reports import Row
from runward._model.spec import SweepSpec, TrainSpec, TrialSpec
from runward._os import hardware
from runward._store.code.pickling import dumps, loads
from runward._store.snapshot import Snapshot
from runward._values.metrics import thaw, view

MAX_CONFIG_BYTES = 1024 * 1024


class Proposer:
    """All its methods are called on the searcher's thread."""

    def __init__(self, snapshot: Snapshot, warn: Warn) -> None:
        self._snapshot, self._warn, self._gpus = snapshot, warn, cache(hardware.gpus)
        self._told: set[int] = set()
        self._foreseen = 0
        self.wants_reports = True
        """Until the searcher is loaded, it may."""

    def load(self, plan: Plan | None, before: Snapshot) -> None:
        """Each trial is recalled after as many results as the searcher had when it chose it."""
        if plan is None:
            return
        assert isinstance(before.run.spec, SweepSpec)
        self._plan, self.wants_reports = plan, plan.searcher._wants_reports
        plan.searcher._start(before.run.spec.seed, self._warn)
        trials = before.trials
        ended = (name for name, trial in trials.items() if trial.is_terminal)
        untold = deque(sorted(ended, key=lambda name: trials[name].updated_at))
        for trial in trials.values():
            spec = spec_of(trial)
            while untold and len(self._told) < spec.told:
                if spec_of(trials[untold[0]]).index >= spec.index:
                    break
                self._replay(before, untold.popleft())
            plan.searcher._recall(spec.index, loads(spec.pickled))
        for name in (*untold, *(name for name in trials if not trials[name].is_terminal)):
            self._replay(before, name)

    def propose(self, index: int) -> e.ChildProposed:
        plan = self._plan
        config = plan.searcher._suggest(index)
        if config is None or config is NoConfig.FOR_NOW:
            return e.ChildProposed(None, may_come=config is not None)
        config = plan.scheduler._completed(index, config) if plan.scheduler else config
        spec = trial_spec(plan, self._snapshot.training, index, config, self._gpus, len(self._told))
        return e.ChildProposed(spec, name=plan.name_for(index, config) if plan.name_for else None)

    def upcoming(self, index: int) -> list[TrialSpec]:
        """The trials after this one that the scheduler is to know of, and doesn't yet."""
        plan = self._plan
        if not (plan.scheduler and plan.searcher._is_independent) or plan.name_for:
            return []
        first, self._foreseen = max(index, self._foreseen) + 1, index + plan.scheduler._looks_ahead
        return [spec for at in range(first, self._foreseen + 1) if (spec := self.propose(at).spec)]

    def observe(self, index: int, row: Row) -> None:
        if self.wants_reports and index not in self._told:
            self._plan.searcher._observe(index, thaw(row.trial_metrics))

    def tell(self, ended: Ended) -> None:
        """A trial that is resumed ends twice, and the searcher has no place for the second."""
        if (index := ended.spec.index) not in self._told:
            self._told.add(index)
            self._plan.searcher._tell(index, ended.metrics, stopped_early=ended.stopped_early)

    def _replay(self, before: Snapshot, name: str) -> None:
        trial = before.trials[name]
        for result in results_of(before, name) if self.wants_reports else ():
            self.observe(spec_of(trial).index, result if isinstance(result, Row) else result.row)
        if trial.is_terminal:
            self.tell(result_of(before, name))


def trial_spec(
    plan: Plan,
    training: TrainSpec,
    index: int,
    config: Config,
    gpus: Callable[[], list[str]],
    told: int,
) -> TrialSpec:
    pickled = dumps(config)
    if len(pickled) > MAX_CONFIG_BYTES:
        raise UsageError("a trial's config must fit in 1 MiB: pass data by tune.with_parameters")
    resources = plan.resources_for(config)
    check_fits(f"trial {index}", resources, training, gpus)
    return TrialSpec(index, view(config), pickled, resources, told)
