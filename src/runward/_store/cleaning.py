"""Deleting a run that has ended, or some of its checkpoints. Only runward's own files go.

Checkpoints go first, each manifest before its files, and the journal last. So after a kill at any
point the run reads as it ended, less what is gone, and the same command goes on from there.
"""

import asyncio
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from runward._core.ranking import result_checkpoint
from runward._core.training.retention import best
from runward._model.checkpoints import CheckpointStatus, Manifest
from runward._model.errors import RunwardError, UsageError
from runward._model.records import ROOT
from runward._store import files
from runward._store.checkpoints import inventory, marker, remote
from runward._store.checkpoints.bucket import ONCE, Bucket
from runward._store.checkpoints.pins import being_read
from runward._store.checkpoints.store import store_for
from runward._store.code.source import holds_only_copies
from runward._store.folder import Folder, is_url
from runward._store.ranking import Ranking
from runward._store.snapshot import Snapshot

_HEX = "[0-9a-f]+"
_OF_EACH_PART = {
    ".": r"error\.txt|polled|mailbox|returned-\d+-\w+\.(json|pickle|txt)",
    "logs": r"(rank-\d+|validation-.+)\.log|attempt-\d+\.(out|err|log)",
    "metrics": r"rank-\d+\.jsonl",
    "job": r"script|attempt-\d+\.(sh|out|err|log|claim|outcome|starts)|\..+\.direct(\.sh)?",
    "views/rank-*": rf"{_HEX}\.start",
}
_OF_THE_ROOT = {
    ".": r"requests|standby|trackers|awaited-by|controller\.log",
    "code": rf"{_HEX}\.(pickle|start|source)|\.uses",
    "provenance": rf"{_HEX}\.(json|diff|py)|\.{_HEX}\.draft",
    "results": r"index-\d+\.jsonl|worker_.+\.msgpack",
}
"""By folder, the names that are runward's."""
_FOLDERS = (
    "checkpoints",
    "manifests",
    "inventory",
    "views",
    "logs",
    "metrics",
    "job",
    "code",
    "provenance",
    "results",
    ".",
)


class Deletion(NamedTuple):
    """What is to go of one run. With no `files`, the run itself stays."""

    snapshot: Snapshot
    checkpoints: list[tuple[Folder, Manifest]]
    files: list[Path]

    @property
    def freed_bytes(self) -> int:
        """On this machine. A file that has a hard link elsewhere frees nothing."""
        own = (x for folder, each in self.checkpoints for x in _files_of(folder, each))
        found = [os.lstat(x) for x in (*own, *_below(self.files)) if os.path.lexists(x)]
        links = Counter(each.st_ino for each in found)
        return sum({x.st_ino: x.st_size for x in found if links[x.st_ino] >= x.st_nlink}.values())

    @property
    def at_url(self) -> int:
        return sum(is_url(manifest.location) for _, manifest in self.checkpoints)


def of_run(snapshot: Snapshot) -> Deletion:
    _check_ended(snapshot)
    root = snapshot.folder
    if root.run != ROOT:
        raise UsageError(f"{root.name} is a part of {root.root.name}, and goes only with that")
    parts = [root.of(name) for name in snapshot.tree]
    if read := next((part for part in parts if being_read(part)), None):
        raise UsageError(f"a process is reading a checkpoint of {read.name}")
    own = [path for part in parts for path in _named_in(part.path, _OF_EACH_PART)]
    own += _named_in(root.root, _OF_THE_ROOT)
    own = [x for x in own if x.suffix != ".source" or holds_only_copies(x)]
    own = [x for x in own if x.parent.resolve().is_relative_to(root.root.resolve())]
    runs = snapshot.tree.items()
    kept = [(root.of(name), x.manifest) for name, run in runs for x in run.checkpoints.values()]
    return Deletion(snapshot, kept, [*own, root.journal])


def of_checkpoints(snapshot: Snapshot, keep: Collection[str]) -> Deletion:
    """`keep` may have "best" and "last". A sweep's trials each keep their own."""
    _check_ended(snapshot)
    doomed = []
    for part in snapshot.with_trials():
        present = part.present().checkpoints
        if len(present) > bool(keep):
            kept = _kept(part, keep)
            others = (each.manifest for index, each in present.items() if index not in kept)
            doomed += [(part.folder, x) for x in others if not x.location.startswith("file://")]
    return Deletion(snapshot, doomed, [])


