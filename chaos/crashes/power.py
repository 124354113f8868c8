"""What a disk may hold after a power cut, given the changes that were made to it before.

Nothing is assumed beyond POSIX. A file's data lasts once the file has been flushed, and a name once
its folder has. Any other change may be lost, whatever came after it. A rename happens whole or not
at all. An unflushed write may also be torn, and what is missing of it may read as zeros.
"""

import os
import stat
from collections import defaultdict
from pathlib import Path
from random import Random
from typing import NamedTuple

OUTSIDE = "outside"
"""This folder stands for the rest of the world, such as a cluster. It loses nothing."""


class Change(NamedTuple):
    verb: str
    node: int
    path: str
    entry: tuple[int, str] | None = None
    """The folder and the name that the node gets."""
    former: tuple[int, str] | None = None
    """Those that it loses."""
    number: int = 0
    """A mode, an offset or a size."""
    data: bytes = b""
    site: str = ""
    """For a flush, the lines of the source that made it."""

    @property
    def is_data(self):
        return self.verb in ("write", "truncate")

    @property
    def flushed_with(self):
        return {place[0] for place in (self.entry, self.former) if place} or {self.node}


def unflushed(changes):
    """Yield, for the cut after each change, the indexes of the changes that could be lost."""
    pending = []
    for at, change in enumerate(changes):
        if change.verb == "flush":
            pending = [each for each in pending if change.node not in changes[each].flushed_with]
        elif not change.path.startswith(f"/{OUTSIDE}"):
            pending = [*pending, at]
        yield pending


def losses(changes, pending, cut):
    """Yield ways to lose pending changes: a name, and the changes to put in their place."""
    yield "nothing", {}
    yield "everything", dict.fromkeys(pending)
    yield "data", {at: None for at in pending if changes[at].is_data}
    yield "all but the last", dict.fromkeys(pending[:-1])
    for seed in range(2):
        random, lost = Random(f"{cut} {seed}"), {}
        for at in pending:
            change = changes[at]
            if random.random() < 0.3:
                torn = change.data[: random.randrange(len(change.data) or 1)]
                torn = torn.ljust(random.choice([0, len(change.data)]), b"\0")
                lost[at] = change._replace(data=torn) if change.verb == "write" else None
        yield f"some ({seed})", lost


def contents(changes, lost):
    """Return each path's mode and bytes, with `lost` in place of the changes at those indexes."""
    modes, data, folders = {}, defaultdict(bytearray), defaultdict(dict)
    places = {}
    for at, original in enumerate(changes):
        if original.verb == "make":
            modes[original.node], data[original.node] = original.number, bytearray(original.data)
        if (change := lost.get(at, original)) is None:
            continue
        node, file = change.node, data[change.node]
        if change.is_data:
            file += bytes(max(0, change.number - len(file)))
            end = change.number + len(change.data) if change.verb == "write" else len(file)
            file[change.number : end] = change.data
        elif change.verb == "chmod":
            modes[node] = change.number
        elif change.verb != "flush":
            former = places.pop(node, None) if stat.S_ISDIR(modes[node]) else change.former
            if former and folders[former[0]].get(former[1]) == node:
                del folders[former[0]][former[1]]
            if change.entry:
                folders[change.entry[0]][change.entry[1]], places[node] = node, change.entry

    def below(folder, prefix):
        for name, node in sorted(folders[folder].items()):
            yield prefix + name, modes[node], bytes(data[node])
            yield from below(node, f"{prefix}{name}/")

    return tuple(below(0, ""))


def restore(found, root: Path):
    for name, mode, data in found:
        path = f"{root}/{name}"
        if stat.S_ISDIR(mode):
            os.mkdir(path)
        elif stat.S_ISLNK(mode):
            os.symlink(data, path)
        else:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, stat.S_IMODE(mode)), "wb") as file:
                file.write(data)
