"""From what a person gives as `start_from` to files that the new run holds itself."""

import re
import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from runward._controller.starting import BEST, Start, check_source, start_in, start_with
from runward._core.succession import lasting_start, taken_start
from runward._core.tree import RunTree
from runward._model.errors import RunNotFoundError, RunwardError, UsageError
from runward._model.spec import StartingPoint, TrainSpec
from runward._model.states import State
from runward._store import files
from runward._store.chains import NOTHING_TO_DO_S
from runward._store.checkpoints.checkpoint import Checkpoint
from runward._store.code.starting import StartingFiles
from runward._store.folder import Folder, StrPath, absolute, is_run, is_url
from runward._store.mirror import Site, site_of
from runward._store.snapshot import Snapshot
from runward._values.arguments import filled
from runward.runs._elsewhere import see_earlier
from runward.runs._reading import locate, read_afresh, say
from runward.runs._run import Run

StartFrom = StrPath | Run | Checkpoint


def text_of(start_from: StartFrom) -> str:
    return (
        start_from.path
        if isinstance(start_from, Run | Checkpoint)
        else filled("start_from", start_from)
    )


def starting_point(
    asked: str | None, folder: Folder, spec: TrainSpec, *, fresh: bool
) -> tuple[StartingPoint | None, list[StartingFiles]]:
    """A run that has results keeps the files that it began with, whatever the source has now."""
    if asked is None:
        return None, []
    if is_url(asked) and re.search(r"://[^/]*:[^/]*@|\?", asked):  # Anyone may read the journal.
        raise UsageError("start_from must be a plain URL. Its keys come from the environment")
    see_earlier(folder, spec.backend)
    if fresh and not is_url(asked) and _is_within(asked, folder):
        raise UsageError(f"{folder.name} can't start from itself: give the new run another name")
    earlier = Snapshot.read(folder).tree if is_run(folder.root) and not fresh else RunTree()
    if own := lasting_start(earlier, asked):
        return _kept(own, folder, spec), []
    try:
        return _found(asked, folder, spec)
    except RunwardError:
        if own := taken_start(earlier, asked):
            return own, []
        raise


def _is_within(path: str, folder: Folder) -> bool:
    """Such a path would lead nowhere once `fresh` had moved the run aside."""
    own = folder.root.resolve()
    return is_run(own) and own in Path(absolute(path)).resolve().parents


def _kept(own: StartingPoint, folder: Folder, spec: TrainSpec) -> StartingPoint:
    """If an awaited source has another checkpoint by now, the launch is of another experiment."""
    other = None
    with suppress(RunwardError, OSError):  # It may have been deleted, or be out of reach.
        if own.version:
            source = _run_named(own.asked, folder, spec)
            is_awaited = bool(_names_in_after(source, folder, spec))
            other = _other_than(own, source, is_awaited=is_awaited)
            own = replace(own, superseded_by=other) if is_awaited else own
    if other != "":
        say(
            f"{folder.name} began with its own copy of {own.asked}, "
            + (f"{other}. It keeps that copy" if other else "and keeps it")
            + ": only another name or a fresh start (--fresh) takes the source's files again"
        )
    return own


def _other_than(own: StartingPoint, source: Folder, *, is_awaited: bool) -> str:
    """How the source differs from what it was. Empty if it gives the same checkpoint."""
    until = time.monotonic() + NOTHING_TO_DO_S
    while is_awaited and (snapshot := read_afresh(source)).tree.root.state is not State.FINISHED:
        if snapshot.tree.root.is_terminal or time.monotonic() > until:
            return "which has begun again and not finished"
        time.sleep(0.2)
    version = start_in(own.asked, read_afresh(source))[0].version
    return "" if version == own.version else f"which has another checkpoint now ({version[:7]})"


def _awaited(folder: Folder, spec: TrainSpec) -> dict[Path, str]:
    site = site_of(spec)
    homes = [f"{site.name}:{name}" for name in spec.after] if site else spec.after
    return {folder.root.parent / x: name for x, name in zip(homes, spec.after, strict=True)}


def _names_in_after(source: Folder, folder: Folder, spec: TrainSpec) -> list[str]:
    awaited = _awaited(folder, spec).items()
    return [name for root, name in awaited if root.resolve() == source.root.resolve()]


def _found(asked: str, folder: Folder, spec: TrainSpec) -> Start:
    site = site_of(spec)
    if is_url(asked):
        return start_with(asked, _at_url(asked, folder, site))
    try:
        source = _run_named(asked, folder, spec)
    except RunNotFoundError:
        return start_with(asked, _in_folder(asked, folder, site))
    if source.root == folder.root:
        raise UsageError(f"{folder.name} can't start from itself: give the new run another name")
    snapshot = read_afresh(source)
    names = _names_in_after(source, folder, spec)
    if names and snapshot.tree.root.state is not State.FINISHED:
        check_source(asked, snapshot)
        return StartingPoint(asked, str(Path(names[0], source.run))), []
    if spec.after and not snapshot.run.is_terminal:  # An awaited run may itself wait for it.
        raise UsageError(
            f"{source.name} is {snapshot.status}, so its checkpoint would be taken too early. "
            f"Put {source.root.name} in `after` too, or give a checkpoint's path"
        )
    return start_in(asked, snapshot)


def _run_named(asked: str, folder: Folder, spec: TrainSpec) -> Folder:
    """For a launch on a host, a bare name may mean a run there, as it does in `after`."""
    name, home, site = asked.removesuffix(BEST), folder.root.parent, site_of(spec)
    first = name.partition("/")[0]
    if site is None or ":" in first or first in ("", ".", "..", "~"):
        return locate(name, home)
    try:
        there = locate(f"{site.name}:{name}", home)
    except RunNotFoundError:
        return locate(name, home)
    if is_run(home / first) and there.root not in _awaited(folder, spec):
        raise UsageError(f"start_from could be {there.name} or {home / name}: say which")
    return there


def _in_folder(asked: str, folder: Folder, site: Site | None) -> StartingFiles:
    path = Path(absolute(asked))
    if not files.names_in(path) or folder.root.resolve().is_relative_to(path.resolve()):
        hint = f". A folder on the cluster is ssh://{site.name}/FULL/PATH" if site else ""
        raise UsageError(
            f"start_from is {asked!r}, which is no run, and no folder of a checkpoint's files{hint}"
        ) from None
    return StartingFiles(str(path))


def _at_url(url: str, folder: Folder, site: Site | None) -> StartingFiles:
    """`ssh://CLUSTER/PATH` is how a `Result` names a checkpoint on a host."""
    if not url.startswith("ssh://"):
        return StartingFiles(url)
    from runward._remote.sites import site_known_as
    from runward._remote.starting import FetchedFiles

    name = url.split("/")[2]
    return FetchedFiles(
        url, site if site and site.name == name else site_known_as(name, folder.root.parent)
    )
