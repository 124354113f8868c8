"""Where the ranks' files go in one checkpoint, and which of them each rank gets back.

Names are relative paths. An empty folder's name ends with "/". A version is any text that is the
same for two files of one name exactly if their contents are.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from runward._core.group.messages import Shard

RANKS = ".runward-ranks"
"""The folder, inside a checkpoint, for the files that differ from a lower rank's."""

Own = dict[int, dict[str, str]]
"""By rank and name, where the rank's file is stored, if the plain name holds another."""


class Layout(NamedTuple):
    stored: dict[str, tuple[int, str]]
    """For each file of the checkpoint, the rank that saved it, and under which name."""
    own: Own


def carriers(shards: Sequence[Shard]) -> dict[int, Shard]:
    """By rank, the shard that has its files.

    Of ranks that copy one folder, only the last is sure to have seen everyone's files.
    """
    newest = {shard.source: shard for shard in sorted(shards, key=lambda shard: shard.taken_at)}
    return {shard.rank: newest[shard.source] for shard in shards}


def arrange(saved: Mapping[int, Mapping[str, str]]) -> Layout:
    """`saved` has each rank's versions by name. The lowest rank's file gets the plain name."""
    layout, plain = Layout({}, {}), _Tree()
    places: dict[tuple[str, str], str] = {}
    for rank in sorted(saved):
        for name, version in saved[rank].items():
            if (name, version) not in places:
                place = aside(rank, name) if plain.excludes(name) else plain.add(name)
                places[name, version], layout.stored[place] = place, (rank, name)
            if places[name, version] != name:
                layout.own.setdefault(rank, {})[name] = places[name, version]
    return layout


def view(stored: Iterable[str], own: Mapping[str, str]) -> dict[str, str]:
    """By name, where a rank's files are stored: its own, and those that only others saved."""
    taken = _Tree(own)
    plain = (name for name in stored if not name.startswith(f"{RANKS}/"))
    return {name: name for name in plain if not taken.excludes(name)} | dict(own)


def twins(own: Own) -> dict[str, str]:
    """The ranks' own places whose file is stored in another rank's, with that place."""
    places = ((aside(rank, name), at) for rank in own for name, at in own[rank].items())
    return {place: at for place, at in places if place != at}


def aside(rank: int, name: str) -> str:
    return f"{RANKS}/{rank}/{name}"


def folders_of(name: str) -> Iterator[str]:
    """Those that it is in, innermost first."""
    while name := name.rpartition("/")[0]:
        yield name


class _Tree:
    """Names that fit in one folder together."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._names: set[str] = set()
        self._folders: set[str] = set()
        for name in names:
            self.add(name)

    def add(self, name: str) -> str:
        self._names.add(name)
        self._folders.update(folders_of(name))
        return name

    def excludes(self, name: str) -> bool:
        """The name is taken by a file or a folder, or a file stands where its folder would."""
        is_taken = name in self._names or name in self._folders
        return is_taken or any(folder in self._names for folder in folders_of(name))
