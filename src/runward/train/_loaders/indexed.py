"""Dividing a dataset that has indices among the ranks, in a new order each epoch.

Ranks agree on a seed when the loader is prepared, and then work the order out by themselves, so
that one of them can look at a batch without the others.
"""

import hashlib
import itertools
import random
from collections.abc import Iterator
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch.utils import data

from runward._core.batches import batch_sizes, steps_for
from runward._model.errors import UsageError
from runward._worker.rendezvous import chosen_seed
from runward._worker.session import current
from runward.train._loaders.steps import Steps
from runward.train.collective import all_gather, broadcast_from_rank_zero

_loader_numbers = itertools.count()

rank_samplers: "WeakSet[RankSampler]" = WeakSet()
"""Those of all the prepared loaders that shuffle."""


def shard(loader: Any, rank: int, size: int) -> Any:
    if isinstance(loader.sampler, data.DistributedSampler):
        return loader
    if not _has_plain_sampler(loader):
        if size == 1:
            return loader
        raise UsageError(
            "this loader has a sampler of its own, which a DistributedSampler would replace: "
            "shard the data in your sampler, and pass add_dist_sampler=False"
        )
    batch_size, drop_last = loader.batch_size, loader.drop_last
    sampler = RankSampler(loader.sampler, rank, size, batch_size or 1, drop_last)
    batcher = data.BatchSampler if size == 1 else EvenBatches
    batches = batch_size and batcher(sampler, batch_size, drop_last)
    sharded = _empty_loader(type(loader))
    vars(sharded).update(vars(loader))  # Keeps every setting that torch has or will have.
    vars(sharded).update(sampler=sampler, batch_sampler=batches, _iterator=None)
    return sharded


def _has_plain_sampler(loader: Any) -> bool:
    sampler = loader.sampler
    if loader.batch_sampler is not None and loader.batch_size is None:
        return False
    if type(sampler) is data.RandomSampler:
        return not sampler.replacement and len(sampler) == len(sampler.data_source)
    return type(sampler) is data.SequentialSampler


class RankSampler(data.DistributedSampler):
    """One rank's indices, with no padding. Its base tells frameworks that the data is divided."""

    def __init__(self, whole: Any, rank: int, size: int, batch_size: int, drop_last: bool) -> None:
        shuffle = isinstance(whole, data.RandomSampler)
        super().__init__(whole.data_source, size, rank, shuffle)
        self._whole, self._batch_size, self._drop_last = whole, batch_size, drop_last
        self._given_epoch: int | None = None
        self._passes = 0
        """The number of earlier passes, since `set_epoch` if it has been called."""
        self._looks = 0
        """How often this rank has begun the present pass only to take a batch."""
        self._is_open = False
        self._is_new = True
        self._seed: object = None
        if shuffle:
            self._agree_on_seed()
            rank_samplers.add(self)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = self._given_epoch = int(epoch)
        self._passes, self._looks, self._is_open = 0, 0, False

    def set_seed(self, seed: int) -> None:
        self._seed, self._is_unseeded = seed, False

    def begin_pass(self, *, again: bool) -> None:
        if self.shuffle and self._is_new and self._is_unseeded and chosen_seed() is not None:
            self._agree_on_seed()  # The seed was set after the loader was prepared.
        self._passes += self._is_open and not again
        self._looks = self._looks + 1 if again and self._is_open else 0
        self._is_open, self._is_new = True, False

    @property
    def order(self) -> tuple[object, ...]:
        """All that the order depends on. With `set_epoch`, a restart changes none of it."""
        if self._given_epoch is None:
            return self._seed, "pass", self._number, self._first_pass + self._passes
        return self._seed, "epoch", self._given_epoch, self._passes

    @property
    def steps(self) -> int:
        return steps_for(len(self.dataset), self._batch_size, self.num_replicas, self._drop_last)

    @property
    def is_uneven(self) -> bool:
        return bool(len(self.dataset) < self.steps * self.num_replicas)

    def __len__(self) -> int:
        return len(range(self.rank, self._used, self.num_replicas))

    def __iter__(self) -> Iterator[int]:
        own = slice(self.rank, self._used, self.num_replicas)
        if not self.shuffle:
            return iter(range(len(self.dataset))[own])
        if self.num_replicas == 1 and self._given_epoch is None:
            return (index for index in self._whole)
        seed = int.from_bytes(hashlib.sha256(repr(self.order).encode()).digest()[:8])
        if self._is_unseeded and self._given_epoch is not None and not self._passes:
            seed = self._given_epoch  # The order that torch's own sampler gives.
        generator = torch.Generator().manual_seed(seed)
        order: list[int] = torch.randperm(len(self.dataset), generator=generator)[own].tolist()
        if self._looks:  # Other ranks may not have looked, so the share itself stays the same.
            random.Random(f"{seed} {self._looks}").shuffle(order)
        return iter(order)

    @property
    def _used(self) -> int:
        if self._drop_last and self.num_replicas > 1:
            return int(self.steps * self._batch_size * self.num_replicas)
        return len(self.dataset)

    def _agree_on_seed(self) -> None:
        """Take rank 0's seed or, if the user set none, one that a restart of the run keeps."""
        session, generator = current("prepare_data_loader()"), self._whole.generator
        seed = chosen_seed() if generator is None else generator.initial_seed()
        own = (seed, str(session.folder.root), next(_loader_numbers), session.reports)
        seed, root, self._number, self._first_pass = broadcast_from_rank_zero(own)
        self._is_unseeded = seed is None
        self._seed = (root, session.launch.run) if seed is None else seed


