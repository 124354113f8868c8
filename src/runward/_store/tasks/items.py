"""A map's items: each pickled by itself, with a key that is the same in every process."""

import copy
import pickle
from array import array
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

from runward._model.errors import UsageError
from runward._store.code import pickles
from runward._store.code.pickling import dumps
from runward._store.folder import Folder
from runward._values.identity import DIGEST_BYTES, PLAIN, identity, short_digest
from runward._values.words import one_line

MAX_ITEMS = 5_000_000
MAX_ITEM_BYTES, MAX_TOTAL_BYTES = 64 * 1024**2, 2 * 1024**3
KEY_BYTES = DIGEST_BYTES


def _packed(value: object) -> bytes:
    """Plain `pickle.loads` reads it."""
    return pickle.dumps(value, 5) if type(value) in PLAIN else dumps(value)


def name_of(item: object) -> str:
    return one_line(str(item), 200).encode(errors="backslashreplace").decode()


class NewItems(pickles.Pickled):
    """The code file of a map's items, before it is saved."""

    def __init__(self, items: Iterable[object]) -> None:
        """Equal items are tasks of their own, whose keys say which repeat each is."""
        keys, ends, data, repeats = bytearray(), array("Q", [0]), bytearray(), dict[bytes, int]()
        for position, item in enumerate(items):
            data += (pickled := _checked(item, position))
            if len(data) > MAX_TOTAL_BYTES or position == MAX_ITEMS:
                raise UsageError(
                    f"a map has {MAX_ITEMS:,} items at most, of 2 GiB in all. Make each a larger "
                    "piece of work, and give it the path of its data"
                )
            key = (type(item) not in PLAIN and identity(item)) or short_digest(pickled)
            repeat = repeats[key] = repeats.get(key, -1) + 1
            keys += short_digest(b"%b %d" % (key, repeat)) if repeat else key
            ends.append(len(data))
        self.count, self.digest = len(ends) - 1, short_digest(keys).hex()
        self._keys, self._ends, self._data = keys, ends, data
        super().__init__([pickle.PickleBuffer(part) for part in (keys, ends, data)])

    def renamed(self) -> "NewItems":
        """Each launch saves files of its own, and takes them back if it is refused."""
        again = copy.copy(self)
        again.name = pickles.new_name()
        return again

    @property
    def has_bytecode(self) -> bool:
        return b"\x07marshal" in self._data

    def relocated(self, change: Callable[[bytes], bytes]) -> pickles.Pickled:
        """The keys stay as they are, since the tasks are the same."""
        data, ends = self._data, self._ends
        each = (bytes(data[ends[at] : ends[at + 1]]) for at in range(self.count))
        moved = [change(pickled) if b"/" in pickled else pickled for pickled in each]
        parts = self._keys, array("Q", accumulate(map(len, moved), initial=0)), b"".join(moved)
        return pickles.Pickled([pickle.PickleBuffer(part) for part in parts])


class Items:
    """The saved items, which are mapped into memory and unpickled one at a time."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._keys, ends, self._data = pickles.load_buffers(folder, name)[1:]
        self._ends = ends.cast("Q")

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, position: int) -> Any:
        return pickle.loads(self._data[self._ends[position] : self._ends[position + 1]])

    def keys(self, start: int, stop: int) -> bytes:
        return bytes(self._keys[start * KEY_BYTES : stop * KEY_BYTES])

    def name_of(self, position: int) -> str:
        try:
            return name_of(self[position])
        except Exception:
            return f"number {position}"


def _checked(item: object, position: int) -> bytes:
    try:
        pickled = _packed(item)
    except Exception as error:
        kind = type(item).__name__
        raise UsageError(f"item {position} is a {kind}, which can't be pickled: {error}") from None
    if len(pickled) > MAX_ITEM_BYTES:
        raise UsageError(f"item {position} is larger than 64 MiB: give the path of its data")
    return pickled
