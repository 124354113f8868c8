"""Which logs a run has."""

from pathlib import Path

from runward._store.files import names_in
from runward._store.folder import Folder


def logs_of(folder: Folder) -> list[Path]:
    """Ranks in the order of their numbers, and then validations."""
    names = sorted(names_in(folder.logs), key=lambda name: (len(name), name))
    return [folder.logs / name for name in names]


def source_of(log: Path) -> str:
    """'rank 0', 'validation checkpoint_000003'."""
    return log.name.removesuffix(".log").replace("-", " ", 1)
