"""The index of a checkpoint whose ranks saved different files under one name."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from runward._core.shards import RANKS, Own
from runward._store import files

INDEX = f"{RANKS}/index.json"


class Index(NamedTuple):
    """How many workers saved a checkpoint, and where their differing files are."""

    workers: int
    own: Own

    def encode(self) -> bytes:
        """Unlike msgspec, `json` takes names that aren't UTF-8."""
        return json.dumps(self._asdict()).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Index":
        fields = json.loads(data)
        return cls(fields["workers"], {int(rank): own for rank, own in fields["own"].items()})


def link(source: Path, target: Path, places: Mapping[str, str]) -> None:
    """Give `target` each name in `places`, as a hard link to that place in `source`.

    Where there are no hard links, the file is copied.
    """
    for name, place in places.items():
        if name.endswith("/"):
            files.make_folder(target / name)
        else:
            files.make_folder((target / name).parent)
            _link_or_copy(source / place, target / name)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError as error:
        if error.errno not in files.NO_LINKS:
            raise
        shutil.copy(source, target, follow_symlinks=False)
