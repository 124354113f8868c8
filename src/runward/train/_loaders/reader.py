"""Reading a stream in one loader worker, or in the rank itself if its loader has none."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from torch.utils import data

from runward.train._loaders.items import Fingerprint, cannot_divide, pack

_HEAD_ITEMS = 32
_HEAD_BYTES = 16 * 1024**2


class Head(NamedTuple):
    """A reader's first message: the digests of its first items. It then waits for an `Order`."""

    worker: int
    digests: Sequence[bytes]


class Batch(NamedTuple):
    collated: Any


class Tail(NamedTuple):
    """A reader's last message: its last items, from which the ranks make even batches together."""

    packed_items: bytes
    head: bytes
    whole: bytes
    """The digest of all that it read."""


class Place(NamedTuple):
    """Of the `copies` readers that have the same items, this one is number `copy`."""

    copy: int
    copies: int
    other_heads: list[tuple[bytes, ...]]


Order = Place | Literal["again", "stop"]


class Reader(data.IterableDataset):
    """Wraps the user's stream, and yields a `Head`, this reader's batches and a `Tail`."""

    def __init__(self, loader: Any, orders: Sequence[Any]) -> None:
        """`orders` has a queue for each worker."""
        self._stream, self._orders = loader.dataset, orders
        self._batch_size, self._collate = loader.batch_size, loader.collate_fn

    def __iter__(self) -> Iterator[Head | Batch | Tail]:
        info = data.get_worker_info()
        worker = info.id if info else 0
        order: Order = "again"
        while order == "again":
            items = ((item, Fingerprint(item)) for item in self._stream)
            head = _head_of(items)
            digests = [mark.digest for _, mark in head]
            yield Head(worker, digests)
            order = self._orders[worker].get()
        if not isinstance(order, Place):
            return
        whole = hashlib.sha1(usedforsecurity=False)
        checked = _checked(itertools.chain(head, items), order.other_heads, whole)
        size, held = self._batch_size or 1, []
        for item in itertools.islice(checked, order.copy, None, order.copies):
            held.append(item)
            if len(held) == (2 * size if size > 1 else 1):  # A tail of single items can't be cut.
                yield Batch(self._collate(held[:size] if self._batch_size else item))
                del held[:size]
        yield Tail(pack(held), b"".join(digests), whole.digest())


def _head_of(items: Iterator[tuple[Any, Fingerprint]]) -> list[tuple[Any, Fingerprint]]:
    head, size = [], 0
    for item, mark in itertools.islice(items, _HEAD_ITEMS):
        head.append((item, mark))
        size += mark.size
        if size > _HEAD_BYTES:
            break
    if any(Fingerprint(item).digest != mark.digest for item, mark in head):
        raise cannot_divide("it changes items that it has already yielded")
    return head


def _checked(
    items: Iterator[tuple[Any, Fingerprint]], other_heads: list[tuple[bytes, ...]], whole: Any
) -> Iterator[Any]:
    """True shards may have an item in common here and there, but not most of a reader's first."""
    heads = [set(head) for head in other_heads]
    unmet = set[bytes]().union(*heads)
    for item, mark in items:
        whole.update(mark.digest)
        if mark.digest in unmet:
            unmet.remove(mark.digest)
            if any(2 * len(head & unmet) < len(head) for head in heads):
                raise cannot_divide("its readers have the same items in different orders")
        yield item
