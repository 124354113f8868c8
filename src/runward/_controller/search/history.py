"""What searchers, schedulers and stop rules are told of trials that have run."""

import heapq
from collections.abc import Iterator
from typing import Any

from runward._core.history import History, Validation
from runward._model.data import Data
from runward._model.reports import Row
from runward._model.spec import TrialSpec
from runward._model.states import State
from runward._store.ranking import Ranking
from runward._store.snapshot import Snapshot
from runward._values.metrics import thaw


class Ended(Data, frozen=True):
    """How a trial has ended."""

    name: str
    spec: TrialSpec
    metrics: dict[str, Any] | None
    """Those that it is ranked on. None if it did not finish."""
    stopped_early: bool


def result_of(sweep: Snapshot, name: str) -> Ended:
    trial, metrics = sweep.tree[name], None
    if trial.state is State.FINISHED:
        row = Ranking(sweep).row(name)
        metrics = thaw(row.trial_metrics) if row else {}
    return Ended(name, spec_of(trial), metrics, trial.stopped_early)


def spec_of(trial: History) -> TrialSpec:
    assert isinstance(trial.spec, TrialSpec)
    return trial.spec


def passed(run: History) -> list[Validation]:
    return [done for done in run.validations if not done.fault]


def results_of(sweep: Snapshot, name: str) -> list[Row | Validation]:
    """A trial that starts over has no past, though its metrics file does."""
    trial = sweep.tree[name]
    if not (trial.last or trial.open_attempt):
        return []
    rows = [row for row in sweep.of(name).rows() if row.attempt < trial.next_attempt]
    return [*rows, *passed(trial)]


def past_of(sweep: Snapshot) -> Iterator[tuple[str, Row | Validation | Ended | None]]:
    """All the trials' results and endings, in the order of their times. None is a trial's start.

    A trial's reports are read only when it starts, so few are in memory at once.
    """

    def own(name: str, trial: History) -> Iterator[tuple[float, str, Any]]:
        yield trial.created_at, name, None
        for result in results_of(sweep, name):
            yield (result.time if isinstance(result, Row) else result.row.time), name, result
        if trial.is_terminal:
            yield trial.updated_at, name, result_of(sweep, name)

    merged = heapq.merge(*(own(*item) for item in sweep.trials.items()), key=lambda each: each[0])
    return ((name, what) for _, name, what in merged)
