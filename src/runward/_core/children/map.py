"""The machines of a map and of its workers: who gets which tasks, and how the map ends."""

import math
from random import Random

from msgspec.structs import replace

from runward._core import events as e
from runward._core import instructions as i
from runward._core.children.supervisor import Supervisor
from runward._core.history import Attempt, History
from runward._core.machine import Output
from runward._core.task_queue import TaskQueue, positions, ranges_of
from runward._core.training.machine import TrainingMachine
from runward._core.tree import RunTree
from runward._model import records as r
from runward._model import tasks as t
from runward._model.exit_codes import Exit, Outcome
from runward._model.faults import Failure, Fault, Kind
from runward._model.reasons import Why
from runward._model.spec import MapSpec, TrainSpec, TrialSpec

GIVE_UP_AFTER, MAX_STRIKES, MAX_TOLD_KINDS = 20, 3, 10
MIN_COUNT_GAP_S, MAX_COUNT_GAP_S = 0.5, 30.0
RATE_WINDOW_S = 60.0


class WorkerMachine(TrainingMachine):
    """A group of one, which passes its questions and its results on to the map."""

    def __init__(self, name: str, history: History, spec: TrainSpec, random: Random) -> None:
        super().__init__(history, spec, random)
        self._name = name

    def _react(self, event: e.Event) -> None:
        if isinstance(event, e.TasksChosen):
            if self._group_alive and event.source.attempt == self._news_attempt:
                self._emit(i.GiveTasks(event.source.number, event.ranges))
        else:
            super()._react(event)

    def _hear(self, news: e.GroupNews, at: float | None) -> None:
        if isinstance(news, e.TasksWanted | e.TasksDone):
            source = t.Source(self._name, self._news_attempt, self._last_news)
            self._emit(i.Post(r.ROOT, e.FromWorker(source, news)))
        elif isinstance(news, r.AttemptFailed):
            super()._hear(replace(news, failure=_without_ranks(news.failure)), at)
        else:
            super()._hear(news, at)

    def _emit(self, output: Output) -> None:
        super()._emit(output)
        if isinstance(output, r.AttemptEnded):
            ended = e.WorkerEnded(self._name, self.history.attempts[-1].number)
            self._emit(i.Post(r.ROOT, ended))


def _without_ranks(failure: Failure) -> Failure:
    faults = (replace(x, ranks=(), of_worker=True) if x.ranks else x for x in failure.faults)
    return Failure(tuple(faults))


