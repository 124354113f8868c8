"""Finding a run, or a child of one, by what a person has typed."""

import os
from pathlib import Path

from runward._model.errors import RunNotFoundError
from runward._store.folder import Folder, StrPath, absolute, all_runs, is_run, is_url, storage
from runward._store.journal.segments import read_journal


def find_run(name_or_path: StrPath, storage_path: StrPath | None = None) -> Folder:
    """A name is looked for in storage first, and then taken as a path."""
    text, home = os.fspath(name_or_path), storage(storage_path)
    if is_url(text):  # Where its checkpoints are, which ends with its name.
        text = text.rstrip("/").rpartition("/")[2]
        home = storage()
    candidates = [Path(absolute(text))] if text else []
    if text and not text.startswith(("./", "../", "~/")):
        candidates.insert(0, Path(os.path.normpath(home / text)))
    for path in candidates:
        if is_run(path):
            return Folder(path)
        if is_run(path.parent) and path.name in read_journal(Folder(path.parent).journal).tree:
            return Folder(path.parent, path.name)
    import difflib

    close = difflib.get_close_matches(text, all_runs(home), n=1)
    if text and is_run(storage() / text):
        close = [str(storage() / text)]
    hint = f"; did you mean {close[0]!r}?" if close else ""
    raise RunNotFoundError(f"there is no run {text!r}, in {home} or as a path{hint}")
