"""Deleting runs, checkpoints and unused project copies for a person on another machine."""

import time
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from runward._batch.leftovers import job_folders_of
from runward._model.cleaning import Extent
from runward._model.errors import RunwardError
from runward._model.spec import JobSpec, Spec
from runward._protocol import remote as p
from runward._server.copies import SentFiles, is_copy, locked, run_of
from runward._server.reading import folder_of
from runward._store import caches, cleaning, files, removal
from runward._store.folder import Folder, all_runs, storage
from runward._store.journal.segments import Stamp, read_journal, stamp
from runward._store.snapshot import Snapshot


class Cleaner:
    """It deletes under the lock that launches take, so none meets a run that is half gone."""

    def __init__(self, workdir: Path) -> None:
        self._projects = workdir / "projects"

    def answer(self, request: p.Cleaning) -> object:
        match request:
            case p.Clean():
                return self._clean(request)
            case p.FindCopies():
                return self._find_copies(request)
            case p.RemoveCopies():
                return self._remove_copies(request)

    def _clean(self, request: p.Clean) -> Extent | list[str]:
        if not request.is_confirmed:
            return self._plan(request).extent
        with locked(self._projects):
            for root in removal.unfinished(storage()):
                removal.finish(root)
            return self._plan(request).perform()

    def _find_copies(self, request: p.FindCopies) -> dict[str, int]:
        latest = time.time() - (request.older_than_s or 0.0)
        old = (x for x in self._unused() if not request.older_than_s or x.stat().st_mtime < latest)
        return {each.name: SentFiles(each).freed_bytes for each in old}

    def _remove_copies(self, request: p.RemoveCopies) -> list[str]:
        with locked(self._projects):
            left = [SentFiles(x).delete() for x in self._unused() if x.name in request.names]
        return list(filter(None, left))

    def _plan(self, request: p.Clean) -> cleaning.Plan:
        snapshot = Snapshot.read(folder := folder_of(request.name))
        if not (holder := snapshot.journal.holder) or holder.token != request.holder:
            raise cleaning.started_again(folder)

        def outside() -> Iterator[cleaning.Outside]:
            yield from job_folders_of(snapshot)
            if own := self._copies_in(_folders_of(snapshot.tree.root.spec)):
                yield from map(SentFiles, own - self._in_use(but_by=folder.root))

        return cleaning.plan(snapshot, request.keep, outside())

    def _unused(self) -> list[Path]:
        """A copy names its run only once that exists, so no lock is needed to spare a new one.

        Several folders of runs may share a workdir, and only this one's runs can be seen.
        """
        copies = (self._projects / name for name in files.names_in(self._projects))
        ours = [x for x in copies if (run := run_of(x)) and run.parent == storage()]
        in_use = self._in_use()
        return [each for each in ours if each not in in_use]

    def _in_use(self, but_by: Path | None = None) -> set[Path]:
        """The runs are read again if any was renamed meanwhile, as `fresh` does."""
        while True:
            caches.revalidate(storage() / "any")
            names = all_runs(storage())
            roots = (storage() / name for name in names)
            used = {x for root in roots if root != but_by for x in self._used_by(root)}
            if all_runs(storage()) == names:
                return used

    def _used_by(self, root: Path) -> set[Path]:
        """A run that can't be read keeps every copy that was made for its name."""
        try:
            return self._copies_in(_folders_at(root, stamp(str(Folder(root).journal))))
        except (OSError, RunwardError, KeyError):
            copies = (self._projects / name for name in files.names_in(self._projects))
            return {x for x in copies if (run := run_of(x)) and root.name.startswith(run.name)}

    def _copies_in(self, folders: tuple[str, ...]) -> set[Path]:
        """A workdir's `projects` may have the user's own folders too."""
        above = (x for each in map(Path, folders) for x in (each, *each.parents))
        return {each for each in above if each.parent == self._projects and is_copy(each)}


@lru_cache(maxsize=100_000)
def _folders_at(root: Path, _: Stamp) -> tuple[str, ...]:
    return _folders_of(read_journal(Folder(root).journal).tree.root.spec)


def _folders_of(spec: Spec) -> tuple[str, ...]:
    """Where a run works and imports from. One that another run has started may be in its copy."""
    if spec.training:
        return spec.training.origin.cwd, *spec.training.origin.sys_path
    return (spec.cwd,) if isinstance(spec, JobSpec) and spec.cwd else ()
