"""Giving back the source and the uncommitted changes that an attempt ran with."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from runward._model.errors import RunwardError, UsageError
from runward._model.spec import JobSpec
from runward._present.provenance import Provenance
from runward._present.show import why_no_diff
from runward._store import files
from runward._store.code.source import contents_of
from runward._store.folder import Folder

OUTSIDE, CELLS, SCRIPT = "_outside", "_notebook.py", "script"


def write_out(folder: Folder, made: Provenance, target: Path) -> list[str]:
    """Return the names of the files. The target must be a new folder, or an empty one."""
    if os.path.lexists(target) and (not target.is_dir() or files.names_in(target)):
        raise UsageError(f"{target} exists, and is no empty folder: choose another place")
    with tempfile.TemporaryDirectory() as scratch:
        found = dict(_files_of(folder, made, Path(scratch)))
        if not found:
            raise RunwardError(f"{folder.name} has no copy of that code: {_why_none(made)}")
        if not target.exists():
            files.make_folder(target.parent)
            target.mkdir(0o700)  # As private as the snapshot is.
        for name, path in found.items():
            files.make_folder((copy := target / name).parent)
            with path.open("rb") as source, copy.open("xb") as file:
                shutil.copyfileobj(source, file)
            copy.chmod(path.stat().st_mode & 0o755)
    return list(found)


def diff_of(folder: Folder, made: Provenance) -> bytes:
    if reason := why_no_diff(made):
        raise RunwardError(f"{folder.name} has no diff: {reason}")
    if not (made.checkout and made.checkout.diff):
        return b""
    with tempfile.TemporaryDirectory() as scratch:
        if (path := _here(folder, folder.provenance / made.checkout.diff, Path(scratch))) is None:
            raise RunwardError(f"the diff has gone from {folder.place}")
        return path.read_bytes()


def _files_of(folder: Folder, made: Provenance, scratch: Path) -> Iterator[tuple[str, Path]]:
    """The project's files keep their paths in it. Others have their full paths below `OUTSIDE`."""
    spec, invocation = made.spec, made.invocation
    if isinstance(spec, JobSpec) and spec.script:
        (scratch / SCRIPT).write_bytes(spec.script)
        (scratch / SCRIPT).chmod(0o755)
        yield SCRIPT, scratch / SCRIPT
    if spec and spec.training and made.source:
        if (mirror := _here(folder, folder.code / made.source, scratch)) is None:
            return
        root, paths = contents_of(mirror, spec.training.origin)
        for path in map(Path, paths):
            name = path.relative_to(root) if path.is_relative_to(root) else f"{OUTSIDE}{path}"
            yield str(name), Path(f"{mirror}{path}")
    if invocation and spec and spec.training:
        cells = folder.provenance / f"{invocation.resumes or invocation.id}.py"
        if kept := _here(folder, cells, scratch):
            yield CELLS, kept


def _why_none(made: Provenance) -> str:
    if isinstance(made.spec, JobSpec):
        return "a batch job that is a command has no script to keep"
    if made.spec and not made.source:
        return "it ran with no snapshot"
    return "the snapshot is gone" if made.invocation else "an earlier version of runward deleted it"


def _here(folder: Folder, path: Path, scratch: Path) -> Path | None:
    """A file or a folder of the run, if it has that. A mirror's is fetched into `scratch`."""
    if not (mirror := folder.mirror):
        return path if path.exists() else None
    from runward._remote.fetching import fetch
    from runward._remote.sites import site_at
    from runward.runs._reading import say

    with suppress(FileNotFoundError):
        there = Path(mirror.path, path.relative_to(folder.root))
        fetch(site_at(folder), str(there), scratch / path.name, say)
        return scratch / path.name
    return None
