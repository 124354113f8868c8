"""The feed of a DataLoader whose dataset has indices. It loads no batch that it skips."""

import copy
import itertools
import random
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils import data

from runward.train._loaders.indexed import EvenBatches, RankSampler
from runward.train._loaders.standing_in import as_it_is, init_worker
from runward.train._loaders.steps import uneven_end
from runward.train._state.feeds import Deal, Dealt, Feed, Keys, length_of, set_epoch
from runward.train._state.progress import Progress
from runward.train._state.seeds import derive, reseed

_RANDOM = (data.RandomSampler, data.WeightedRandomSampler, data.SubsetRandomSampler)
_SETTINGS = (
    *("num_workers", "pin_memory", "timeout"),
    *("multiprocessing_context", "prefetch_factor"),
)
_KNOWN = {"torch", "torchdata", "runward"}
_SHUFFLED_AT_ONCE = 4096
"""Batches. An epoch may be too long to list."""
_given_seeds: dict[torch.Generator, int] = {}
"""The user's own seed for each sampler's generator, which gets another for each epoch."""


def is_indexed(loader: Any) -> bool:
    """A subclass that reads in a way of its own has to be replayed."""
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return False
    return {_package(cls) for cls in type(loader).__mro__ if "__iter__" in vars(cls)} <= _KNOWN


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


class IndexedFeed(Feed):
    """Draws each epoch's indices here, and has a loader of its own fetch them, each with a seed."""

    def __init__(self, loader: Any, deal: Deal, keys: Keys, *, is_whole: bool) -> None:
        """With `is_whole`, a sampler that divides the data among the ranks is undone."""
        super().__init__(loader, deal, keys)
        self._is_batched = loader.batch_sampler is not None
        self._indices = loader.batch_sampler if self._is_batched else loader.sampler
        self._sampler = getattr(loader.batch_sampler, "sampler", self._indices)
        if isinstance(self._sampler, data.DistributedSampler):
            self._use(self._own_share(is_whole))
        elif _package(type(self._sampler)) == "torchdata":  # Its shuffle has a state of its own.
            self._use(data.RandomSampler(loader.dataset))
        generator = getattr(getattr(self._sampler, "_whole", self._sampler), "generator", None)
        if isinstance(generator, torch.Generator):
            self.salt = _given_seeds.setdefault(generator, generator.initial_seed())
        self.batches = length_of(self._indices)
        self._is_torch = {_package(type(each)) for each in (self._indices, self._sampler)} <= _KNOWN
        self._next_epoch, self._tasks, self._generator = 0, _Tasks(), torch.Generator()
        # Workers that outlive an epoch would not hear `set_epoch`.
        persists = loader.persistent_workers and not hasattr(loader.dataset, "set_epoch")
        self._reader = data.DataLoader(
            _Fetcher(loader, self._is_batched),
            batch_size=None,
            sampler=self._tasks,
            collate_fn=as_it_is,
            worker_init_fn=partial(init_worker, loader.dataset, loader.worker_init_fn),
            generator=self._generator,
            persistent_workers=persists,
            **{name: getattr(loader, name) for name in _SETTINGS},
        )

    def open(self, place: Progress, saved: Any) -> Iterator[Dealt]:
        assert place.order is not None
        key = self.keys.own if type(self._sampler) in _RANDOM else self.keys.usual
        is_divided = isinstance(self._sampler, data.DistributedSampler)
        order = place.order if is_divided else derive(place.order, key)
        for epoch in range(self._next_epoch, 0 if self._is_torch else place.epoch):
            deque(self._draw(epoch, order), maxlen=0)  # It may have a generator of its own.
        self._next_epoch = place.epoch + 1
        drawn, seed = self._draw(place.epoch, order), derive(place.order, self.keys.own)
        for used, new_seed in place.new_seeds:
            seed = derive(seed, new_seed)
            if self._is_shuffled:
                drawn = _shuffled_after(used // self.batch_items, drawn, derive(new_seed))
        numbered = itertools.islice(enumerate(drawn), place.batch, None)
        shapes, steps = itertools.tee(self.deal.steps(numbered))
        self._tasks.left = (
            (derive(seed, step[number][0]), step[number][1])
            for step in steps
            for number in self.deal.numbers(len(step))
        )
        self._generator.manual_seed(seed)
        batches = iter(self._reader)
        for step in shapes:
            numbers = self.deal.numbers(len(step))
            yield Dealt(len(step), numbers, itertools.islice(batches, len(numbers)), step[0])

    @property
    def _is_shuffled(self) -> bool:
        """Whether the order of the batches is known to mean nothing."""
        sampler = self._sampler
        is_divided = isinstance(sampler, data.DistributedSampler)
        return self._is_torch and (sampler.shuffle if is_divided else type(sampler) in _RANDOM)

    def _draw(self, epoch: int, order: int) -> Iterator[Any]:
        """The indices of each of an epoch's batches."""
        set_epoch(self.loader, epoch)
        if isinstance(self._sampler, data.DistributedSampler):
            self._sampler.set_epoch(epoch)
        if isinstance(self._sampler, RankSampler):
            self._sampler.set_seed(order)
        elif isinstance(generator := getattr(self._sampler, "generator", None), torch.Generator):
            generator.manual_seed(order)
        reseed(order)
        for number, indices in enumerate(self._indices):
            yield indices
            if not self._is_torch:  # torch's samplers have made all their draws by now.
                reseed(order, number)

    def _own_share(self, is_whole: bool) -> Any:
        sampler = copy.copy(self._sampler)
        if not is_whole:
            if isinstance(sampler, RankSampler) and sampler.is_uneven:
                raise uneven_end()
            self.batch_items *= sampler.num_replicas
        elif isinstance(sampler, RankSampler):
            return sampler._whole
        else:
            sampler.rank, sampler.num_replicas = 0, 1
            sampler.num_samples = sampler.total_size = len(sampler.dataset)
        return sampler

    def _use(self, sampler: Any) -> None:
        self._sampler, keys = sampler, self._indices
        if not self._is_batched:
            self._indices = sampler
        elif isinstance(keys, EvenBatches) and not isinstance(sampler, RankSampler):
            self._indices = data.BatchSampler(sampler, keys.batch_size, keys.drop_last)
        else:
            self._indices = copy.copy(keys)
            self._indices.sampler = sampler


def _shuffled_after(used: int, batches: Iterator[Any], seed: int) -> Iterator[Any]:
    yield from itertools.islice(batches, used)
    chance = random.Random(seed)
    while some := list(itertools.islice(batches, _SHUFFLED_AT_ONCE)):
        chance.shuffle(some)
        yield from some


class _Tasks:
    """A sampler that gives whatever it was last handed."""

    left: Iterator[tuple[int, Any]]

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return self.left


class _Fetcher(data.Dataset):
    """A dataset whose items are the user's collated batches."""

    def __init__(self, loader: Any, is_batched: bool) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn
        self._is_batched = is_batched

    def __getitem__(self, task: tuple[int, Any]) -> Any:
        (seed, indices), dataset = task, self._dataset
        reseed(seed)
        if not self._is_batched:
            return self._collate(dataset[indices])
        many = getattr(dataset, "__getitems__", None)
        return self._collate(many(indices) if many else [dataset[index] for index in indices])
