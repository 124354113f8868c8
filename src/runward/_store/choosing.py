"""Which checkpoint a person means by a run's latest, its best, or a name."""

from contextlib import suppress
from pathlib import Path

from runward._core.ranking import result_checkpoint
from runward._core.training.retention import best
from runward._model.checkpoints import KeptCheckpoint, SaveKind
from runward._model.errors import RunwardError, UsageError
from runward._model.spec import Objective, StartingPoint
from runward._store.finding import find_run
from runward._store.ranking import Ranking
from runward._store.snapshot import Snapshot
from runward._values.fingerprint import digest


def chosen_checkpoint(
    snapshot: Snapshot, *, is_best: bool, name: str | None = None
) -> tuple[Snapshot, KeptCheckpoint]:
    """With the run or the trial that has it."""
    owner = _best_trial(snapshot, is_best) if snapshot.kind == "sweep" else snapshot
    found = _chosen(owner, is_best, name)
    if found is None and owner is not snapshot:  # The trial has a score, but its checkpoints none.
        found = result_checkpoint(owner.present(), Ranking(owner).row(owner.folder.run))
    if found is None:
        raise none_is_best(owner)
    return owner, found


def _best_trial(sweep: Snapshot, is_best: bool) -> Snapshot:
    if not is_best:
        raise UsageError(f"{sweep.folder.name} is a sweep: ask for its best, or name a trial")
    if not (ranked := Ranking(sweep).best_first(sweep.trials)):
        raise RunwardError(f"no one trial of {sweep.folder.name} is best: name one")
    return sweep.of(ranked[0][0])


def _chosen(snapshot: Snapshot, is_best: bool, name: str | None) -> KeptCheckpoint | None:
    run = snapshot.present()
    kept = {each.manifest.name: each for each in run.checkpoints.values()}
    if not kept:
        raise RunwardError(f"{snapshot.folder.name} has no checkpoint")
    if name and name not in kept:
        raise UsageError(f"{snapshot.folder.name} has no {name!r}, only {', '.join(kept)}")
    if name:
        return kept[name]
    return next(iter(best_checkpoints(snapshot)), None) if is_best else result_checkpoint(run, None)


def best_checkpoints(snapshot: Snapshot) -> list[KeptCheckpoint]:
    """The best by each objective by which any has a score. The first is what `best` means."""
    kept = snapshot.present().checkpoints.values()
    return list(filter(None, (best(kept, each) for each in objectives_of(snapshot))))


def objectives_of(snapshot: Snapshot) -> list[Objective]:
    """What a run's or a trial's checkpoints are ranked on: their own metric, then the sweep's."""
    return [*filter(None, [snapshot.retention.objective]), *Ranking(snapshot).objectives]


def none_is_best(snapshot: Snapshot) -> UsageError:
    said = f"no checkpoint of {snapshot.folder.name} has a score"
    if objectives := objectives_of(snapshot):
        return UsageError(f"{said}: none was reported with a number for {objectives[0].metric!r}")
    return UsageError(
        f"{said}, so no checkpoint is best. To rank them, run it again with --metric NAME --mode "
        "min|max, or in Python with a checkpoint_score_attribute"
    )


def version_of(snapshot: Snapshot, kept: KeptCheckpoint) -> str:
    """A finished run that is started again makes its `State`'s last report anew, with no step."""
    manifest, place = kept.manifest, str(kept.manifest.index)
    if (state := manifest.state) and state.kind is not SaveKind.OWN:
        place = f"{kept.generation} {state.step} {manifest.row.report}"
    return digest(f"{snapshot.training.token} {snapshot.folder.run} {place}")


def is_at_its_source(start: StartingPoint) -> bool:
    """Whether the path that a run has started from is known to have that checkpoint still."""
    path = Path(start.source)
    with suppress(OSError, RunwardError):
        source = Snapshot.read(find_run(str(path.parent.parent)))
        return any(
            kept.manifest.name == path.name and version_of(source, kept) == start.version
            for kept in source.present().checkpoints.values()
        )
    return False
