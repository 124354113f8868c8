"""A sweep's trials as a table that can be sorted."""

import math
from functools import cached_property
from typing import Any, NamedTuple

from runward._core.lineage import lineage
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
        return list(dict.fromkeys([*(x.metric for x in self._ranking.objectives), *found]))

    @cached_property
    def metric(self) -> str | None:
        """The one that is plotted."""
        chosen = self._query.metric
        return chosen if chosen in self.metrics else next(iter(self.metrics), None)

    @cached_property
    def searched(self) -> list[str]:
        """The parameters in which trials differ."""
        names = dict.fromkeys(name for trial in self.trials for name in trial.parameters)
        return [
            name
            for name in names
            if len(self.trials) == 1 or len({repr(t.parameters.get(name)) for t in self.trials}) > 1
        ][:MAX_PARAMETERS]

    @property
    def columns(self) -> list[str]:
        metrics = sorted(self.metrics, key=lambda name: name != self.metric)[:MAX_METRICS]
        return [
            *("trial", "status", "reports"),
            *(f"metric:{name}" for name in metrics),
            *(f"config:{name}" for name in self.searched),
        ]

    @property
    def sorting(self) -> tuple[str, str]:
        """A column and an order. Until one is chosen, the best trial comes first."""
        if self._query.sort or not self.objective:
            return self._query.sort or "trial", self._query.order
        return f"metric:{self.objective.metric}", "desc" if self.objective.mode == "max" else "asc"

    def in_order(self) -> list[Trial]:
        """Whichever the order, trials with no value or with NaN come last."""
        column, order = self.sorting
        valued = [trial for trial in self.trials if not is_blank(trial.cell(column))]
        valued.sort(key=lambda trial: sort_key(trial.cell(column)), reverse=order == "desc")
        if not self._query.sort and self.front:
            valued.sort(key=lambda trial: trial.name not in self.front)
        elif not self._query.sort and self.objective:
            valued.sort(key=lambda trial: trial.has_failed)  # They don't compete.
        return valued + [trial for trial in self.trials if is_blank(trial.cell(column))]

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


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def sort_key(value: Any) -> tuple[bool, Any]:
    """Numbers by size, and then the rest as text."""
    return (False, value) if isinstance(value, int | float) else (True, str(value))
