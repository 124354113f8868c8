"""A metrics file as curves. It is read once, and after that only what is appended.

Memory doesn't grow with the run, but for a small index that zooming uses.
"""

import pickle
import subprocess
import sys
import threading
from bisect import bisect_left, bisect_right
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from runward._dashboard.columns import Column, columns, times
from runward._dashboard.sketch import Curve, Sketch
from runward._os.hardware import cores
from runward._os.processes import python_command
from runward._store.metrics import last_row

BLOCK_BYTES = 1 << 17
MAX_LINE_BYTES = 1 << 22
SHARE_BYTES = 1 << 25
"""A backlog gets one process for each share of this size, up to `MAX_SHARES`."""
MAX_SHARES = 4

Window = tuple[int, int]
"""A first and a last report."""


class Curves(NamedTuple):
    """The curves of one rank's metrics."""

    by_metric: dict[str, Curve]
    starts: dict[int, int]
    """Each attempt's first report."""
    is_complete: bool
    """False if there are more than `MAX_METRICS`."""


class _Block(NamedTuple):
    """Where in the file some reports are, so that zooming can read just those."""

    offset: int
    length: int
    reports: Window


class _ParsedRange:
    """The sketch and the index of a part of the file, from one line's start up to `end`."""

    def __init__(self, start: int, sketch: Sketch) -> None:
        self.end, self.sketch = start, sketch
        self.starts: dict[int, int] = {}
        self.index: list[_Block] = []

    def read_until(self, path: Path, until: int) -> None:
        """Parse whole lines up to an offset. One that is still being written is left for later."""
        if last := last_row(path):  # Saves filling narrow buckets only to merge them.
            self.sketch.widen_for(last.report)
        with path.open("rb") as file:
            while (left := until - file.seek(self.end)) > 0:
                block = file.read(min(BLOCK_BYTES, left - 1)) + file.readline(MAX_LINE_BYTES)
                if not (whole := block[: block.rfind(b"\n") + 1]):
                    return
                self._add_block(whole)

    def extend(self, later: "_ParsedRange") -> None:
        self.sketch.extend(later.sketch)
        for attempt, start in later.starts.items():
            self.starts.setdefault(attempt, start)
        self.index += later.index
        self.end = later.end

    def _add_block(self, block: bytes) -> None:
        if found := _columns_for(self.sketch, block):
            first = min(column.reports[0] for column in found)
            last = max(column.reports[-1] for column in found)
            self.index.append(_Block(self.end, len(block), (first, last)))
            self.sketch.widen_for(last)
        for column in found:
            start = column.reports[0]
            self.starts[column.attempt] = min(start, self.starts.get(column.attempt, start))
            self.sketch.add(column)
        self.end += len(block)


class CurveReader:
    """Gives the curves of one growing metrics file. Threads may share it."""

    def __init__(self, path: Path, buckets: int, *, is_averaged: bool = False) -> None:
        """Averaged curves are for comparing runs, and have the column of times among them."""
        self._path, self._buckets = path, buckets
        self._lock = threading.Lock()
        self._parsed = _ParsedRange(0, Sketch(buckets, is_averaged=is_averaged))

    def curves(self, window: Window | None = None, first_attempt: int = 0) -> Curves:
        """With a window, those reports are read again, to show them in more detail."""
        with self._lock:
            if self._path.is_file():
                self._catch_up()
            read = self._parsed
            sketch = self._zoom(*window) if window and read.index else read.sketch
            starts = {at: start for at, start in read.starts.items() if at >= first_attempt}
            return Curves(dict(sketch.curves(starts)), starts, read.sketch.is_complete)

    def _catch_up(self) -> None:
        """Parse what is new. Parsing holds the GIL, so a long backlog is shared among processes.

        A million reports take 0.57 s on two cores, and 1.1 s in one process, which misses the
        target of 1 s in `bench/suites/dashboard.py`.
        """
        ends = self._share_ends()
        with ExitStack() as stack:
            helpers = [stack.enter_context(self._start_helper(*share)) for share in pairwise(ends)]
            self._parsed.read_until(self._path, ends[0])
            for helper in helpers:
                self._parsed.extend(pickle.loads(helper.communicate()[0]))

    def _start_helper(self, start: int, end: int) -> subprocess.Popen[bytes]:
        is_averaged = int(self._parsed.sketch.is_averaged)
        command = python_command(__name__, self._path, self._buckets, is_averaged, start, end)
        return subprocess.Popen(command, stdout=subprocess.PIPE)

    def _share_ends(self) -> list[int]:
        start, size = self._parsed.end, self._path.stat().st_size
        shares = min((size - start) // SHARE_BYTES, cores(), MAX_SHARES)
        with self._path.open("rb") as file:
            cuts = (start + (size - start) * share // shares for share in range(1, shares))
            return [*(file.seek(cut) + len(file.readline(MAX_LINE_BYTES)) for cut in cuts), size]

    def _zoom(self, first: int, last: int) -> Sketch:
        sketch = self._parsed.sketch.empty_copy()
        sketch.widen_for(last - first)
        with self._path.open("rb") as file:
            for block in self._parsed.index:
                if block.reports[1] < first or block.reports[0] > last:
                    continue
                file.seek(block.offset)
                found = _columns_for(sketch, file.read(block.length))
                for attempt, metric, reports, values in found:
                    inside = slice(bisect_left(reports, first), bisect_right(reports, last))
                    if shown := reports[inside]:
                        sketch.add(Column(attempt, metric, shown, values and values[inside]))
        return sketch


def _columns_for(sketch: Sketch, block: bytes) -> list[Column]:
    return times(block) + columns(block) if sketch.is_averaged else columns(block)


def main(path: str, buckets: str, is_averaged: str, start: str, end: str) -> None:
    """Read one share of a file, for `CurveReader`."""
    parsed = _ParsedRange(int(start), Sketch(int(buckets), is_averaged=is_averaged == "1"))
    parsed.read_until(Path(path), int(end))
    sys.stdout.buffer.write(pickle.dumps(parsed))
