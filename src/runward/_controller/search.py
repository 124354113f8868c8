"""The user's code that runs in the controller: a searcher, a scheduler and a rule for stopping."""

import sys
from functools import cache
from typing import Any

from runward._controller.capacity import check_fits
from runward._controller.judging import Judging
from runward._core.children.search import Plan, Stop, StopRule, TrialVerdict, Warn
from runward._core.history import Histories, Validation, trials_of
from runward._model.errors import UsageError
from runward._model.records import ROOT
from runward._model.reports import Row
from runward._model.spec import Spec, SweepSpec, TrainSpec, TrialSpec, training_of
from runward._model.states import State
from runward._os.hardware import gpus
from runward._store.code import pickles
from runward._store.code.pickling import dumps, loads
from runward._store.folder import Folder
from runward._store.journal.segments import Journal
from runward._store.ranking import Ranking
from runward._store.snapshot import Snapshot
from runward._values.metrics import thaw, view

MAX_CONFIG_BYTES = 1024 * 1024


def has_advice(spec: Spec) -> bool:
    return isinstance(spec, SweepSpec) or (isinstance(spec, TrainSpec) and bool(spec.stop_code))


def _reason(verdict: TrialVerdict) -> str | None:
    return verdict.reason if isinstance(verdict, Stop) else None


class SearchDriver:
    """Any method may raise whatever the user's code does."""

    def __init__(self, folder: Folder, histories: Histories, warn: Warn) -> None:
        self._folder, self._warn, self._gpus = folder, warn, cache(gpus)
        self._snapshot = Snapshot(folder, Journal(histories), held=True)
        spec = histories[ROOT].spec
        training = training_of(spec)
        self._backend = training.backend
        self._stop = StopRule()
        self._plan: Plan | None = None
        sys.path += [entry for entry in training.origin.sys_path if entry not in sys.path]
        validations = [
            done for run in histories.values() for done in run.validations if not done.fault
        ]
        waits = isinstance(spec, SweepSpec) and training.validation is not None and not validations
        self._judging = Judging(self._schedule, waits=waits)
        for done in validations:
            self._judging.learn(done)
        if training.stop_code:
            self._stop = pickles.load(folder, training.stop_code)
        if isinstance(spec, SweepSpec):
            self._plan = pickles.load(folder, spec.code)
            self._replay(spec.seed, trials_of(histories))

    def suggest(self, index: int) -> TrialSpec | None:
        assert self._plan is not None
        if (config := self._plan.searcher._suggest(index)) is None:
            return None
        pickled = dumps(config)
        if len(pickled) > MAX_CONFIG_BYTES:
            raise UsageError(
                "a trial's config must fit in 1 MiB: pass data by tune.with_parameters"
            )
        resources = self._plan.resources_for(config)
        check_fits(f"trial {index}", resources, self._backend, self._gpus)
        return TrialSpec(index, view(config), pickled, resources)

    def judge(self, run: str, result: Row | Validation, *, is_replay: bool = False) -> str | None:
        """Why the run should stop after this report or validation, if it should."""
        name, judging = self._folder.of(run).path.name, self._judging
        if isinstance(result, Validation):
            judging.learn(result)
            judging.release()
            row = judging.shown(result.row, result.returned)
        else:
            row = judging.shown(result)
        verdict = judging.judge(name, row)
        if is_replay and not self._stop.has_memory:
            return verdict
        return _reason(self._stop.judge(name, thaw(row.trial_metrics), self._warn)) or verdict

    def _schedule(self, name: str, row: Row) -> str | None:
        scheduler = self._plan.scheduler if self._plan else None
        return _reason(scheduler._judge(name, thaw(row.trial_metrics))) if scheduler else None

    def why_end_all(self) -> str | None:
        return _reason(self._stop.judge_sweep())

    def tell(self, name: str) -> None:
        """Of a trial that has ended."""
        trial = self._snapshot.journal.histories[name]
        assert self._plan is not None
        assert isinstance(trial.spec, TrialSpec)
        metrics: dict[str, Any] | None = None
        if trial.state is State.FINISHED:
            self._judging.release()  # No validation has returned, and perhaps none ever will.
            row = Ranking(self._snapshot).row(name)
            metrics = thaw(row.trial_metrics) if row else {}
        self._plan.searcher._tell(trial.spec.index, metrics, stopped_early=trial.stopped_early)

    def _replay(self, seed: int, trials: Histories) -> None:
        assert self._plan is not None
        searcher, remembers = self._plan.searcher, self._plan.scheduler or self._stop.has_memory
        searcher._start(seed)
        for name, trial in trials.items():
            assert isinstance(trial.spec, TrialSpec)
            searcher._recall(trial.spec.index, loads(trial.spec.pickled))
            # A trial that starts over has no past, though its metrics file does.
            if remembers and (trial.last or trial.open_attempt):
                validations = [done for done in trial.validations if not done.fault]
                results: list[Row | Validation] = [*self._snapshot.of(name).rows(), *validations]
                for result in results:
                    self.judge(name, result, is_replay=True)
        for name, trial in trials.items():
            if trial.is_terminal:
                self.tell(name)
