"""Deleting a run that has ended, or some of its checkpoints. Only runward's own files go.

Checkpoints go first, each manifest before its files, and the journal last. So after a kill at any
point the run reads as it ended, less what is gone, and the same command goes on from there.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from runward._core.ranking import result_checkpoint
from runward._model.checkpoints import CheckpointStatus, Manifest
from runward._model.cleaning import Extent, Keep
from runward._model.errors import RunwardError, UsageError
from runward._model.records import ROOT
from runward._model.states import State
from runward._os.threads import run_to_end
from runward._store import removal
from runward._store.chains import yet_to_start_from
from runward._store.checkpoints import deleted, inventory, marker, remote
from runward._store.checkpoints.bucket import ONCE, Bucket
from runward._store.checkpoints.pins import being_read, manifest_path
from runward._store.checkpoints.store import store_for
from runward._store.choosing import best_checkpoints, none_is_best
from runward._store.folder import Folder, is_url
from runward._store.journal.segments import last_holder
from runward._store.ranking import Ranking
from runward._store.snapshot import Snapshot


class Outside(Protocol):
    """Files that runward has made for a run in a folder that is not the run's."""

    @property
    def freed_bytes(self) -> int: ...

    def delete(self) -> str | None:
        """Returns where that folder is, if other files keep it from going too."""


class Plan(NamedTuple):
    """What is to go of one run. `perform` returns the places where others' files are left."""

    name: str
    status: str
    extent: Extent
    perform: Callable[[], list[str]]


_Doomed = list[tuple[Folder, Manifest]]


def check(snapshot: Snapshot, keep: Keep) -> None:
    """Refuse what a mirror can tell as well as its run."""
    root, folder = snapshot.of(ROOT), snapshot.folder.of(ROOT)
    if folder.root.stat().st_uid != os.geteuid():
        raise UsageError(f"{folder.name} is another user's")
    if not root.run.is_terminal or root.tree.may_be_queued:
        raise UsageError(
            f"{folder.name} is {root.status}, and may go on. First end it with: "
            f"runward abort {folder.handle}"
        )
    if keep is None and snapshot.folder.run != ROOT:
        raise UsageError(
            f"{snapshot.folder.name} is a part of {folder.name}, and goes only with that"
        )
    if keep is None and folder.root.is_symlink():
        raise UsageError(
            f"{folder.name} is a link to {folder.root.resolve()}. To delete the run, give that path"
        )


def plan(snapshot: Snapshot, keep: Keep, outside: Iterable[Outside]) -> Plan:
    """What is `outside` goes only with the whole run. Raises if the run's URL is out of reach."""
    check(snapshot, keep)
    if snapshot.tree.root.state is State.FINISHED and (fork := yet_to_start_from(snapshot.folder)):
        raise UsageError(
            f"{fork.name} has yet to take its checkpoint from {snapshot.folder.root.name}. Wait "
            f"until it has begun, or end it with: runward abort {fork.handle}"
        )
    if keep is None:
        return _of_run(snapshot, list(outside))
    doomed = _checkpoints_of(snapshot, keep)
    if doomed and (url := _foreign_url(snapshot)):
        raise UsageError(
            f"{url} is not marked as {snapshot.folder.root.name}'s. Another folder may have it, "
            "or the environment may name another server"
        )

    def perform() -> list[str]:
        _delete_checkpoints(snapshot, [] if _foreign_url(snapshot) else doomed)
        return []

    freed = removal.bytes_freed_by(_files_of(doomed))
    extent = Extent("checkpoints", len(doomed), freed, _count_at_url(doomed))
    return Plan(snapshot.folder.name, snapshot.status, extent, perform)


def started_again(folder: Folder) -> RunwardError:
    return RunwardError(
        f"{folder.root.name} has been started again meanwhile, so no more of it is deleted"
    )


def _of_run(snapshot: Snapshot, outside: list[Outside]) -> Plan:
    root = snapshot.folder
    if read := next((part for part in map(root.of, snapshot.tree) if being_read(part)), None):
        raise UsageError(f"a process is reading a checkpoint of {read.name}")
    foreign_url = _foreign_url(snapshot)
    present = [] if foreign_url else _checkpoints_of(snapshot, frozenset())
    runs = snapshot.tree.items()
    known = [(root.of(name), x.manifest) for name, run in runs for x in run.checkpoints.values()]

    def perform() -> list[str]:
        is_url_ours = not (foreign_url or _foreign_url(snapshot))
        _delete_checkpoints(snapshot, present if is_url_ours else [])
        run_to_end(_delete_remains(snapshot, known if is_url_ours else []))
        left: list[str] = []
        for each in outside:
            _check_unchanged(snapshot)
            left += filter(None, [each.delete()])
        _check_unchanged(snapshot)
        removal.remove_files(snapshot, removal.own_files(snapshot))
        _check_unchanged(snapshot)
        if is_url_ours:
            _give_up_url(snapshot)
            _check_unchanged(snapshot)
        return left + removal.remove_journal(root.root)

    freed = removal.bytes_freed_by([*_files_of(known), *removal.own_files(snapshot), root.journal])
    freed += sum(each.freed_bytes for each in outside)
    warned_of = foreign_url if known else None
    extent = Extent("run", len(present), freed, _count_at_url(present), warned_of)
    return Plan(root.name, snapshot.status, extent, perform)


