"""The batches of an epoch from any place in it, with draws that depend on that place alone."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple

import torch
from torch.utils import data

from runward.train._loaders.indexed import rank_samplers
from runward.train._loaders.wrapper import Wrapper
from runward.train._state.progress import Progress
from runward.train._state.seeds import derive, reseed


class Dealt(NamedTuple):
    """One rank's share of a step."""

    total: int
    """How many of the loader's batches the step uses."""
    numbers: range
    """The numbers, within the step, of those that this rank has."""
    batches: Iterator[Any]
    first: Any
    """The step's first batch, or its indices, for ranks that share a loader to compare."""


class Keys(NamedTuple):
    """What a rank adds to seeds. Ranks that share one loader add nothing."""

    own: int | None = None
    usual: int | None = None
    """For draws that the user's code may count on being alike: None if it seeded ranks alike."""


class Deal(NamedTuple):
    """How a loader's batches go to the ranks. By default, each rank has a loader of its own."""

    per_step: int = 1
    rank: int = 0
    size: int = 1

    def numbers(self, total: int) -> range:
        return range(self.rank, total, self.size)

    def steps(self, items: Iterable[Any]) -> Iterator[list[Any]]:
        items = iter(items)
        while step := list(itertools.islice(items, self.per_step)):
            yield step


class Feed:
    """A loader that can only be read from its start, and so is replayed to its place."""

    def __init__(self, loader: Any, deal: Deal, keys: Keys) -> None:
        self.loader, self.deal, self.keys = loader, deal, keys
        self.batch_items: int = getattr(loader, "batch_size", None) or 1
        self.batches: int | None = None
        """How many an epoch has, if that is certain."""
        generator: Any = getattr(loader, "generator", None)
        self.salt = generator.initial_seed() if isinstance(generator, torch.Generator) else None
        """The seed that the user has given this loader, if any."""

    @property
    def data(self) -> str:
        dataset = getattr(self.loader, "dataset", self.loader)
        return f"{type(dataset).__name__} of {length_of(dataset) or 'unknown length'}"

    def open(self, place: Progress, saved: Any) -> Iterator[Dealt]:
        """The rest of an epoch. `saved` is what `state` gave at that place."""
        seed = derive(place.order, self.keys.usual)
        for sampler in rank_samplers:  # This may be a progress bar, say, around a prepared loader.
            sampler.set_seed(derive(place.order))
            sampler.set_epoch(place.epoch)
        for step in self.deal.steps(self._read(place.epoch, place.batch, seed, saved)):
            numbers = self.deal.numbers(len(step))
            yield Dealt(len(step), numbers, map(step.__getitem__, numbers), step[0])

    def state(self) -> Any:
        """What the loader itself knows of its place."""
        return {}

    def _read(self, epoch: int, start: int, seed: int, saved: Any) -> Iterator[Any]:
        return itertools.islice(_seeded(self._fresh(epoch, seed), seed, 0), start, None)

    def _fresh(self, epoch: int, seed: int) -> Any:
        """Loader workers that outlive an epoch would carry their random state into the next."""
        set_epoch(self.loader, epoch)
        wrapped = self.loader.inner if isinstance(self.loader, Wrapper) else None
        inner = self.loader if wrapped is None else wrapped
        if not isinstance(inner, data.DataLoader):
            return self.loader
        fresh = copy.copy(inner)
        generator = torch.Generator().manual_seed(seed)
        vars(fresh).update(persistent_workers=False, generator=generator, _iterator=None)
        if wrapped is None:
            return fresh
        wrapper = copy.copy(self.loader)
        wrapper._loader = fresh
        return wrapper


class StatefulFeed(Feed):
    """A loader with `state_dict()`, such as torchdata's."""

    _open: Any = None

    def state(self) -> Any:
        return {"loader": self._open.state_dict()}

    def _read(self, epoch: int, start: int, seed: int, saved: Any) -> Iterator[Any]:
        self._open = self._fresh(epoch, seed)
        if self._open is not self.loader and isinstance(self._open.dataset, data.IterableDataset):
            stream = _SeededStream(self._open.dataset, seed, self.batch_items)
            vars(self._open).update(dataset=stream, next_iter_state=None)
            saved = saved if start else None
        if saved:
            self._open.load_state_dict(saved["loader"])
        return _seeded(self._open, seed, start)


class _SeededStream(data.IterableDataset):
    """Seeds a loader worker before each batch, as a loader's state has no random state."""

    def __init__(self, stream: Any, seed: int, batch_items: int) -> None:
        self.stream, self.seed, self.batch_items = stream, seed, batch_items

    def __iter__(self) -> Iterator[Any]:
        if info := data.get_worker_info():
            object.__setattr__(info, "dataset", self.stream)
        return _SeededItems(self, info.id if info else 0)


class _SeededItems:
    def __init__(self, source: _SeededStream, worker: int) -> None:
        self._source, self._worker, self._count = source, worker, 0
        self._open()

    def __iter__(self) -> "_SeededItems":
        return self

    def __next__(self) -> Any:
        if self._count % self._source.batch_items == 0:
            reseed(self._source.seed, self._worker, self._count)
        item = next(self._items)
        self._count += 1
        return item

    def state_dict(self) -> dict[str, Any]:
        owners = {"stream": self._source.stream, "items": self._items}
        states = {name: x.state_dict() for name, x in owners.items() if hasattr(x, "state_dict")}
        return states | {"count": self._count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "stream" in state:
            self._source.stream.load_state_dict(state["stream"])
            self._open()
        if "items" in state:
            self._items.load_state_dict(state["items"])
        while len(state) == 1 and self._count < state["count"]:
            next(self)
        self._count = state["count"]

    def _open(self) -> None:
        reseed(self._source.seed, self._worker)
        self._items: Any = iter(self._source.stream)


def _seeded(loader: Iterable[Any], seed: int, start: int) -> Iterator[Any]:
    reseed(seed)
    batches = iter(loader)
    for number in itertools.count(start):
        reseed(seed, number)
        try:
            batch = next(batches)
        except StopIteration:
            return
        yield batch


def length_of(value: Any) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except TypeError:  # A loader of a stream has `__len__`, but no length.
        return None


def set_epoch(loader: Any, epoch: int) -> None:
    batches = getattr(loader, "batch_sampler", None)
    samplers = (getattr(owner, "sampler", None) for owner in (loader, batches))
    for owner in (loader, getattr(loader, "dataset", None), batches, *samplers):
        if tell := getattr(owner, "set_epoch", None):
            tell(epoch)
