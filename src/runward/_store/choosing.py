"""Which checkpoint a person means by a run's latest, its best, or a name."""

from runward._core.ranking import result_checkpoint
from runward._core.training.retention import best
from runward._model.checkpoints import KeptCheckpoint
from runward._model.errors import RunwardError, UsageError
from runward._store.ranking import Ranking
from runward._store.snapshot import Snapshot


def chosen_checkpoint(
    snapshot: Snapshot, *, is_best: bool, name: str | None = None
) -> tuple[Snapshot, KeptCheckpoint]:
    """With the run or the trial that has it."""
    snapshot = _best_trial(snapshot, is_best) if snapshot.kind == "sweep" else snapshot
    return snapshot, _chosen(snapshot, is_best, name)


def _best_trial(sweep: Snapshot, is_best: bool) -> Snapshot:
    if not is_best:
        raise UsageError(f"{sweep.folder.name} is a sweep: ask for its best, or name a trial")
    if not (ranked := Ranking(sweep).best_first(sweep.trials)):
        raise RunwardError(f"no one trial of {sweep.folder.name} is best: name one")
    return sweep.of(ranked[0][0])


def _chosen(snapshot: Snapshot, is_best: bool, name: str | None) -> KeptCheckpoint:
    run, ranking, objective = snapshot.present(), Ranking(snapshot), snapshot.retention.objective
    kept = {each.manifest.name: each for each in run.checkpoints.values()}
    if not kept:
        raise RunwardError(f"{snapshot.folder.name} has no checkpoint")
    if name and name not in kept:
        raise UsageError(f"{snapshot.folder.name} has no {name!r}, only {', '.join(kept)}")
    if name:
        return kept[name]
    if is_best and not ranking.objectives:
        if objective is None:
            raise UsageError(
                f"{snapshot.folder.name} has no checkpoint_score_attribute, so none is best. "
                "By default, the latest is taken"
            )
        found = best(kept.values(), objective)
    else:
        found = result_checkpoint(run, ranking.row(snapshot.folder.run) if is_best else None)
    if found is None:
        raise RunwardError(f"no checkpoint of {snapshot.folder.name} has that score")
    return found
