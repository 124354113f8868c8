"""Which of an experiment's files a run's workers have read, and which they have written."""

import os

from runward._core.experiment import INPUTS
from runward._model.spec import TrainSpec
from runward._store.code.frozen import copies
from runward._store.folder import Folder


class Uses:
    """The log that workers keep beside the run's snapshots."""

    def __init__(self, spec: TrainSpec, folder: Folder) -> None:
        log = copies.read(f"{folder.code}/{copies.USES}") or b""
        self._lines, self._spec = set(os.fsdecode(log).splitlines()), spec

    def path_of(self, name: str) -> str:
        return os.path.realpath(os.path.join(self._spec.origin.cwd, name))

    def has(self, verb: str, name: str) -> bool:
        return f"{verb} {self.path_of(name)}" in self._lines

    def is_input(self, name: str) -> bool:
        """Whether a file was known for an input at the run's start, or has been read since."""
        is_known = name in self._spec.experiment.get(INPUTS, "").split("\n")
        return (is_known or self.has("read", name)) and not self.has("wrote", name)