class MapMachine(Supervisor):
    """Starts workers while there are tasks for them. A worker that gets none returns."""

    def __init__(self, tree: RunTree, spec: MapSpec) -> None:
        super().__init__(tree, r.ROOT, r.Role.WORKER, spec)
        self._spec, self._queue, self._is_loaded = spec, TaskQueue(0), False
        self._early: list[e.Event] = []
        self._asking: dict[str, tuple[t.Source, int]] = {}
        self._fed: set[str] = set()
        """The workers that have been given tasks, and so are not about to ask for their first."""
        self._dismissed: set[str] = set()
        self._progress_at_loss, self._progress_at_start = -1, dict[str, int]()
        self._counted_at, self._samples = -math.inf, list[tuple[float, int]]()

    @property
    def demand(self) -> int:
        wanted = len(self._active) + self._unclaimed
        return min(wanted, self._spec.max_concurrent or wanted)

    @property
    def _unclaimed(self) -> int:
        """The tasks that no worker, present or starting, is about to get."""
        return max(0, self._queue.free - len(self._active.keys() - self._fed - self._dismissed))

    @property
    def _has_more(self) -> bool:
        return not self._is_loaded or self._queue.free > 0

    @property
    def _progress(self) -> int:
        """A strike counts, as it is a step towards singling a task out."""
        return self._queue.done + self._queue.failed + self._queue.strikes.total()

    @property
    def _can_grow(self) -> bool:
        return self._unclaimed > 0

    @property
    def wants_room(self) -> bool:
        return self._can_grow and super().wants_room

    def _react(self, event: e.Event) -> None:
        match event:
            case e.Surveyed():
                self._emit(i.LoadTasks())
            case e.TasksLoaded(queue):
                self._load(queue)
            case e.FromWorker() | e.WorkerEnded() if not self._is_loaded:
                self._early.append(event)
            case e.FromWorker() | e.WorkerEnded():
                self._hear(event)
        super()._react(event)

    def _propose(self) -> None:
        spec = TrialSpec(self._created, {}, b"", self._spec.worker.resources)
        self._take_proposal(e.ChildProposed(spec))

    def _admit(self, name: str) -> None:
        self._progress_at_start[name] = self._progress
        super()._admit(name)

    def _retry(self, request: e.RetryRequested) -> None:
        """A worker that has ended is replaced by another."""

    def _check_for_standstill(self) -> None:
        """No searcher can hold a map up."""

    def _is_settled(self) -> bool:
        return self._is_loaded and super()._is_settled()

    def _next_deadline(self) -> float:
        return self._count_at if self._counts != self.history.tasks else math.inf

    def _review(self) -> None:
        if self._is_loaded:
            self._serve()
            is_first = bool(self._queue.done) and not (
                self.history.tasks and self.history.tasks.done
            )
            if self._now >= self._count_at or is_first:  # With one result, the name is taken.
                self._record_counts()
        super()._review()

    def _finalize_outcome(self) -> None:
        self._record_counts()

    def _outcome(self) -> Outcome:
        done, failed = self._queue.done, self._queue.failed
        reason = Why.TASKS_ENDED(done=done, failed=failed)
        return Outcome.of(Exit.TASKS_FAILED if failed else Exit.SUCCESS, reason)

    # The workers.

    def _load(self, queue: TaskQueue) -> None:
        """Workers whose end is yet to be heard of keep their tasks until then."""
        ending = {(x.worker, x.attempt) for x in self._early if isinstance(x, e.WorkerEnded)}

        def is_alive(source: t.Source) -> bool:
            attempt = self._tree[source.worker].open_attempt
            is_open = attempt is not None and attempt.number == source.attempt
            return is_open or (source.worker, source.attempt) in ending

        self._queue, self._is_loaded = queue, True
        queue.open(is_alive)
        self._fed = {worker for worker, given in queue.given.items() if is_alive(given.source)}
        for event in self._early:
            self._hear(event)

    def _hear(self, event: e.Event) -> None:
        queue = self._queue
        match event:
            case e.FromWorker(source, e.TasksWanted(count)) if not queue.has_heard(source):
                self._asking[source.worker] = source, count
            case e.FromWorker(source, e.TasksWanted()):  # The answer may never have been sent.
                if (given := queue.given.get(source.worker)) and given.source == source:
                    self._emit(i.Post(source.worker, e.TasksChosen(source, given.ranges)))
            case e.FromWorker(source, e.TasksDone(chunk, returned)) if not queue.has_heard(source):
                held = set(queue.held_by(source.worker))
                self._log(t.Recorded(source, chunk, returned))
                queue.put_back(each for each in positions(returned) if each in held)
            case e.WorkerEnded(worker, number):
                self._asking.pop(worker, None)
                self._fed.discard(worker)
                self._blame(
                    worker, next(x for x in self._tree[worker].attempts if x.number == number)
                )
                queue.release(worker)

    def _serve(self) -> None:
        """Batches shrink towards the end, so that the workers finish together."""
        queue, history = self._queue, self.history
        is_held = history.pause_wanted or history.outcome is not None
        for worker, (source, count) in list(self._asking.items()):
            share = math.ceil(queue.free / (2 * max(1, len(self._active))))
            ranges = () if is_held else queue.take(min(count, share))
            if ranges or is_held or not queue.may_get_tasks_back:
                del self._asking[worker]
                self._give(source, ranges)
        if is_held or not (queue.free or queue.may_get_tasks_back):
            for worker in self._active | self._waiting:
                if worker not in self._dismissed and worker not in self._fed:
                    self._dismiss(worker)

    def _dismiss(self, worker: str) -> None:
        self._dismissed.add(worker)
        self._emit(i.Post(worker, e.StopRequested(Why.NO_TASKS_LEFT())))
        if worker in self._waiting:  # One that was taken over with an outcome ends only then.
            self._admit(worker)

    def _give(self, source: t.Source, ranges: t.Ranges) -> None:
        worker = source.worker
        if ranges:
            self._samples = self._samples or [(self._now, self._queue.done + self._queue.failed)]
            self._log(t.Given(source, ranges, is_first=worker not in self._fed))
        (self._fed if ranges else self._dismissed).add(worker)
        self._emit(i.Post(worker, e.TasksChosen(source, ranges)))

    def _blame(self, worker: str, attempt: Attempt) -> None:
        """A task is suspect if its worker died, or if it had a whole job and did not end."""
        held, given = self._queue.held_by(worker), self._queue.given.get(worker)
        if not (held and given and attempt.failure) or self.history.outcome:
            return
        cause = attempt.failure.cause
        had_whole_job = cause.is_time_limit and given.is_first
        has_died = cause.kind is not Kind.PREEMPTED and cause.exit is not Exit.NODE_FAILURE
        if not (had_whole_job or has_died):
            return
        self._log(t.Struck(ranges_of(held)))
        if len(held) == 1 and self._queue.strikes[held[0]] >= MAX_STRIKES:
            why = Why.TASK_OUTLASTS_JOBS if had_whole_job else Why.TASK_ENDS_WORKERS
            fault = Fault(Kind.USER, cause.exit, why(cause.summary, count=MAX_STRIKES))
            failure = t.TaskFailure(
                held[0], self._queue.name_of(held[0]), why, fault.summary, fault
            )
            self._log(t.Recorded(None, t.Chunk(ranges_of(held), failures=(failure,))))

    def _end_child(self, name: str) -> None:
        """A worker that keeps being lost is replaced, unless nothing has come of its whole life."""
        for unended in (self._active, self._waiting):
            unended.pop(name, None)
        at_start, failure = self._progress_at_start.pop(name, None), self._tree[name].fatal
        if failure and self.history.outcome is None and (self._has_more or self._queue.running):
            cause, is_stuck = failure.cause, at_start == self._progress == self._progress_at_loss
            self._progress_at_loss = self._progress
            is_final = cause.kind in (Kind.USER, Kind.REFUSED)
            if is_stuck or (is_final and cause.exit is not Exit.OUT_OF_MEMORY):
                self._fail_outright(cause)
                self._shut_down(e.AbortRequested(Why.PARENT_FAILED()))

    # What is recorded.

    def _log(self, line: t.LogLine) -> None:
        queue = self._queue
        queue.apply(line)
        self._emit(i.LogTasks(line))
        for failure in line.chunk.failures if isinstance(line, t.Recorded) and line.chunk else ():
            told = [each.kind for each in self.history.task_failures]
            if failure.fault and failure.kind not in told and len(told) < MAX_TOLD_KINDS:
                self._emit(r.TaskFailed(failure))
        if queue.began_with_failures(GIVE_UP_AFTER) and queue.free and self.history.outcome is None:
            reason = Why.TASKS_FAILED_ALIKE(count=queue.failed)
            self._conclude(Outcome.of(Exit.TASKS_FAILED, reason))
            self._shut_down(e.AbortRequested(reason))

    @property
    def _count_at(self) -> float:
        age_s = self._now - self._samples[0][0] if self._samples else 0.0
        return self._counted_at + min(max(MIN_COUNT_GAP_S, age_s / 300), MAX_COUNT_GAP_S)

    @property
    def _counts(self) -> t.TaskCounts | None:
        """The same as the last that were recorded, unless a task has begun or ended."""
        queue, last = self._queue, self.history.tasks
        numbers = queue.done, queue.failed, queue.running
        if not self._is_loaded or (last and (last.done, last.failed, last.running) == numbers):
            return last
        groups = sorted(queue.groups.values(), key=lambda group: -group.count)
        return t.TaskCounts(*numbers, self._rate, tuple(groups[:MAX_TOLD_KINDS]))

    @property
    def _rate(self) -> float:
        """Since the last count that is at least `RATE_WINDOW_S` old, or since the first task."""
        older = (each for each in reversed(self._samples) if self._now - each[0] >= RATE_WINDOW_S)
        at, ended = next(older, self._samples[0] if self._samples else (self._now, 0))
        return (self._queue.done + self._queue.failed - ended) / (self._now - at or math.inf)

    def _record_counts(self) -> None:
        if (counts := self._counts) and counts != self.history.tasks:
            self._emit(r.TasksCounted(counts))
            self._counted_at = self._now
            if counts.running or self._samples:
                self._samples.append((self._now, counts.done + counts.failed))
