"""Dividing an IterableDataset among the ranks and their loader workers.

A stream may shard itself by rank, by loader worker, by both or not at all. Readers that begin with
the same items have copies of one stream, and take turns. Readers that begin differently, and do so
repeatably, have shards. Both conclusions are checked as the reading goes on.
"""

import copy
import itertools
import multiprocessing
import pickle
import queue
from collections.abc import Iterator, Sized
from contextlib import closing
from functools import partial
from typing import Any

from torch.utils import data

from runward._core.batches import last_batch_sizes, steps_for
from runward.train._loaders.items import cannot_divide, pack
from runward.train._loaders.reader import Batch, Order, Place, Reader, Tail
from runward.train._loaders.standing_in import as_it_is, init_worker
from runward.train._loaders.steps import Steps
from runward.train._loaders.wrapper import Wrapper
from runward.train.collective import all_gather

_Heads = list[list[tuple[bytes, ...]]]
"""For each rank, each reader's first digests."""


def shard(loader: Any, rank: int, size: int) -> Any:
    if isinstance(loader.sampler, _EpochSetter):  # It has been prepared already.
        return loader
    if size == 1 and loader.num_workers <= 1:
        alone = copy.copy(loader)
        vars(alone).update(sampler=_EpochSetter(loader.dataset), _iterator=None)
        return alone
    if type(loader).__iter__ is not data.DataLoader.__iter__:
        raise cannot_divide(f"a {type(loader).__name__} reads it in a way of its own")
    return StreamShare(loader, rank, size)


class _EpochSetter:
    """A stream's sampler, which yields no indices. `set_epoch` goes to a stream that has it."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(epoch)


class StreamShare(Wrapper):
    """A loader that yields this rank's share of an IterableDataset."""

    def __init__(self, loader: Any, rank: int, size: int) -> None:
        super().__init__(loader)
        self.sampler = _EpochSetter(loader.dataset)
        self._rank, self._size = rank, size
        self._persistent: _Readers | None = None
        self._is_repeatable = self._ranks_have_copies = False
        if isinstance(loader.dataset, Sized):  # Its length is needed before its first pass.
            readers = _Readers(loader)
            try:
                heads = self._compare(readers, will_go_on=False)
            finally:
                readers.tell("stop")
            self._ranks_have_copies = all(own == heads[0] for own in heads)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_persistent": None}

    def __len__(self) -> int:
        loader = self._loader
        if not self._ranks_have_copies:
            return len(loader)
        return steps_for(len(loader.dataset), loader.batch_size or 1, self._size, loader.drop_last)

    def __iter__(self) -> Iterator[Any]:
        readers, self._persistent = self._persistent or _Readers(self._loader), None
        try:
            heads = self._compare(readers, will_go_on=True)
        except BaseException:
            readers.tell("stop")
            raise
        everyone = list(itertools.chain(*heads))
        for worker, head in enumerate(heads[self._rank]):
            earlier = [*itertools.chain(*heads[: self._rank]), *heads[self._rank][:worker]]
            others = list(set(everyone) - {head})
            readers.orders[worker].put(Place(earlier.count(head), everyone.count(head), others))
        if self._loader.persistent_workers:
            self._persistent = readers
        return self._watched(readers.messages)

    def _compare(self, readers: "_Readers", *, will_go_on: bool) -> _Heads:
        readers.start()
        heads = all_gather(readers.heads())
        all_agree = len(set(itertools.chain(*heads))) == 1
        if not self._is_repeatable and not (all_agree and will_go_on):
            readers.tell("again")
            if all_gather(readers.heads()) != heads:
                raise cannot_divide("it yields other items each time that it is read")
            self._is_repeatable = True
        return heads

    def _watched(self, messages: Iterator[Batch | Tail]) -> Iterator[Any]:
        steps = Steps()
        with closing(steps):
            for batch in self._deal(messages, steps):
                steps.begin()
                yield batch
                steps.end()

    def _deal(self, messages: Iterator[Batch | Tail], steps: Steps) -> Iterator[Any]:
        """Ranks take their own batches while all have some, and then share those that are left."""
        tails: list[Tail] = []
        batches = _batches_of(messages, tails)
        own = next(batches, None)
        while all(all_gather(own is not None)):
            assert own is not None
            yield own.collated
            own = next(batches, None)
        ready: list[bytes] = []
        while offered := list(filter(None, all_gather(own and pack(own.collated)))):
            ready += offered
            if len(ready) >= self._size:
                yield pickle.loads(ready[self._rank])
                del ready[: self._size]
            own = next(batches, None)
        yield from self._finish(ready, list(itertools.chain(*all_gather(tails))), steps)

    def _finish(self, ready: list[bytes], tails: list[Tail], steps: Steps) -> Iterator[Any]:
        if len({tail.head for tail in tails}) != len({tail.whole for tail in tails}):
            raise cannot_divide("its readers begin with the same items, and go on with others")
        loader, size = self._loader, self._size
        items = [item for tail in tails for item in pickle.loads(tail.packed_items)]
        batch_size, left = loader.batch_size or 1, iter(items)
        sizes = last_batch_sizes(len(items), batch_size, size, len(ready), loader.drop_last)
        last = [*ready, *(list(itertools.islice(left, number)) for number in sizes)]
        for start in range(0, len(last), size):
            step = last[start : start + size]
            if len(step) < size:
                if loader.drop_last:
                    return
                steps.check_uneven_end(is_next=True)
            for own in step[self._rank : self._rank + 1]:
                if isinstance(own, bytes):
                    yield pickle.loads(own)
                else:
                    yield loader.collate_fn(own if loader.batch_size else own[0])


class _Readers:
    """A copy of the user's loader that runs a `Reader` in each of its workers."""

    def __init__(self, loader: Any) -> None:
        context = loader.multiprocessing_context or multiprocessing
        self.orders: list[Any] = [context.SimpleQueue() for _ in range(loader.num_workers)]
        self.orders = self.orders or [queue.SimpleQueue()]
        reader = Reader(loader, self.orders)
        self._loader = copy.copy(loader)
        vars(self._loader).update(
            dataset=reader,
            worker_init_fn=partial(init_worker, loader.dataset, loader.worker_init_fn),
            collate_fn=as_it_is,
            batch_size=None,
            batch_sampler=None,
            drop_last=False,
            in_order=True,
            _iterator=None,
            _IterableDataset_len_called=None,
        )

    def start(self) -> None:
        self.messages: Iterator[Any] = iter(self._loader)

    def heads(self) -> list[tuple[bytes, ...]]:
        return [tuple(head.digests) for head in sorted(next(self.messages) for _ in self.orders)]

    def tell(self, order: Order) -> None:
        for orders in self.orders:
            orders.put(order)


def _batches_of(messages: Iterator[Batch | Tail], tails: list[Tail]) -> Iterator[Batch]:
    for message in messages:
        if isinstance(message, Tail):
            tails.append(message)
        else:
            yield message