def perform(deletion: Deletion) -> None:
    snapshot, root = deletion.snapshot, deletion.snapshot.folder.of(ROOT)
    now = Snapshot.read(root)
    if (now.journal.segments, now.journal.holder) != (
        snapshot.journal.segments,
        snapshot.journal.holder,
    ):
        raise RunwardError(f"{root.name} has been started again meanwhile, and is left as it is")
    asyncio.run(_delete_checkpoints(deletion))
    if not deletion.files:
        return
    _give_up_url(snapshot)
    for path in deletion.files[:-1]:
        files.remove(path)
    aside = files.draft_of(root.journal)
    root.journal.rename(aside)
    files.remove(aside)
    for name in sorted(snapshot.tree, key=lambda name: name == ROOT):
        for folder in (*map(str, root.of(name).views.glob("rank-*")), *_FOLDERS):
            with suppress(OSError):  # Only if it is empty.
                (root.of(name).path / folder).rmdir()


def _named_in(home: Path, patterns: dict[str, str]) -> Iterator[Path]:
    for folder, pattern in patterns.items():
        yield from (x for x in home.glob(f"{folder}/*") if re.fullmatch(pattern, x.name))


def _check_ended(snapshot: Snapshot) -> None:
    root = snapshot.of(ROOT)
    if mirror := root.folder.mirror:
        raise UsageError(f"{root.folder.name} is on {mirror.site.host}: clean it up there")
    if root.folder.root.stat().st_uid != os.geteuid():
        raise UsageError(f"{root.folder.name} is another user's")
    if not root.run.is_terminal or root.tree.may_be_queued:
        raise UsageError(
            f"{root.folder.name} is {root.status}, and may go on. First end it with: "
            f"runward abort {root.folder.handle}"
        )


def _kept(part: Snapshot, keep: Collection[str]) -> set[int]:
    run, ranking = part.present(), Ranking(part)
    found = list(run.checkpoints.values())
    kept = [each for each in found if each.status is CheckpointStatus.PENDING_VALIDATION]
    if "last" in keep:  # What `resume` takes, what it falls back on, and what `Result` gives.
        resumable = [each for each in found if each.manifest.is_resumable]
        kept += resumable[-1:] + [x for x in resumable if not x.manifest.is_suspect][-1:]
        kept += filter(None, [result_checkpoint(run, None)])
    if "best" in keep:
        objectives = [*ranking.objectives, *filter(None, [part.retention.objective])]
        top = list(filter(None, (best(found, each) for each in objectives)))
        if not top and len({each.manifest.index for each in kept}) < len(found):
            raise UsageError(f"no checkpoint of {part.folder.name} has a score: use --keep last")
        ranked = (
            result_checkpoint(run, ranking.row(part.folder.run)) if ranking.objectives else None
        )
        kept += [*top, *filter(None, [ranked])]
    return {each.manifest.index for each in kept}


async def _delete_checkpoints(deletion: Deletion) -> None:
    snapshot = deletion.snapshot
    if (spec := snapshot.tree.root.spec.training) is None:
        return
    is_ours = _owns_url(snapshot)
    for folder, manifest in deletion.checkpoints:
        if is_ours or not spec.storage_url:
            await store_for(folder, spec).delete(manifest)
        if is_ours and (url := remote.url_of(spec.storage_url, folder.run)):
            name = remote.manifest_of(remote.key_of(url, manifest))
            if Bucket(url, backoff=ONCE).read(name) is not None:
                raise RunwardError(f"{url}/{name} could not be deleted")
    for name in snapshot.tree if deletion.files else ():
        folder = snapshot.folder.of(name)
        for manifest in store_for(folder, None).in_folder(is_live=False).manifests:
            await store_for(folder, None).delete(manifest)  # The journal never heard of it.


def _owns_url(snapshot: Snapshot) -> bool:
    """Raises if the URL is out of reach, as the run's folder is the only record of its files."""
    spec = snapshot.tree.root.spec.training
    if not (spec and spec.storage_url):
        return False
    owner = marker.read(Bucket(spec.storage_url, backoff=ONCE))
    return owner is not None and owner.token == spec.token


def _give_up_url(snapshot: Snapshot) -> None:
    if _owns_url(snapshot):
        for name in (*snapshot.trials, ROOT):
            url = remote.url_of(snapshot.training.storage_url, name)
            Bucket(str(url), backoff=ONCE).remove(remote.MARKER)


def _files_of(folder: Folder, manifest: Manifest) -> Iterator[Path]:
    names = [x for x in inventory.read(folder, manifest.name) if not x.endswith("/")]
    for home in (folder.checkpoints, *folder.views.glob("rank-*")):
        yield from (home / manifest.name / name for name in names)


def _below(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        is_folder = path.is_dir() and not path.is_symlink()
        names = files.names_below(path) if is_folder else [""]
        yield from (path / name for name in names if not name.endswith("/"))
