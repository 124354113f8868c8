"""A run's checkpoints as a table that can be sorted, and those of them that have won."""

from functools import cached_property
from typing import Any, NamedTuple

from runward._core.ranking import result_checkpoint
from runward._core.training.retention import best
from runward._dashboard.cells import sorted_by
from runward._dashboard.query import Query
from runward._model.checkpoints import KeptCheckpoint
from runward._model.spec import Objective
from runward._store.ranking import Ranking
from runward._store.snapshot import Snapshot
from runward._values.metrics import flatten, thaw

MAX_METRICS = 30


class Checkpoint(NamedTuple):
    """One row of a run's table."""

    kept: KeptCheckpoint
    path: str
    metrics: dict[str, Any]

    @classmethod
    def of(cls, snapshot: Snapshot, kept: KeptCheckpoint) -> "Checkpoint":
        path = snapshot.folder.locate(kept.manifest.location)
        return cls(kept, path, thaw(flatten(kept.metrics)))

    @property
    def name(self) -> str:
        return self.kept.manifest.name

    def cell(self, column: str) -> Any:
        if column.startswith("metric:"):
            value = self.metrics.get(column.removeprefix("metric:"))
            return value[0] if isinstance(value, list) and len(value) == 1 else value
        manifest = self.kept.manifest
        plain = {
            "status": self.kept.status.value,
            "attempt": manifest.row.attempt,
            "report": manifest.row.report,
            "committed": self.kept.committed_at,
        }
        return plain.get(column, manifest.index)


class Winner(NamedTuple):
    """A checkpoint that is singled out, and the objectives by which it is."""

    tag: str
    checkpoint: Checkpoint
    objectives: tuple[Objective, ...]


def result_of(trial: Snapshot) -> Winner | None:
    """The checkpoint that goes with the report on which a sweep ranks this trial."""
    ranking = Ranking(trial)
    if not ranking.objectives or (row := ranking.row(trial.folder.run)) is None:
        return None
    kept = result_checkpoint(trial.present(), row)
    return Winner("result", Checkpoint.of(trial, kept), ranking.objectives) if kept else None


class CheckpointTable:
    """The checkpoints that a run still has, with a column for each metric."""

    def __init__(self, snapshot: Snapshot, query: Query) -> None:
        self.sorting = (query.sort, query.order) if query.sort else ("checkpoint", "desc")
        kept, objective = snapshot.present().checkpoints.values(), snapshot.retention.objective
        self._rows = [Checkpoint.of(snapshot, each) for each in kept]
        self.validated = list(dict.fromkeys(x for each in kept for x in flatten(each.validated)))
        self.winners = []
        if snapshot.kind == "trial" and (result := result_of(snapshot)):
            self.winners.append(result)
        if objective and (top := best(kept, objective)):
            self.winners.append(Winner("best", Checkpoint.of(snapshot, top), (objective,)))

    @cached_property
    def metrics(self) -> list[str]:
        """Those that are scored come first, and then those that validations gave."""
        found = dict.fromkeys(name for row in self._rows for name in row.metrics)
        scored = [x.metric for winner in self.winners for x in winner.objectives]
        return [name for name in dict.fromkeys([*scored, *self.validated, *found]) if name in found]

    @property
    def metric_columns(self) -> list[str]:
        return [f"metric:{name}" for name in self.metrics[:MAX_METRICS]]

    def in_order(self) -> list[Checkpoint]:
        column, order = self.sorting
        return sorted_by(self._rows, lambda row: row.cell(column), order)
