"""A sweep's trials in order of merit. Every view of the best trial comes from here."""

from collections import defaultdict
from collections.abc import Iterable

from runward._core import ranking
from runward._model.records import ROOT
from runward._model.reports import Row
from runward._model.spec import Objective, SweepSpec, TrialSpec
from runward._model.states import State
from runward._store.metrics import last_row_with
from runward._store.snapshot import Snapshot


class Ranking:
    """Ranks trials by one objective, or finds those that are best by several."""

    def __init__(self, snapshot: Snapshot, objective: Objective | None = None) -> None:
        """The snapshot is of the sweep, or of a trial. By default the objective is the sweep's."""
        self._snapshot, self._runs = snapshot, snapshot.tree
        root = self._runs[ROOT].spec
        own, self.repeat = (
            (root.objectives, root.repeat) if isinstance(root, SweepSpec) else ((), 1)
        )
        self.objectives = (objective,) if objective else own
        self.objective = self.objectives[0] if len(self.objectives) == 1 else None
        candidates = self.objectives if self.objectives and snapshot.training.validation else ()
        self._validated = next((x for x in candidates if snapshot.is_validated(x.metric)), None)

    def row(self, name: str) -> Row | None:
        """What a trial is ranked on: its best validation, or its last report with the metric."""
        run = self._runs[name]
        row = last = run.last if run.is_terminal else self._snapshot.of(name).last
        if self._validated:
            return ranking.best_validation(run, self._validated, last)
        for objective in self.objectives:
            if row and last and not ranking.has(row, objective.metric):
                path = self._snapshot.folder.of(name).metrics(0)
                scored = last_row_with(path, objective.metric, last, run.first_scored_attempt)
                row = ranking.joined(scored, row, keeping=[x.metric for x in self.objectives])
        return row

    def best_row(self, name: str) -> Row | None:
        """A trial's best report by the objective, wherever it came since the trial was cloned."""
        if (objective := self.objective) is None or self._validated:
            return self.row(name)
        first = self._runs[name].first_scored_attempt
        rows = (row for row in self._snapshot.of(name).rows() if row.attempt >= first)
        return max(rows, key=lambda row: ranking.merit(row, objective), default=self.row(name))

    def best_first(self, names: Iterable[str], *, by_best: bool = False) -> list[tuple[str, Row]]:
        """Those of these trials that have a score. One that has failed doesn't compete.

        Repeats of one config rank together, on their mean. A config that lacks the score of a
        repeat, as when one has diverged, comes after all that have every one.
        """
        if (objective := self.objective) is None:
            return []
        scored = [
            (merit[1], name, row)
            for name in self._competing(names)
            if (row := self.best_row(name) if by_best else self.row(name))
            and (merit := ranking.merit(row, objective))[0]
        ]
        scored.sort(key=lambda each: (each[0], not self._is_mere_copy(each[1])), reverse=True)
        if self.repeat > 1:
            means = self._means({name: [value] for value, name, _ in scored})
            scored.sort(key=lambda each: means[each[1]], reverse=True)
        return [(name, row) for _, name, row in scored]

    def front(self, names: Iterable[str]) -> list[tuple[str, Row]]:
        """The trials that no other beats by every objective, best first by the first."""
        competing = self._competing(names if self.objectives else ())
        rows = {name: row for name in competing if (row := self.row(name))}
        merits = {name: [ranking.merit(rows[name], x) for x in self.objectives] for name in rows}
        points = {
            name: [value for _, value in own]
            for name, own in merits.items()
            if all(is_scored for is_scored, _ in own)
        }
        if self.repeat > 1:
            means = self._means(points)
            has_whole = any(is_whole for is_whole, _ in means.values())
            points = {
                name: mean for name, (is_whole, mean) in means.items() if is_whole is has_whole
            }
        return [(name, rows[name]) for name in ranking.undominated(points)]

    def group_of(self, name: str) -> int:
        """A number that the repeats of one config share."""
        spec = self._runs[name].spec
        assert isinstance(spec, TrialSpec)
        return spec.index // self.repeat

    def _means(self, points: dict[str, list[float]]) -> dict[str, tuple[bool, list[float]]]:
        """For each trial, whether all the repeats of its config have scores, and their means."""
        groups: dict[int, list[list[float]]] = defaultdict(list)
        for name, point in points.items():
            groups[self.group_of(name)].append(point)
        means = {
            at: (len(own) == self.repeat, [sum(each) / len(own) for each in zip(*own, strict=True)])
            for at, own in groups.items()
        }
        return {name: means[self.group_of(name)] for name in points}

    def _is_mere_copy(self, name: str) -> bool:
        """A clone that has not trained has its donor's score, and comes after it."""
        return bool((turns := self._runs[name].turns) and turns.is_untried)

    def _competing(self, names: Iterable[str]) -> Iterable[str]:
        return (name for name in names if self._runs[name].state is not State.ERRORED)
