"""A map in the simulation: its workers, its task log, and what must be true of both.

A task succeeds ("ok"), is "slow" and so returns the rest of its batch, "raises", "kills" its
worker, or "hangs" until its timeout or, with none, until its job's time limit.
"""

from collections import deque
from functools import partial
from random import Random

import msgspec
from msgspec.structs import replace

from runward._core import events as e
from runward._core.children.map import GIVE_UP_AFTER, MAX_STRIKES
from runward._core.group import messages as m
from runward._core.task_queue import TaskQueue, positions, ranges_of
from runward._failures.classify import death
from runward._model import tasks as t
from runward._model.exit_codes import Exit
from runward._model.reasons import Why, is_for
from runward._model.spec import MapSpec, Resources, Tasks
from runward._model.states import State
from runward.jobs._map import _FOR_WORKERS
from tests.core.agent import Elastic, Machine
from tests.core.cluster import FATAL, OF_JOBS, OF_QUEUES, Cluster
from tests.core.kit import BUG, KILLED, training
from tests.core.node import Worker, Workers
from tests.core.services import Killed
from tests.core.world import HARMLESS, World

GOOD, BAD = ("ok", "slow"), ("raises", "kills", "hangs")
UNSEEN = (*HARMLESS, "kill_in_log", "abort", "abort_unattended", "sigterm")
"""These can't be taken for a task's doing."""
DEADLY = ("kill", "kill_agent", "time_passes", "sigusr1", "warn", "no_fork")
_LINE = msgspec.json.Decoder(t.LogLine)


def map_of(count, timeout_s=None, max_concurrent=None, gpus=0.0):
    tasks = Tasks("items", count, "digest", timeout_s)
    worker = training(retry=_FOR_WORKERS, tasks=tasks)
    return MapSpec(replace(worker, resources=Resources(1, 1.0, gpus)), max_concurrent)


class TaskLog:
    """Outlives controllers, and asserts that nothing recorded is given out or recorded again."""

    def __init__(self, world):
        self._world, self.lines = world, []
        self.done, self._failed = set(), {}
        self.dies_in_next_write = False

    @property
    def failed(self):
        """The present generation's failures, by position."""
        return self._failed.setdefault(self._world.root.generation, {})

    def load(self):
        queue = TaskQueue(len(self._world.tasks))
        for generation, line in self.lines:
            queue.apply(line, is_current=generation == self._world.root.generation)
        return queue

    def append(self, lines):
        dies, self.dies_in_next_write = self.dies_in_next_write, False
        for line in lines[: self._world.random.randint(0, len(lines))] if dies else lines:
            if isinstance(line, t.Given):
                self.check_unrecorded(line.ranges, "given out")
            elif isinstance(line, t.Recorded) and line.chunk:
                self._record(line.chunk)
            self.lines.append(
                (self._world.root.generation, _LINE.decode(msgspec.json.encode(line)))
            )
        if dies:
            raise Killed

    def check_unrecorded(self, ranges, verb):
        again = {*positions(ranges)} & {*self.done, *self.failed}
        assert not again, f"{again} are recorded, and are {verb} again"

    def _record(self, chunk):
        self.check_unrecorded(chunk.ranges, "recorded")
        self.failed.update({each.position: each for each in chunk.failures})
        self.done |= {*positions(chunk.ranges)} - self.failed.keys()
        for failure in chunk.failures:
            self._world.check_failure(failure.position)


class MapWorker(Worker):
    """Does what `_worker.mapping` does, and leaves to chance what that leaves to the clock."""

    def __init__(self, world, spec, order):
        super().__init__(0, (), spec, order)
        self._world, self.batch, self._unwritten = world, deque(), {}
        self.given, self.warning, self.is_hung = (), None, False

    @property
    def unfinished(self):
        return {*self.batch, *self._unwritten}

    def _run(self, steps, restored):
        yield m.Join(0, m.Op.START)
        count = 1
        while not self.warning:
            yield m.AskTasks(count)
            if not self.given:
                return
            yield from self._work_through()
            count = self._world.random.randint(1, 4 * count)
        if self._world.random.random() < 0.5:
            yield m.Heard(self.warning)

    def _work_through(self):
        while self.batch:
            task, has_timeout = self._world.tasks[self.batch[0]], self._spec.tasks.timeout_s
            if task in ("slow", "hangs"):
                yield from self._flush([self.batch.pop() for _ in list(self.batch)[1:]][::-1])
            if task == "kills":
                self.leave()
                yield m.Exited(0, self._world.death)
            self.is_hung = task == "hangs" and not has_timeout
            yield m.Printed()
            self._unwritten[self.batch.popleft()] = task
            if not self.batch or self._world.random.random() < 0.2:
                yield from self._flush([])

    def _flush(self, returned):
        results, self._unwritten = self._unwritten, {}
        failures = tuple(
            t.TaskFailure(at, str(at), task, BUG.summary, BUG)
            for at, task in results.items()
            if task in BAD
        )
        self._world.computed |= {at for at, task in results.items() if task in GOOD}
        chunk = t.Chunk(ranges_of(results), "file", failures=failures) if results else None
        if chunk or returned:
            yield e.TasksDone(chunk, ranges_of(returned))


