"""A map's worker: it asks for batches, watches its executor, and writes the results."""

import math
import re
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from runward._core.events import TasksDone
from runward._core.group.messages import AskTasks, Raised, Returned
from runward._core.task_queue import positions, ranges_of
from runward._failures.capture import write_failure
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.reasons import Why
from runward._model.tasks import Chunk, TaskFailure, TaskResult
from runward._store.code.pickles import Call
from runward._store.tasks.items import Items
from runward._store.tasks.results import ResultsWriter
from runward._worker.mapping.calls import RunPython
from runward._worker.mapping.executor import Batch, Executor, Idle
from runward._worker.session import Session

BATCH_S, MAX_BATCH = 0.5, 20_000
"""A batch is sized to take this long. What is not begun after three times that is returned."""
FLUSH_S, FLUSH_BYTES = 0.5, 1024**2
LOOK_S = 0.1
MAX_TRACED_KINDS = 20

_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGHUP", "SIGINT")
"""A task that one of these has ended is run once more, as the signal may not have been its own."""
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")


class _Ended(Exception):
    def __init__(self, news: Returned | Raised) -> None:
        self.news = news


class MapWorker:
    """Returns when there are no more tasks, or after a warning, when another worker takes over."""

    def __init__(self, session: Session, load: Callable[[str], Call], python: RunPython) -> None:
        launch = session.launch
        assert launch.spec.tasks is not None
        self._session, self._timeout_s = session, launch.spec.tasks.timeout_s or math.inf
        self._items = Items(session.folder, launch.spec.tasks.items)
        self._start = partial(Executor, session, self._items, load, python)
        self._writer = ResultsWriter(session.folder, f"{launch.run}-{launch.attempt}-{launch.tag}")
        self._executor: Executor | None = None
        self._unwritten: dict[int, TaskResult] = {}
        self._bytes, self._flush_at = 0, math.inf
        self._retried: set[int] = set()
        self._kinds: set[str] = set()

    def run(self) -> Returned | Raised:
        count = 1
        try:
            self._ready_executor()
            while not self._warning and (ranges := self._session.ask(AskTasks(count)).tasks):
                began, batch = time.monotonic(), deque(positions(ranges))
                size = len(batch)
                self._work_through(batch, began + 3 * BATCH_S)
                count = next_count(count, size, time.monotonic() - began)
        except _Ended as ended:
            return ended.news
        if self._executor:
            self._executor.close()
        return Returned(0)

    @property
    def _warning(self) -> str | None:
        return next((each.signal for each in self._session.warnings.news), None)

    def _ready_executor(self) -> Executor:
        if self._executor is None:
            executor = self._start()
            while not (said := executor.listen(LOOK_S)) and executor.returncode is None:
                pass
            if fault := said[0].fault if said else executor.last_words().fault:
                raise _Ended(Raised(0, fault))
            self._executor = executor
        return self._executor

    def _work_through(self, batch: deque[int], until: float) -> None:
        while batch:
            executor = self._ready_executor()
            executor.give(Batch(ranges_of(batch), until))
            if self._follow(executor, batch, until):
                break
        self._flush(returned=list(batch))

    def _follow(self, executor: Executor, batch: deque[int], until: float) -> bool:
        """Take results off the batch. Returns False if the executor was lost in its first task."""
        began_at = time.monotonic()
        while True:
            looked_at = time.monotonic()
            said = executor.listen(min(LOOK_S, self._flush_at - looked_at))
            self._leave_if_terminated()
            for each in said:
                if isinstance(each, Idle):
                    return True
                began_at = time.monotonic()
                if not self._take(batch, each):
                    self._discard(executor)
                    return False
            if executor.returncode is not None or looked_at - began_at > self._timeout_s:
                self._lose(executor, batch)
                return False
            # It has looked at the clock after each result, so it begins none but the present task.
            if looked_at > until and len(batch) > 1:
                first = batch.popleft()
                self._flush(returned=list(batch))
                batch.clear()
                batch.append(first)
            elif time.monotonic() >= self._flush_at or self._bytes >= FLUSH_BYTES:
                self._flush()

    def _lose(self, executor: Executor, batch: deque[int]) -> None:
        self._discard(executor)
        result = executor.last_words()
        overdue = Fault(Kind.USER, Exit.WORKER_HUNG, Why.TASK_TIMED_OUT(timeout_s=self._timeout_s))
        if batch:
            item = self._items.name_of(batch[0])
            self._take(batch, replace(result, item=item, fault=result.fault or overdue))

    def _discard(self, executor: Executor) -> None:
        executor.kill()
        self._executor = None

    def _take(self, batch: deque[int], result: TaskResult) -> bool:
        """Returns False if the task stays in the batch, to be run again."""
        if fault := result.fault:
            said = f"{fault.signal} exit status {fault.exit_code} {fault.traceback}"
            if self._session.warnings.may_have_caused(said):
                self._leave()
            is_outside = fault.signal in _FROM_OUTSIDE and fault.exit is not Exit.OUT_OF_MEMORY
            if is_outside and batch[0] not in self._retried:
                self._retried.add(batch[0])
                return False
        self._unwritten[batch.popleft()] = result
        self._bytes += len(result.value) + len(result.output) + len(result.errors)
        self._flush_at = min(self._flush_at, time.monotonic() + FLUSH_S)
        return True

    def _leave_if_terminated(self) -> None:
        """SIGTERM may have reached a task's programs too, whose exit could pass for a success."""
        if self._warning == "SIGTERM":
            self._leave()

    def _leave(self) -> None:
        self._flush()
        raise _Ended(Returned(0))

    def _flush(self, returned: list[int] | None = None) -> None:
        results, chunk = self._unwritten, None
        self._unwritten, self._bytes, self._flush_at = {}, 0, math.inf
        if results:
            try:
                place = self._writer.write(list(results.values()))
            except OSError as error:
                raise _Ended(Raised(0, write_failure("the tasks' results", error))) from None
            failures = (self._failure(at, x.item, x.fault) for at, x in results.items() if x.fault)
            chunk = Chunk(ranges_of(results), *place, tuple(failures))
        if chunk or returned:
            self._session.link.send(TasksDone(chunk, ranges_of(returned or ())))

    def _failure(self, position: int, item: str, fault: Fault) -> TaskFailure:
        kind = _kind_of(fault, item)
        is_new = kind not in self._kinds and len(self._kinds) < MAX_TRACED_KINDS
        self._kinds |= {kind} if is_new else set()
        summary = fault.summary
        if isinstance(summary.cause, str):
            summary = replace(summary, cause=summary.cause[:300])
        return TaskFailure(position, item, kind, summary, fault if is_new else None)


def next_count(asked: int, given: int, took_s: float) -> int:
    """How many tasks to ask for, after a batch. A few quick ones say little, so it grows slowly."""
    return max(1, min(int(given * BATCH_S / took_s), 4 * asked, MAX_BATCH))


def _kind_of(fault: Fault, item: str) -> str:
    """An exception is known by its type and its line, as its message may well quote the item."""
    message = fault.message
    if fault.exception and fault.frames:
        message = ""
    elif isinstance(message, str):
        message = _QUOTED.sub("#", re.sub(rf"(?<!\w){re.escape(item)}(?!\w)", "#", message))
    return replace(fault, message=message).signature
