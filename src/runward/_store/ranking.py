"""A sweep's trials in order of merit. Every view of the best trial comes from here."""

from collections.abc import Iterable
from operator import itemgetter

from runward._core import ranking
from runward._model.records import ROOT
from runward._model.reports import Row
from runward._model.spec import Objective, SweepSpec
from runward._model.states import State
from runward._store.metrics import last_row_with
from runward._store.snapshot import Snapshot


class Ranking:
    """Ranks trials by one objective."""

    def __init__(self, snapshot: Snapshot, objective: Objective | None = None) -> None:
        """The snapshot is of the sweep, or of a trial. By default the objective is the sweep's."""
        self._snapshot, self._runs = snapshot, snapshot.tree
        root = self._runs[ROOT].spec
        self.objective = objective or (root.objective if isinstance(root, SweepSpec) else None)
        metric = self.objective.metric if self.objective and snapshot.training.validation else None
        self._is_validated = metric is not None and snapshot.is_validated(metric)

    def row(self, name: str) -> Row | None:
        """What a trial is ranked on: its best validation, or its last report with the metric."""
        run, objective = self._runs[name], self.objective
        last = run.last if run.is_terminal else self._snapshot.of(name).last
        if objective and self._is_validated:
            return ranking.best_validation(run, objective, last)
        if objective is None or last is None or ranking.has(last, objective.metric):
            return last
        path = self._snapshot.folder.of(name).metrics(0)
        return ranking.joined(last_row_with(path, objective.metric, last, run.first_attempt), last)

    def best_row(self, name: str) -> Row | None:
        """A trial's best report by the objective, wherever it came."""
        if (objective := self.objective) is None or self._is_validated:
            return self.row(name)
        rows = self._snapshot.of(name).rows()
        return max(rows, key=lambda row: ranking.merit(row, objective), default=None)

    def best_first(self, names: Iterable[str], *, by_best: bool = False) -> list[tuple[str, Row]]:
        """Those of these trials that have a score. One that has failed doesn't compete."""
        if (objective := self.objective) is None:
            return []
        competing = (name for name in names if self._runs[name].state is not State.ERRORED)
        scored = [
            (merit, name, row)
            for name in competing
            if (row := self.best_row(name) if by_best else self.row(name))
            and (merit := ranking.merit(row, objective))[0]
        ]
        return [(name, row) for _, name, row in sorted(scored, key=itemgetter(0), reverse=True)]