class MapWorkers(Workers):
    """The one worker of an attempt."""

    def __init__(self, world, programs, spec, order, disk, tell, host):
        super().__init__({}, spec, order, disk, tell, host)
        self._world, self._worker = world, MapWorker(world, spec, order)
        self.alive = [self._worker]

    def moves(self):
        worker = self._worker
        if worker.is_hung and not worker.last_words:
            return [partial(worker.leave, m.Exited(0, KILLED))] * worker.told_to_stop
        return super().moves()

    def take(self, order):
        if isinstance(order, m.SignalWorkers):
            self._worker.warning = order.signal
        super().take(order)

    def suffer(self, mishap, random):
        if mishap == "warn":
            self._worker.warning = "SIGUSR1"
        super().suffer(mishap, random)

    def _answer(self, worker, answer):
        super()._answer(worker, answer)
        if not worker.last_words:
            self._world.check_batch(answer.tasks)
            worker.given, worker.batch = answer.tasks, deque(positions(answer.tasks))


class MapWorld(World):
    """`tasks` says what each does."""

    def __init__(self, spec, tasks, random, backend=Machine):
        self.tasks, self.task_log, self.computed = tasks, TaskLog(self), set()
        self.death = random.choice([KILLED, death(-9, "", "", out_of_memory=True)])
        self.blows = self._strikes = 0
        """The troubles that can end a worker, and those of them that can be laid on its task."""
        super().__init__(spec, (), random, backend)

    def start_workers(self, *arguments):
        return MapWorkers(self, *arguments)

    def suffer(self, trouble):
        if trouble == "kill_in_log":
            self.task_log.dies_in_next_write = True
            return
        self.blows += trouble in (*DEADLY, "time_limit", "lose_node")
        self._strikes += trouble in (*DEADLY, *FATAL, "time_limit")
        super().suffer(trouble)

    def check_batch(self, ranges):
        assert not {*positions(ranges)} & self.task_log.done, "a task with a value is run again"
        others = {at for share in self._shares for x in share.workers.alive for at in x.unfinished}
        assert not {*positions(ranges)} & others, "a task is with two workers"

    def check_failure(self, position):
        is_excused = self._strikes >= MAX_STRIKES
        assert self.tasks[position] in BAD or is_excused, f"the innocent {position} has failed"

    def _move(self):
        """Only its job's time limit ends a task that hangs with no timeout."""
        if super()._move():
            return True
        hung = [x for x in self.agents if any(w.is_hung for s in x.shares for w in s.workers.alive)]
        for agent in hung:
            agent.warn()
        return bool(hung)

    def _run_controller(self):
        try:
            super()._run_controller()
        except Killed:
            self.suffer("kill_controller")

    def _check_ending(self, run):
        super()._check_ending(run)
        if self.tree[run] is not self.root or self.root.state is State.ABORTED:
            return
        log, counts = self.task_log, self.root.tasks
        assert log.done <= self.computed
        assert (counts.done, counts.failed) == (len(log.done), len(log.failed))
        assert self.root.state is State.ERRORED or len(log.done) == len(self.tasks)


def simulate_map(seed):
    """Return the world after its map has ended, been mended and been resumed to its end."""
    random = Random(seed)
    choice, backend = random.choice, random.choice([Machine, Elastic, Cluster, Cluster])
    kinds = ["ok"] * choice([0, 2, 10, 30]) + random.choices([*GOOD, *BAD], k=random.randint(1, 3))
    tasks = random.choices(kinds, k=random.randint(0, choice([5, 30])))
    timeout_s = choice([None, 60.0]) if backend is Cluster else 60.0
    spec = map_of(len(tasks), timeout_s, choice([None, 1, 2, 3]), choice([0.0, 1.0]))
    of_jobs, of_queues, fatal = (OF_JOBS * 3, OF_QUEUES, FATAL) if backend is Cluster else [()] * 3
    unseen = [*HARMLESS, *UNSEEN, *of_queues]
    kinds = choice([unseen, [*unseen, *of_jobs], [*unseen, *DEADLY * 2, *of_jobs, *fatal]])
    troubles = random.choices(kinds, k=random.randint(1, 5))

    world = MapWorld(spec, tasks, random, backend)
    world.shake(troubles, random.randint(0, 500))
    world.task_log.dies_in_next_write = False
    world.finish()
    if world.blows < MAX_STRIKES and not {*troubles} & {*FATAL}:
        if world.root.state is State.ABORTED:
            world.reopen()
            world.finish()
        _check_only_the_bad_failed(world)

    world.tasks = ["ok"] * len(tasks)
    for _ in range(2):  # The scheduler may have a refusal in store.
        if world.root.state is not State.FINISHED:
            world.reopen()
            world.finish()
    assert world.root.state is State.FINISHED or "refusal" in troubles
    return world


def _check_only_the_bad_failed(world):
    outcome, log = world.root.outcome, world.task_log
    bad = {at for at, task in enumerate(world.tasks) if task in BAD}
    assert outcome.status == (Exit.TASKS_FAILED if bad else Exit.SUCCESS), outcome
    if is_for(outcome.message, Why.TASKS_FAILED_ALIKE):
        assert len(log.failed) >= GIVE_UP_AFTER
    else:
        assert (log.failed.keys(), len(log.done)) == (bad, len(world.tasks) - len(bad))
