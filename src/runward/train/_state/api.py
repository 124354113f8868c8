"""The public face of `State`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import partial
from numbers import Integral
from typing import Any

from runward._model.errors import UsageError
from runward._values.arguments import amount, mapping, optional, texts, whole
from runward._values.units import parse_duration_s
from runward.train import _worker
from runward.train._config import ValidationTaskConfig


class State:
    """All that training needs in order to go on, bit for bit, after any fault.

    Every rank makes one, after its parts. In a run that has a checkpoint, that restores them.

    Args:
        seed: For the order of the data and every random draw in a step. By default it is what rank
            0 has given `torch.manual_seed`, or else one that the run keeps.
        save_every: A number of steps, or a time such as "10m". By default, saving takes about 1% of
            the time.
        start_parts: The parts to take from the run's `start_from`, such as ["model"]. The rest
            begins anew, at step 0. By default, training goes on from where that was saved.
        parts: Anything with `state_dict()`, and dicts, lists, tensors and random generators.
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        save_every: int | str | timedelta | None = None,
        start_parts: Sequence[str] | str | None = None,
        **parts: Any,
    ) -> None:
        from runward.train._state.training import Training

        taken = optional(texts, "a name in start_parts", start_parts)
        chosen_seed = optional(whole, "seed", seed, 0)
        self._training = Training(parts, chosen_seed, _period(save_every), taken)
        _worker.allow_reports_outside_workers()

    @property
    def step(self) -> int:
        """The number of completed steps."""
        return self._training.progress.step

    @property
    def epoch(self) -> int:
        """The number of completed epochs."""
        return self._training.epoch()

    def batches(
        self, loader: Iterable[Any], *, epochs: int | None = None, max_steps: int | None = None
    ) -> Iterable[Any]:
        """This rank's batches, one for each step, from where the run left off.

        `epochs` and `max_steps` count from the run's start. With neither, leave with `break`.
        """
        return self._loop(loader, None, epochs, max_steps)

    def steps(
        self,
        loader: Iterable[Any],
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
        micro_batches: int,
    ) -> Iterable[Iterable[Any]]:
        """Steps of `micro_batches` batches, which the ranks share. Each yields this rank's.

        Once they are through, the gradient is the mean over all of them, whatever the group's size.
        """
        return self._loop(loader, whole("micro_batches", micro_batches, 1), epochs, max_steps)

    def report(
        self, metrics: Mapping[str, Any], *, validation: bool | ValidationTaskConfig = False
    ) -> None:
        """Save now, and report that as a checkpoint with these metrics. Every rank must call it."""
        self._training.report(mapping("metrics", metrics), validation)

    def _loop(
        self, loader: Any, micro_batches: int | None, epochs: int | None, max_steps: int | None
    ) -> Iterable[Any]:
        limits = [optional(whole, "epochs", epochs, 0), optional(whole, "max_steps", max_steps, 0)]
        return _Loop(partial(self._training.loop, loader, micro_batches, limits))


class _Loop:
    """An iterable, and no iterator, so that a `break` ends it even if a progress bar keeps it."""

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Any]:
        return self._start()


def _period(save_every: object) -> float | None:
    """An int of steps, or a float of seconds."""
    if isinstance(save_every, str):
        return float(parse_duration_s(save_every))
    if isinstance(save_every, timedelta):
        return amount("save_every", save_every.total_seconds())
    if save_every is None or isinstance(save_every, Integral):
        return optional(whole, "save_every", save_every, 1)
    raise UsageError(
        f"save_every must be a number of steps or a time such as '10m', not {save_every!r}"
    )
