"""A run's own copy of the checkpoint that it starts from."""

import os
from pathlib import Path

from runward._model.errors import RunwardError
from runward._store import files
from runward._store.checkpoints.checkpoint import Checkpoint
from runward._store.folder import Folder


def new_name() -> str:
    return f"{os.urandom(8).hex()}.start"


class StartingFiles:
    """A folder in `code`. It is a copy: through hard links, a fork could overwrite its source."""

    def __init__(self, source: str, name: str | None = None) -> None:
        self.name, self.source = name or new_name(), source

    def save(self, folder: Folder) -> None:
        self.copy_to(target := folder.code / self.name)
        files.seal_tree(target)

    def copy_to(self, target: Path) -> None:
        try:
            self._copy(target)
        except (OSError, ImportError, ValueError) as error:  # The last two are a URL's.
            raise RunwardError(f"can't copy {self.source} to start from: {error}") from None

    def _copy(self, target: Path) -> None:
        if target.resolve().is_relative_to(os.path.realpath(self.source)):
            raise RunwardError(f"{self.source} has the run's own folder in it, so is no checkpoint")
        Checkpoint(self.source).to_directory(target)
