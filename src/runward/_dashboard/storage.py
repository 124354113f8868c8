"""The dashboard's way into the storage folder. No name and no link leads out of it."""

import os
from pathlib import Path

from runward._batch.successor import with_successor
from runward._model.errors import RunNotFoundError
from runward._model.records import ROOT
from runward._present.catalog import Catalog
from runward._store.files import names_in
from runward._store.folder import Folder, is_run
from runward._store.snapshot import Snapshot


class Storage(Catalog):
    """The folder of runs that the dashboard shows, with what it has read of them."""

    def __init__(self, home: Path) -> None:
        super().__init__(home)
        self._real_home = os.path.realpath(home)

    def holds(self, path: Path | str) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self._real_home)

    def has_file(self, path: Path) -> bool:
        return self.holds(path) and os.path.isfile(path)

    def has_run(self, root: str) -> bool:
        folder = self.folder(root)
        return root not in ("", ".", "..") and is_run(folder.path) and self._holds_journal(folder)

    def open(self, name: str) -> Snapshot:
        """`name` is RUN or SWEEP/TRIAL, and never a path."""
        root, _, trial = name.partition("/")
        folder = self.folder(root)
        if not self.has_run(root):
            raise RunNotFoundError(f"there is no run {name!r} in {self.home}")
        snapshot = with_successor(Snapshot.read(folder))
        for run, history in snapshot.tree.items():
            # A snapshot reads these when it is asked for the last report.
            if not history.is_terminal and not self.holds(folder.of(run).metrics(0)):
                raise RunNotFoundError(f"the metrics of {name!r} are outside {self.home}")
        return snapshot.of(trial or ROOT)

    def may_list(self, name: str) -> bool:
        path = f"{self.home}/{name}"
        is_linked = os.path.islink(path) or os.path.islink(f"{path}/journal")
        return not is_linked or self.holds(f"{path}/journal")

    def _holds_journal(self, folder: Folder) -> bool:
        journal = folder.journal
        return self.holds(journal) and all(self.holds(journal / n) for n in names_in(journal))
