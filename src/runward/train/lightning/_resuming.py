"""Restoring what Lightning's checkpoint lacks, so that a resumed run matches an unbroken one."""

import itertools
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

RandomState = dict[str, Any]


def get_random_state(trainer: Any) -> RandomState:
    """Return every generator's state, in types that `torch.load` takes with `weights_only`."""
    device = trainer.strategy.root_device
    state = {"python": random.getstate(), "cpu": torch.get_rng_state()}
    state["loaders"] = [generator.get_state() for generator in _generators(trainer)]
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    if numpy_random := sys.modules.get("numpy.random"):
        name, keys, *rest = numpy_random.get_state()
        state["numpy"] = (name, keys.tolist(), *rest)
    return state


def set_random_state(trainer: Any, state: RandomState | None) -> None:
    if state is None:
        return
    device = trainer.strategy.root_device
    random.setstate(state["python"])
    torch.set_rng_state(state["cpu"])
    for generator, own in zip(_generators(trainer), state.get("loaders", []), strict=False):
        generator.set_state(own)
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)
    if (numpy_random := sys.modules.get("numpy.random")) and "numpy" in state:
        numpy_random.set_state(state["numpy"])


def _generators(trainer: Any) -> list[torch.Generator]:
    loaders = trainer.fit_loop._combined_loader.flattened
    owners = [*loaders, *(getattr(loader, "sampler", None) for loader in loaders)]
    found = (getattr(owner, "generator", None) for owner in owners)
    return [generator for generator in found if isinstance(generator, torch.Generator)]


class EpochReplay:
    """Records the random states that gave an epoch its order, to resume in the middle of it.

    Lightning has no hooks at those points, so this wraps two methods of its loops.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.states: dict[str, RandomState] = {}
        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        load_states = partial(type(fit_loop)._load_combined_loader_states, fit_loop)
        fit_loop._load_combined_loader_states = partial(self._before_opening, load_states)
        epoch_loop.on_run_start = partial(self._start, type(epoch_loop).on_run_start, epoch_loop)

    def _before_opening(self, load_states: Callable[[], None]) -> None:
        load_states()
        for loader in self._trainer.fit_loop._combined_loader.flattened:
            if isinstance(loader, DataLoader):  # Workers would keep their random state, unsaved.
                vars(loader)["persistent_workers"] = False
        self.states = {"at_opening": get_random_state(self._trainer)}

    def _start(self, start: Callable[[Any, Any], None], epoch_loop: Any, fetcher: Any) -> None:
        is_new = not epoch_loop.restarting
        if is_new and self._trainer.current_epoch > 0:  # The first epoch's loader is open already.
            self.states = {"at_opening": get_random_state(self._trainer)}
        start(epoch_loop, fetcher)
        if is_new:
            self.states["at_first_batch"] = get_random_state(self._trainer)

    def skip_done_batches(self, saved: RandomState) -> None:
        """After a checkpoint from within an epoch, have the loader go on where it was.

        Left to itself, Lightning gives the epoch's remaining steps the loader's first batches.
        """
        trainer, fit_loop = self._trainer, self._trainer.fit_loop
        combined, fetcher = fit_loop._combined_loader, fit_loop._data_fetcher
        self.states = {key: saved[key] for key in ("at_opening", "at_first_batch") if key in saved}
        fit_loop._restarting = False  # Or plateau schedules would miss this epoch.
        if any(hasattr(loader, "state_dict") for loader in combined.flattened):
            return
        done = fit_loop.epoch_loop.batch_progress.current.processed
        combined.reset()
        skipper = _SkippingSampler.install(combined.flattened)
        for loader in combined.flattened:
            _set_epoch(loader, trainer.current_epoch)
        unread = done - 1 if skipper else 0
        if skipper:
            skipper.count = unread
        set_random_state(trainer, self.states.get("at_opening"))
        iter(fetcher)
        set_random_state(trainer, self.states.get("at_first_batch"))
        for _ in range(done - unread):
            next(fetcher)
        fetcher.fetched -= done - unread  # Lightning adds the batches that are done.
        if skipper:
            vars(combined.flattened[0])["batch_sampler"] = skipper.batches


def _set_epoch(loader: Any, epoch: int) -> None:
    for owner in (loader, getattr(loader, "batch_sampler", None)):
        if set_epoch := getattr(getattr(owner, "sampler", None), "set_epoch", None):
            set_epoch(epoch)


class _SkippingSampler:
    """A batch sampler that once leaves its first `count` batches out, so that none is loaded."""

    def __init__(self, batches: Any) -> None:
        self.batches, self.count = batches, 0

    @classmethod
    def install(cls, loaders: list[Any]) -> "_SkippingSampler | None":
        loader = loaders[0]
        if len(loaders) > 1 or not isinstance(loader, DataLoader) or loader.batch_sampler is None:
            return None
        # Loader workers get to their random state only by loading the same batches again.
        if isinstance(loader.dataset, IterableDataset) or loader.num_workers:
            return None
        skipper = vars(loader)["batch_sampler"] = cls(loader.batch_sampler)
        return skipper

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        count, self.count = self.count, 0
        yield from itertools.islice(self.batches, count, None)


def step_plateau_schedules(fit_loop: Any) -> None:
    """Step plateau schedules before the epoch's checkpoint. Lightning would do so after it."""
    loop = fit_loop.epoch_loop
    if not fit_loop.restarting and loop._num_ready_batches_reached():
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        loop.update_lr_schedulers = lambda *_, **__: vars(loop).pop("update_lr_schedulers")


def is_between_epochs(fit_loop: Any) -> bool:
    return bool(fit_loop.epoch_progress.current.processed == fit_loop.epoch_progress.current.ready)


def close_epoch(fit_loop: Any) -> None:
    """After a checkpoint from an epoch's end, have the next epoch start like any other.

    Left to itself, Lightning 2.6 opens the loader before it restores the sampler's epoch, so the
    loader's workers serve the first epoch's order again. With `max_steps` it also ends the saved
    epoch a second time, which steps the schedules once too often.
    """
    progress = fit_loop.epoch_progress
    if hasattr(fit_loop, "on_iteration_done"):  # Since Lightning 2.5.
        for count in (progress.total, progress.current):
            count.completed = count.processed
        for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
            loop.on_iteration_done()
