"""Simulated workers, which follow a list of steps, and the disk that they save to.

`moves` lists all that could happen next, so a caller that picks among them at random explores
the orders in which real processes could be heard.
"""

from functools import partial

from runward._core import events as e
from runward._core.group import messages as m
from runward._core.group.machine import GroupMachine
from runward._model import records as r
from tests.core.kit import BUG, DISK_FULL, ECC, ECHO, EXITED, KILLED, manifest_for, report, row

REPORTS = ("report", "save", "save_async")
COLLECTIVES = {"barrier": m.Op.BARRIER, "gather": m.Op.ALL_GATHER, "check": m.Op.PREEMPTION}
STEPS = (*REPORTS, *COLLECTIVES, "list")
MISHAPS = ("raise", "echo", "ecc", "kill", "warn", "no_fork", "disk_full")


class Disk:
    """What outlives agents and controllers."""

    def __init__(self):
        self.manifests, self.last, self.commits = {}, None, []
        self.is_full = False

    def commit(self, commit):
        """Returns None, once, if the disk has filled."""
        if self.is_full:
            self.is_full = False
            return None
        assert all(earlier.index < commit.index for earlier in self.commits)
        self.commits.append(commit)
        self.manifests[commit.index] = manifest_for(commit)
        return self.manifests[commit.index]

    def survey(self):
        return e.StoredState(tuple(self.manifests.values()), self.last)


class Worker:
    def __init__(self, rank, steps, spec, order):
        self.rank, self.attempt, self._spec = rank, order.attempt, spec
        self.spawned = self.told_to_stop = False
        self.asked = None
        self.copying = []
        self.last_words = None
        """Once it is on its way out, the events that are still to come."""
        self.messages = self._run(steps, order.latest.row.report if order.latest else 0)

    def _run(self, steps, restored):
        yield m.Join(self.rank, m.Op.START)
        if self._spec.resources.fewest:
            yield m.Reads()
        number = 0
        for step in steps:
            is_done = number < restored
            number += step in REPORTS
            if is_done:
                continue
            if step in REPORTS:
                yield from self._report(step, number)
            elif step == "list":
                yield m.AwaitCommits(self.rank)
                yield m.AskCheckpoints(self.rank, validated=True)
            else:
                yield m.Join(self.rank, COLLECTIVES[step])
        while self.copying:
            yield self.finish_copy()

    def _report(self, step, number):
        shard = None if step == "report" else m.Shard(f"{number}")
        validate = bool(shard and self._spec.validation)
        if step == "save_async":
            self.copying.append(number)
        yield report(
            self.rank, number, attempt=self.attempt, shard=shard, validate=validate, n=number
        )
        if step == "save":
            yield m.Staged(self.rank, number)
            yield m.AwaitCommits(self.rank)
        if self._spec.judged:
            yield m.Join(self.rank, m.Op.VERDICT)

    def finish_copy(self):
        return m.Staged(self.rank, self.copying.pop(0))

    def leave(self, *events):
        self.last_words = [*events, m.Gone(self.rank)]


class Workers:
    """Some ranks of one attempt. `programs` has each one's steps, and `tell` takes events."""

    def __init__(self, programs, spec, order, disk, tell, host="node"):
        self._disk, self._tell, self._host = disk, tell, host
        self.alive = [Worker(rank, steps, spec, order) for rank, steps in programs.items()]

    def moves(self):
        moves = []
        for worker in self.alive:
            if worker.last_words or worker.asked is None:
                moves.append(partial(self._step, worker))
            if worker.spawned and not worker.last_words:
                if worker.copying:
                    moves.append(lambda worker=worker: self._tell(worker.finish_copy()))
                if worker.told_to_stop:
                    moves.append(partial(worker.leave, m.Exited(worker.rank, KILLED)))
        return moves

    def take(self, order):
        for worker in self.alive:
            worker.told_to_stop |= isinstance(order, m.StopWorkers)
            if isinstance(order, m.Reply) and worker.rank in order.ranks:
                self._answer(worker, order.answer)

    def suffer(self, mishap, random):
        forked = mishap != "no_fork"
        victims = [w for w in self.alive if not w.last_words and w.spawned == forked]
        if not victims:
            return
        worker = random.choice(victims)
        match mishap:
            case "raise" | "echo" | "ecc":
                fault = {"raise": BUG, "echo": ECHO, "ecc": ECC}[mishap]
                worker.leave(m.Raised(worker.rank, fault), m.Exited(worker.rank, EXITED))
            case "kill":
                worker.leave(m.Exited(worker.rank, KILLED))
            case "no_fork":
                worker.leave(m.CannotStart("no more processes"))
            case "warn":
                self._tell(m.Warned(worker.rank, "SIGUSR1"))
            case "disk_full":
                self._disk.is_full = True

    def _step(self, worker):
        if worker.last_words:
            event = worker.last_words.pop(0)
        elif not worker.spawned:
            worker.spawned, event = True, m.Spawned(worker.rank, self._host, 100 + worker.rank)
        elif (event := next(worker.messages, None)) is None:
            worker.leave(m.Exited(worker.rank, EXITED))
            event = m.Returned(worker.rank)
        match event:
            case m.Join() | m.AwaitCommits() | m.AskCheckpoints() | m.AskTasks():
                worker.asked = event
            case m.Report(rank=0):
                self._disk.last = row(1, worker.attempt)
            case m.Gone():
                self.alive.remove(worker)
        self._tell(event)

    def _answer(self, worker, answer):
        assert worker.asked is not None, "a worker got an answer to no question"
        if isinstance(worker.asked, m.AskCheckpoints) and self._disk.manifests:
            assert answer.checkpoints, "a worker got the answer to another question"
        worker.asked = None


class SimulatedGroup:
    """A group machine alone, with no agent around it."""

    def __init__(self, order, programs, disk, clock, random, tell):
        self._spec, self._programs, self._disk = order.spec, programs, disk
        self._clock, self._random, self._tell = clock, random, tell
        self.machine = GroupMachine(order, len(programs), random)
        self._workers, self._chores = Workers({}, None, None, disk, self.feed), []
        self._perform(self.machine.start())

    def feed(self, event):
        self._perform(self.machine.handle(event, self._clock.now))

    def moves(self):
        moves = [lambda: self._chores.pop(0)()] if self._chores else []
        if self.machine.deadline <= self._clock.now:
            moves.append(partial(self.feed, e.Tick()))
        return moves + self._workers.moves()

    def suffer(self, mishap):
        self._workers.suffer(mishap, self._random)

    def _perform(self, instructions):
        for instruction in instructions:
            match instruction:
                case m.SpawnWorkers():
                    assert not self._workers.alive, "two attempts overlap"
                    programs = dict(enumerate(self._programs))
                    self._workers = Workers(
                        programs, self._spec, instruction, self._disk, self.feed
                    )
                case m.Reply() | m.StopWorkers():
                    self._workers.take(instruction)
                case m.Survey():
                    self._chores.append(partial(self.feed, m.Surveyed(None)))
                case m.Commit():
                    self._chores.append(partial(self._commit, instruction))
                case m.DumpStacks(attempt):
                    self._chores.append(partial(self.feed, m.StacksDumped(attempt, "stacks")))
                case e.FromGroup(_, news):
                    if isinstance(news, r.AttemptEnded | e.GroupEnded):
                        assert not self._workers.alive, "an ending was told with workers alive"
                    self._tell(instruction)

    def _commit(self, commit):
        if manifest := self._disk.commit(commit):
            self._chores.append(partial(self.feed, m.Committed(manifest)))
        else:
            self.feed(m.WriteFailed(DISK_FULL))
