"""A sweep's trials as a table that can be sorted."""

import math
from functools import cached_property
from typing import Any, NamedTuple

from runward._core.lineage import lineage
from runward._dashboard.cells import is_blank, sorted_by
from runward._dashboard.importance import importance
from runward._dashboard.query import Query
from runward._model.spec import SweepSpec
from runward._model.states import State
from runward._present.trial_failures import parameters
from runward._store.ranking import Ranking
from runward._store.snapshot import Snapshot
from runward._values.metrics import flatten, number, thaw

MAX_PARAMETERS = 12
MAX_METRICS = 4
"""As columns. Any metric can be chosen, and then comes first."""


class Trial(NamedTuple):
    """One row of a sweep's table."""

    name: str
    snapshot: Snapshot
    reports: int
    parameters: dict[str, Any]
    metrics: dict[str, float]
    """Of the report that the trial is ranked on."""

    def cell(self, column: str) -> Any:
        group, _, name = column.partition(":")
        if group in ("metric", "config"):
            return (self.metrics if group == "metric" else self.parameters).get(name)
        plain = {"status": self.snapshot.status, "reports": self.reports}
        return plain.get(column, self.name)

    @property
    def has_failed(self) -> bool:
        return self.snapshot.run.state is State.ERRORED


class TrialTable:
    """A sweep's trials, with the columns that tell them apart."""

    def __init__(self, sweep: Snapshot, query: Query) -> None:
        assert isinstance(sweep.run.spec, SweepSpec)
        self.objective, self._query = sweep.run.spec.objective, query
        self._ranking = Ranking(sweep)
        self.objectives, self.repeat = self._ranking.objectives, self._ranking.repeat
        self.experiment = sweep.training.experiment
        self.trials = [self._trial(sweep.of(name)) for name in sweep.trials]
        ranked = self._ranking.best_first(sweep.trials)
        self.best = ranked[0][0] if ranked else None
        self.trade_offs = [objective.metric for objective in sweep.run.spec.trade_offs]
        self.front = [
            name for name, _ in self._ranking.front(sweep.trials if self.trade_offs else ())
        ]
        self.lineage = lineage(sweep.trials, self.best) if self.best else []

    @cached_property
    def metrics(self) -> list[str]:
        """Every numeric one, with the objectives first."""
        found = dict.fromkeys(name for trial in self.trials for name in trial.metrics)
        return list(dict.fromkeys([*(x.metric for x in self.objectives), *found]))

    @cached_property
    def metric(self) -> str | None:
        """The one that is plotted."""
        chosen = self._query.metric
        return chosen if chosen in self.metrics else next(iter(self.metrics), None)

    @cached_property
    def searched(self) -> list[str]:
        """The parameters in which trials differ: by importance, if not all can be shown."""
        names = dict.fromkeys(name for trial in self.trials for name in trial.parameters)
        varied = [
            name
            for name in names
            if len(self.trials) == 1 or len({repr(t.parameters.get(name)) for t in self.trials}) > 1
        ]
        if len(varied) > MAX_PARAMETERS:
            results = self._results()
            varied.sort(key=lambda name: -self._importance(name, results))
        return varied

    @cached_property
    def parameters(self) -> list[str]:
        """Those that are shown. Any can be chosen, and then comes first."""
        chosen = self._query.parameter
        return sorted(self.searched, key=lambda name: name != chosen)[:MAX_PARAMETERS]

    @property
    def columns(self) -> list[str]:
        metrics = sorted(self.metrics, key=lambda name: name != self.metric)[:MAX_METRICS]
        return [
            *("trial", "status", "reports"),
            *(f"metric:{name}" for name in metrics),
            *(f"config:{name}" for name in self.parameters),
        ]

    @property
    def sorting(self) -> tuple[str, str]:
        """A column and an order. Until one is chosen, the best trial comes first."""
        return (self._query.sort, self._query.order) if self._query.sort else self._by_merit

    def in_order(self) -> list[Trial]:
        if not self._query.sort:
            return self.best_first()
        return sorted_by(self.trials, lambda trial: trial.cell(self._query.sort), self._query.order)

    def best_first(self) -> list[Trial]:
        column, order = self._by_merit
        trials = sorted_by(self.trials, lambda trial: trial.cell(column), order)
        if self.front:
            trials.sort(key=lambda trial: trial.name not in self.front)
        elif self.objective:  # Those that have failed don't compete.
            trials.sort(key=lambda trial: trial.has_failed or is_blank(trial.cell(column)))
        return trials

    @property
    def _by_merit(self) -> tuple[str, str]:
        if not self.objective:
            return "trial", "asc"
        return f"metric:{self.objective.metric}", "desc" if self.objective.mode == "max" else "asc"

    def _results(self) -> list[tuple[Trial, float]]:
        """Each trial's value of the plotted metric. To fail or diverge is the worst result."""
        is_maximised = any(x.metric == self.metric and x.mode == "max" for x in self.objectives)
        worst = -math.inf if is_maximised else math.inf
        values = [(trial, trial.metrics.get(self.metric or "")) for trial in self.trials]
        return [
            (trial, worst if value is None or math.isnan(value) else value)
            for trial, value in values
            if value is not None or trial.has_failed
        ]

    @staticmethod
    def _importance(parameter: str, results: list[tuple[Trial, float]]) -> float:
        values = [trial.parameters.get(parameter) for trial, _ in results]
        return importance(values, [result for _, result in results])

    def _trial(self, snapshot: Snapshot) -> Trial:
        last = snapshot.last
        row = self._ranking.row(snapshot.folder.run)
        flat = flatten(row.metrics) if row else {}
        metrics = {name: value for name in flat if (value := number(flat, name)) is not None}
        if row and self.objective:  # It may be one of the counters that a trial gets.
            name = self.objective.metric
            if (value := number(row.trial_metrics, name)) is not None:
                metrics[name] = value
        config = thaw(parameters(snapshot.run))
        return Trial(snapshot.folder.run, snapshot, last.report if last else 0, config, metrics)
