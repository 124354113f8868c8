"""Reading the user's loader step after step, through the epochs, and keeping the place in it."""

import copy
from collections.abc import Generator, Iterable
from typing import Any

from torch.utils.data import Subset

from runward._model.errors import UsageError
from runward.train._loaders.items import Fingerprint
from runward.train._loaders.streams import StreamShare
from runward.train._loaders.wrapper import OnDevice
from runward.train._state.feeds import Deal, Dealt, Feed, Keys, StatefulFeed
from runward.train._state.group import Group
from runward.train._state.indexed import IndexedFeed, is_indexed
from runward.train._state.parts import Part
from runward.train._state.progress import Progress
from runward.train._state.seeds import derive
from runward.train._state.stopwatch import Stopwatch


class LoaderState(Part):
    """What a stream's loader knows of its place, as of the last completed step."""

    def get(self) -> Any:
        return self.value

    def set(self, saved: Any) -> None:
        self.value = saved

    def settings(self) -> Any:
        return {}

    def misfit(self, saved: Any) -> str | None:
        return None


class Reading:
    """One loader. With `micro_batches` the ranks share it, and without, each has its own."""

    def __init__(
        self, loader: Any, micro_batches: int | None, group: Group, is_alike: bool
    ) -> None:
        """`is_alike` says that the user's code has given all ranks one seed."""
        self.loader, self.micro_batches, self._group = loader, micro_batches, group
        self._move = loader.move if isinstance(loader, OnDevice) else None
        self._feed = _feed(loader.inner if self._move else loader, micro_batches, group, is_alike)
        own = self._feed.salt, self._feed.batches, _first_indices(self._feed.loader)
        salts, counts, subsets = zip(*group.gather(own), strict=True)
        self._salt, self.batches = salts[0], self._feed.batches
        if micro_batches and len(set(subsets)) > 1:
            raise UsageError(
                "the ranks' loaders have different Subsets, and steps() would take only a share of "
                "each. Give every rank the same dataset, and a random split one seed"
            )
        if len(set(counts)) > 1:
            raise UsageError(
                f"the ranks' loaders have {min(counts)} to {max(counts)} batches, so some ranks "
                "would wait for ever. Give every rank the whole dataset"
                + ("" if micro_batches else ", and divide it with prepare_data_loader()")
            )

    @property
    def drops_last(self) -> bool:
        return bool(getattr(self._feed.loader, "drop_last", False))

    def check_same_steps(self, saved: Progress) -> None:
        """For a place that a group of another size has saved."""
        feed = self._feed
        for what, before, now in [
            ("the data", saved.data, feed.data),
            ("the batch size", saved.batch_items, feed.batch_items),
            ("micro_batches", saved.micro_batches, self.micro_batches),
        ]:
            if before != now:
                raise UsageError(
                    f"{what} was {before} with a world size of {saved.workers}, and is {now} with "
                    f"{self._group.size}, so the resize would change the experiment. Make it the "
                    "same at any size: steps() shares out each step's batches itself"
                )

    def adopt(self, progress: Progress, state: LoaderState) -> None:
        """Make the place one in this loader, whose batches or dataset may be others than before."""
        feed = self._feed
        if progress.data != feed.data:
            if progress.batch:
                self._group.tell(
                    f"the data is now a {feed.data}, and was a {progress.data}, so epoch "
                    f"{progress.epoch} starts from its first batch"
                )
            progress.batch, progress.order, state.value = 0, None, {}
        elif not progress.batch:
            state.value = {}
        progress.batch = progress.batch * progress.batch_items // feed.batch_items
        progress.data, progress.batch_items = feed.data, feed.batch_items
        progress.micro_batches = self.micro_batches

    def epoch(
        self, progress: Progress, state: LoaderState, stopwatch: Stopwatch
    ) -> Generator[Dealt]:
        """The steps that are left of the present epoch."""
        if progress.order is None:
            progress.order = derive(progress.seed, self._salt, progress.epoch)
            progress.new_seeds = []
        steps, is_first = self._feed.open(progress, state.value), True
        while True:
            dealt = next(steps, None)
            if self.batches is None and not isinstance(self._feed.loader, StreamShare):
                with stopwatch.meeting():
                    self._check_even(dealt is not None, progress)
            if dealt is None:
                break
            if is_first and self.micro_batches:
                with stopwatch.meeting():
                    self._check_shared(dealt.first)
            is_first = False
            yield dealt._replace(batches=map(self._move, dealt.batches)) if self._move else dealt
        if progress.batch == 0:
            raise UsageError(
                f"the loader has no batch in epoch {progress.epoch}. It may be empty, smaller than "
                "one batch with drop_last=True, or an iterator that an earlier epoch has used up"
            )
        self.note_place(state)

    def note_place(self, state: LoaderState) -> None:
        if isinstance(self._feed, StatefulFeed):
            state.value = copy.deepcopy(self._feed.state())

    def _check_even(self, has_batch: bool, progress: Progress) -> None:
        have = self._group.gather(has_batch)
        if any(have) and not all(have):
            raise UsageError(
                f"rank {have.index(False)}'s stream ended after {progress.batch} batches, and rank "
                f"{have.index(True)}'s did not. Pass the loader through prepare_data_loader(), "
                "which evens them out, or make the streams endless and give max_steps"
            )

    def _check_shared(self, first: Any) -> None:
        if self._group.size > 1 and len(set(self._group.gather(Fingerprint(first).digest))) > 1:
            raise UsageError(
                "steps() divides the loader's batches among the ranks, but theirs begin "
                "differently. Give every rank the same loader, with all of the data"
            )


def _feed(loader: Any, micro_batches: int | None, group: Group, is_alike: bool) -> Feed:
    if not isinstance(loader, Iterable) or isinstance(loader, str | dict):
        raise UsageError(f"give the loop a DataLoader, not a {type(loader).__name__}")
    if isinstance(loader, enumerate | zip | map):
        raise UsageError(
            f"{type(loader).__name__}() has begun to read its loader, in an order that a restart "
            "can't repeat. Count with state.step, or give an object whose __iter__ makes that call"
        )
    is_share = isinstance(loader, StreamShare)
    if micro_batches:
        deal, keys = Deal(micro_batches, group.rank, group.size), Keys()
        if is_share:
            raise UsageError("steps() divides a stream itself: leave prepare_data_loader() out")
    else:
        deal, keys = Deal(), Keys(group.rank, None if is_alike or is_share else group.rank)
    if is_indexed(loader):
        return IndexedFeed(loader, deal, keys, is_whole=bool(micro_batches))
    is_stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    return (StatefulFeed if is_stateful else Feed)(loader, deal, keys)


def _first_indices(loader: Any) -> tuple[int, ...]:
    dataset = getattr(loader, "dataset", None)
    return tuple(map(int, dataset.indices[:16])) if isinstance(dataset, Subset) else ()
