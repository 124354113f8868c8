"""Which logs a run has."""

from pathlib import Path

from runward._store.files import names_in
from runward._store.folder import Folder


def logs_of(folder: Folder) -> list[Path]:
    """Return a run's logs: those of ranks in the order of their numbers, then of validations."""
    names = sorted(names_in(folder.logs), key=lambda name: (len(name), name))
    return [folder.logs / name for name in names]


def source_of(log: Path) -> str:
    """Name the process that wrote a log, as in 'rank 0' or 'validation checkpoint_000003'."""
    return log.name.removesuffix(".log").replace("-", " ", 1)
