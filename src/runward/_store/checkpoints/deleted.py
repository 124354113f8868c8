"""The list of the checkpoints that clean-ups have deleted, for mirrors and later controllers."""

import re
from collections import defaultdict
from contextlib import suppress

from runward._store import files
from runward._store.folder import Folder

NAME = "deleted.txt"


def note(part: Folder, index: int) -> None:
    """A disk that is being cleaned may be full."""
    with suppress(OSError):
        files.append(part.root / NAME, f"\n{part.run} {index}.".encode())


def read(folder: Folder) -> dict[str, set[int]]:
    """Their indexes, by run. A line that was cut short lacks its full stop."""
    found: dict[str, set[int]] = defaultdict(set)
    with suppress(FileNotFoundError):
        text = (folder.root / NAME).read_text(errors="replace")
        for run, index in re.findall(r"^(\S+) (\d+)\.$", text, re.MULTILINE):
            found[run].add(int(index))
    return found


def of(part: Folder) -> frozenset[int]:
    return frozenset(read(part)[part.run])
