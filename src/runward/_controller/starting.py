"""Choosing the checkpoint of another run that a run starts from: at its launch, or after a wait."""

from msgspec.structs import replace

from runward._model.errors import UsageError
from runward._model.spec import StartingPoint
from runward._store import files
from runward._store.choosing import chosen_checkpoint, none_is_best, version_of
from runward._store.code.pickles import save_all
from runward._store.code.starting import StartingFiles
from runward._store.folder import Folder
from runward._store.snapshot import Snapshot

BEST = ":best"

Start = tuple[StartingPoint, list[StartingFiles]]
"""A starting point, with the files that it names and that are yet to be saved."""


def check_source(asked: str, source: Snapshot) -> None:
    """Refuse what can be told before the source has finished."""
    name, is_best = source.folder.name, asked.endswith(BEST)
    if source.kind in ("job", "map"):
        raise UsageError(f"{name} is a {source.kind}, and has no checkpoint to start from")
    if source.kind == "sweep" and not is_best:
        raise UsageError(f"{name} is a sweep: start from {name}{BEST}, or name a trial")
    if source.kind == "train" and is_best and not source.retention.objective:
        raise none_is_best(source)


def start_in(asked: str, source: Snapshot) -> Start:
    check_source(asked, source)
    source, kept = chosen_checkpoint(source, is_best=(is_best := asked.endswith(BEST)))
    manifest, folder = kept.manifest, source.folder
    start, held = start_with(asked, _files_at(folder, manifest.location))
    start = replace(start, version=version_of(source, kept), is_aside=not manifest.is_resumable)
    if start.is_aside and not is_best and (earlier := source.present().latest):
        held.append(_files_at(folder, earlier.location))
        start = replace(start, resume_code=held[-1].name)
    return start, held


def start_with(asked: str, held: StartingFiles) -> Start:
    return StartingPoint(asked, held.source, held.name), [held]


def take(asked: str, source: Snapshot, folder: Folder) -> StartingPoint:
    """Copy the files under new names. They count only once the journal has those."""
    start, held = start_in(asked, source)
    try:
        save_all(held, folder)
    except BaseException:
        for each in held:
            files.remove(folder.code / each.name)
        raise
    return start


def _files_at(folder: Folder, location: str) -> StartingFiles:
    place = folder.locate(location)
    if not (folder.mirror and place.startswith("ssh://")):
        return StartingFiles(place)
    from runward._remote.sites import site_at
    from runward._remote.starting import FetchedFiles

    return FetchedFiles(place, site_at(folder))
