"""Timing a rank's own part of each step: its wait for data, and its work up to the gradients.

What follows the gradients is left out, since every rank there waits for the slowest.
"""

import os
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

from runward._core.group import messages as m

MAX_PENDING = 256


class _Clock:
    """The time, less what this thread has spent waiting for a core, which a busy machine adds."""

    def __init__(self) -> None:
        self._statistics: int | None = None
        with suppress(OSError):
            self._statistics = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
            weakref.finalize(self, os.close, self._statistics)

    def mark(self) -> Any:
        if self._statistics is None:
            return time.monotonic()
        with suppress(ProcessLookupError):  # The loop has outlived the thread that began it.
            return time.monotonic() - int(os.pread(self._statistics, 80, 0).split()[1]) / 1e9
        return None

    def has_passed(self, mark: Any) -> bool:
        return True

    def between(self, start: Any, end: Any) -> float:
        return max(0.0, float(end - start))


class _GpuClock(_Clock):
    """Python runs ahead of a GPU, so the times are the GPU's, read later and with no wait."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def mark(self) -> Any:
        if torch.cuda.is_current_stream_capturing():
            return None
        event: Any = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def has_passed(self, mark: Any) -> bool:
        return bool(mark.query())

    def between(self, start: Any, end: Any) -> float:
        return max(0.0, float(start.elapsed_time(end)) / 1000)


class _Span(NamedTuple):
    is_data: bool
    start: Any
    end: Any
    batches: int = 0
    """How many it was for, if not for the rank's own. Of some loaders, every rank reads all."""


class Stopwatch:
    """A step is a row of spans. Each begins where the last ended, or where `start` was called."""

    def __init__(self) -> None:
        self._clock: _Clock | None = None
        self._hook: Any = None
        self._since: Any = None
        self._is_computing = False
        self._spans: list[_Span] = []
        self._pending: deque[tuple[list[_Span], int]] = deque(maxlen=MAX_PENDING)
        self._saving_s = 0.0

    def begin_loop(self, parameters: Sequence[torch.Tensor], *, ends_at_gradient: bool) -> None:
        """A model's first parameter is the last to get its gradient."""
        first = next((each for each in parameters if each.requires_grad and each.is_leaf), None)
        self._clock = _GpuClock(first.device) if first is not None and first.is_cuda else _Clock()
        self._pending.clear()
        if self._hook:
            self._hook.remove()
        self._hook, self._spans, self._is_computing = None, [], False
        if first is not None and ends_at_gradient:
            hook = torch.compiler.disable(lambda _: self.computed())
            self._hook = first.register_post_accumulate_grad_hook(hook)

    def start(self) -> None:
        assert self._clock is not None
        self._since, self._is_computing = self._clock.mark(), False

    def opened(self, batches: int) -> None:
        """A step is about to begin, which has so many batches on all ranks together."""
        self.fetched()
        self._spans = [span._replace(batches=batches) for span in self._spans]

    def fetched(self) -> None:
        self._close(is_data=True)
        self._is_computing = True

    @contextmanager
    def meeting(self) -> Iterator[None]:
        """For a collective between the fetching of a batch and its use."""
        self._close(is_data=True)
        yield
        self.start()

    def computed(self) -> None:
        if self._is_computing:
            self._close(is_data=False)

    def end_step(self, batches: int) -> None:
        spans, self._spans, self._is_computing = self._spans, [], False
        self._pending.append((spans, batches))

    @contextmanager
    def saving(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self._saving_s += time.monotonic() - began

    def take(self) -> tuple[tuple[m.Lap, ...], float, float]:
        """The laps, the wait for data and the time spent saving, since the last call."""
        clock, laps, waited_s = self._clock, [], 0.0
        while clock and self._pending and all(map(clock.has_passed, _marks(self._pending[0][0]))):
            spans, batches = self._pending.popleft()
            data_s = compute_s = 0.0
            for span in spans:
                span_s = clock.between(span.start, span.end)
                waited_s += span_s * span.is_data
                data_s += span_s * span.is_data / (span.batches or batches or 1)
                compute_s += span_s * (not span.is_data) / (batches or 1)
            laps += [m.Lap(data_s, compute_s)] if batches else []
        saving_s, self._saving_s = self._saving_s, 0.0
        return tuple(laps), waited_s, saving_s

    def _close(self, *, is_data: bool) -> None:
        since = self._since
        self.start()
        if since is not None and self._since is not None:
            self._spans.append(_Span(is_data, since, self._since))


def _marks(spans: Sequence[_Span]) -> Iterator[Any]:
    return (mark for span in spans for mark in (span.start, span.end))