def _checkpoints_of(snapshot: Snapshot, keep: Collection[str]) -> _Doomed:
    """A sweep's trials each keep their own. One whose deletion was cut short goes too."""
    doomed = []
    for part in snapshot.with_trials():
        present = part.present().checkpoints
        if absent := [x.manifest for at, x in part.run.checkpoints.items() if at not in present]:
            doomed += [(part.folder, x) for x in _cut_short(part, absent)]
        if len(present) > bool(keep):
            kept = _kept(part, keep)
            others = (each.manifest for index, each in present.items() if index not in kept)
            doomed += [(part.folder, x) for x in others if not x.location.startswith("file://")]
    return doomed


def _cut_short(part: Snapshot, manifests: list[Manifest]) -> list[Manifest]:
    """Those that have lost their manifest, which goes first, but not their inventory.

    Some S3 servers go on listing a folder that has been emptied.
    """
    if url := remote.url_of(part.training.storage_url, part.folder.run):
        bucket, keyed = Bucket(url, backoff=ONCE), {remote.key_of(url, x): x for x in manifests}
        named = (key for key in bucket.names_in("inventory") if key in keyed)
        keys = (key for key in named if bucket.has_files(f"inventory/{key}"))
        return [keyed[key] for key in keys if bucket.read(remote.manifest_of(key)) is None]
    listed = (each for each in manifests if inventory.has(part.folder, each.name))
    return [each for each in listed if not manifest_path(part.folder, each.name).exists()]


def _count_at_url(doomed: _Doomed) -> int:
    return sum(is_url(manifest.location) for _, manifest in doomed)


def _kept(part: Snapshot, keep: Collection[str]) -> set[int]:
    run, ranking = part.present(), Ranking(part)
    found = list(run.checkpoints.values())
    kept = [each for each in found if each.status is CheckpointStatus.PENDING_VALIDATION]
    if "last" in keep:  # What `resume` takes, what it falls back on, and what `Result` gives.
        resumable = [each for each in found if each.manifest.is_resumable]
        kept += resumable[-1:] + [x for x in resumable if not x.manifest.is_suspect][-1:]
        kept += filter(None, [result_checkpoint(run, None)])
    if "best" in keep:
        top = best_checkpoints(part)
        if not top and len({each.manifest.index for each in kept}) < len(found):
            raise none_is_best(part)
        ranked = (
            result_checkpoint(run, ranking.row(part.folder.run)) if ranking.objectives else None
        )
        kept += [*top, *filter(None, [ranked])]
    return {each.manifest.index for each in kept}


def _check_unchanged(snapshot: Snapshot) -> None:
    """Asked before each step: a person may be slow to agree, and deleting may take minutes."""
    if last_holder(snapshot.folder.journal) != snapshot.journal.holder:
        raise started_again(snapshot.folder)


def _delete_checkpoints(snapshot: Snapshot, doomed: _Doomed) -> None:
    for folder, manifest in doomed:
        _check_unchanged(snapshot)
        deleted.note(folder, manifest.index)
        run_to_end(store_for(folder, snapshot.training).delete(manifest))
        if url := remote.url_of(snapshot.training.storage_url, folder.run):
            bucket, key = Bucket(url, backoff=ONCE), remote.key_of(url, manifest)
            if bucket.read(remote.manifest_of(key)) or bucket.has_files(f"inventory/{key}"):
                raise RunwardError(f"{manifest.location} could not be deleted")


async def _delete_remains(snapshot: Snapshot, known: _Doomed) -> None:
    """The records of checkpoints that are elsewhere, and those that the journal never heard of."""
    for folder, manifest in known:
        _check_unchanged(snapshot)
        await store_for(folder, snapshot.training).delete(manifest)
    for name in snapshot.tree if snapshot.tree.root.spec.training else ():
        _check_unchanged(snapshot)
        store = store_for(snapshot.folder.of(name), None)
        for manifest in store.in_folder(is_live=False).manifests:
            await store.delete(manifest)


def _foreign_url(snapshot: Snapshot) -> str | None:
    """Raises if the URL is out of reach, as the run's folder is the only record of its files."""
    spec = snapshot.tree.root.spec.training
    if not (spec and spec.storage_url):
        return None
    owner = marker.read(Bucket(spec.storage_url, backoff=ONCE))
    is_ours = owner and marker.is_held_by(owner, marker.claimant(snapshot.folder, spec))
    return None if is_ours else spec.storage_url


def _give_up_url(snapshot: Snapshot) -> None:
    spec = snapshot.tree.root.spec.training
    if spec and spec.storage_url:
        for name in (*snapshot.trials, ROOT):
            Bucket(str(remote.url_of(spec.storage_url, name)), backoff=ONCE).remove(remote.MARKER)


def _files_of(doomed: _Doomed) -> Iterator[Path]:
    for folder, manifest in doomed:
        names = [x for x in inventory.read(folder, manifest.name) if not x.endswith("/")]
        for home in (folder.checkpoints, *folder.views.glob("rank-*")):
            yield from (home / manifest.name / name for name in names)
