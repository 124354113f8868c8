"""Which of a map's tasks are done, have failed, are with a worker, or are yet to be given out."""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from runward._model import tasks as t

PENDING, DONE, FAILED, TO_RETRY = range(4)
MAX_KINDS, MAX_NAMED = 100, 5
OTHER_KINDS = "others"
MAX_SUSPECTS = 50


def positions(ranges: t.Ranges) -> Iterator[int]:
    return (position for start, stop in ranges for position in range(start, stop))


def ranges_of(found: Iterable[int]) -> t.Ranges:
    ranges: list[tuple[int, int]] = []
    for position in found:
        follows = ranges and ranges[-1][1] == position
        ranges.append((ranges.pop()[0] if follows else position, position + 1))
    return tuple(ranges)


class TaskQueue:
    """The task log, folded. Apply all its lines, and then `open` it to give tasks out."""

    def __init__(self, count: int, name_of: Callable[[int], str] = str) -> None:
        """`name_of` gives the item at a position as text."""
        self._states, self.name_of = bytearray(count), name_of
        self.done = self.failed = self.free = 0
        self._has_succeeded, self._first_failures = False, 0
        """Both are of this generation. The second leaves out tasks that had failed before."""
        self.groups: dict[str, t.TaskGroup] = {}
        self.given: dict[str, t.Given] = {}
        """Each worker's last batch."""
        self._held: dict[str, dict[int, None]] = {}
        self._heard: dict[str, tuple[int, int]] = {}
        self.strikes = Counter[int]()
        self._free: deque[tuple[int, int]] = deque()

    @property
    def running(self) -> int:
        return sum(map(len, self._held.values()))

    @property
    def may_get_tasks_back(self) -> bool:
        """Whether any worker has tasks that it has not begun."""
        return any(len(held) > 1 for held in self._held.values())

    def began_with_failures(self, count: int) -> bool:
        """Whether the first so many failed alike. Known failures count only if none is done."""
        failed = self._first_failures if self.done else self.failed
        return not self._has_succeeded and failed >= count and len(self.groups) == 1

    def held_by(self, worker: str) -> list[int]:
        return list(self._held.get(worker, ()))

    def has_heard(self, source: t.Source) -> bool:
        return (source.attempt, source.number) <= self._heard.get(source.worker, (0, 0))

    def apply(self, line: t.LogLine, *, is_current: bool = True) -> None:
        """A line of an earlier generation is not `current`: its failures are to be tried again."""
        if isinstance(line, t.Struck):
            self.strikes.update(positions(line.ranges) if is_current else ())
            return
        if source := line.source:
            self._heard[source.worker] = source.attempt, source.number
        if isinstance(line, t.Given):
            self.given[line.source.worker] = line
            self._held[line.source.worker] = dict.fromkeys(positions(line.ranges))
            return
        held = self._held.get(source.worker, {}) if source else {}
        ended = line.chunk.ranges if line.chunk else ()
        for position in positions(ended + line.returned):
            held.pop(position, None)
        if line.chunk:
            failed = {failure.position for failure in line.chunk.failures}
            before = self.done
            self.mark_done(each for each in positions(ended) if each not in failed)
            self._has_succeeded |= is_current and self.done > before
            for failure in line.chunk.failures:
                self._fail(failure, is_current)

    def mark_done(self, done: Iterable[int]) -> None:
        states = self._states
        for position in done:
            self.done += states[position] != DONE
            self.failed -= states[position] == FAILED
            states[position] = DONE

    def mark_to_retry(self, failed: Iterable[int]) -> None:
        for position in failed:
            if self._states[position] == PENDING:
                self._states[position] = TO_RETRY

    def open(self, is_alive: Callable[[t.Source], bool]) -> None:
        """Earlier failures come last, so that they can't keep the untried from being tried."""
        self._held = {x: held for x, held in self._held.items() if is_alive(self.given[x].source)}
        states = bytearray(self._states)
        for position in (position for held in self._held.values() for position in held):
            states[position] = DONE
        for state in (PENDING, TO_RETRY):
            self._free += (found.span() for found in re.finditer(bytes([state]) + b"+", states))
        self.free = sum(stop - start for start, stop in self._free)

    def take(self, count: int) -> t.Ranges:
        """A task that was lost with its worker goes in a small batch, and the next time alone."""
        taken: list[int] = []
        while self._free and len(taken) < count:
            start, stop = self._free.popleft()
            end = min(stop, start + count - len(taken))
            for at in range(start, end) if self.strikes else ():
                place, strikes = len(taken) + at - start, self.strikes.get(at, 0)
                if strikes > 1 or (strikes and place >= MAX_SUSPECTS):
                    end, count = at + (place == 0), 0
                    break
            taken += range(start, end)
            self._free.extendleft([(end, stop)] * (end < stop))
        self.free -= len(taken)
        return ranges_of(taken)

    def put_back(self, returned: Iterable[int]) -> None:
        waiting = [at for at in returned if self._states[at] in (PENDING, TO_RETRY)]
        self._free.extendleft(reversed(ranges_of(waiting)))
        self.free += len(waiting)

    def release(self, worker: str) -> None:
        self.put_back(self._held.pop(worker, ()))

    def _fail(self, failure: t.TaskFailure, is_current: bool) -> None:
        if self._states[failure.position] in (DONE, FAILED):
            return
        self._first_failures += is_current and self._states[failure.position] == PENDING
        self._states[failure.position] = FAILED if is_current else TO_RETRY
        if is_current:
            self.failed += 1
            has_room = failure.kind in self.groups or len(self.groups) < MAX_KINDS
            kind = failure.kind if has_room else OTHER_KINDS
            group = self.groups.get(kind) or t.TaskGroup(kind, failure.summary, 0, ())
            items = (*group.items, failure.item)[:MAX_NAMED]
            self.groups[kind] = replace(group, count=group.count + 1, items=items)