class EvenBatches(data.BatchSampler):
    """A batch sampler that makes its last batches smaller, so that all ranks have as many."""

    def __len__(self) -> int:
        return int(min(self.sampler.steps, len(self.sampler)))

    def __iter__(self) -> Iterator[list[int]]:
        indices = iter(self.sampler)
        for size in batch_sizes(len(self.sampler), self.batch_size, len(self)):
            yield list(itertools.islice(indices, size))


class _CountsPasses:
    """A mixin that counts a loader's passes. Its sampler can't, as torch may open that twice."""

    sampler: RankSampler
    _last_pass: Steps | None = None

    def __iter__(self) -> Iterator[Any]:
        share, last = self.sampler, self._last_pass
        share.begin_pass(again=last is not None and last.is_only_a_look())
        batches: Iterator[Any] = super().__iter__()  # type: ignore[misc]
        can_go_wrong = share.num_replicas > 1 and (share.shuffle or share.is_uneven)
        return _Pass(self, batches) if can_go_wrong else batches

    def __reduce__(self) -> tuple[Any, ...]:
        return _empty_loader, (type(self).__bases__[1],), vars(self) | {"_iterator": None}


@cache
def _counting(cls: type) -> type:
    return type(cls.__name__, (_CountsPasses, cls), {})


def _empty_loader(cls: type) -> object:
    return object.__new__(_counting(cls))


class _Pass:
    """An iterator over a loader that raises if ranks would use different orders, or hang."""

    def __init__(self, loader: _CountsPasses, batches: Any) -> None:
        self._loader, self._batches, self._steps = loader, batches, Steps()
        self._unchecked = loader.sampler.order if loader.sampler.shuffle else None
        loader._last_pass = self._steps

    def __del__(self) -> None:
        self._steps.close()

    def __iter__(self) -> "_Pass":
        return self

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Any:
        steps, share = self._steps, self._loader.sampler
        steps.end()
        if self._unchecked and steps.have_collectives and steps.begun < share.steps:
            self._check_order()
        if share.is_uneven and steps.begun < share.steps:
            steps.check_uneven_end(is_next=steps.begun == share.steps - 1)
        try:
            batch = next(self._batches)
        except StopIteration:
            self._loader._last_pass = None  # However short it was, it was more than a look.
            raise
        steps.begin()
        return batch

    def _check_order(self) -> None:
        orders, self._unchecked = all_gather(self._unchecked), None
        if len(set(orders)) > 1:
            raise UsageError(
                "the workers are at different epochs of a shuffled loader, so their shares would "
                "overlap. Call loader.sampler.set_epoch(epoch) before each epoch, with the same "
                "number on every worker"
            )
