"""A simulated group: a real group machine, and workers that follow a list of steps.

`moves` lists all that could happen next, so a caller that picks among them at random explores
the orders in which real processes could be heard.
"""

from functools import partial

from runward._core import events as e
from runward._core import instructions as i
from runward._core.group import messages as m
from runward._core.group.machine import GroupMachine
from runward._model import records as r
from tests.core.kit import BUG, DISK_FULL, ECHO, EXITED, KILLED, manifest_for, report, row

REPORTS = ("report", "save", "save_async")
COLLECTIVES = {"barrier": m.Op.BARRIER, "gather": m.Op.ALL_GATHER, "check": m.Op.PREEMPTION}
STEPS = (*REPORTS, *COLLECTIVES, "list")
MISHAPS = ("raise", "echo", "kill", "warn", "no_fork", "disk_full")


class Disk:
    """What outlives agents and controllers."""

    def __init__(self):
        self.manifests, self.last, self.commits = {}, None, []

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
        yield report(self.rank, number, attempt=self.attempt, shard=shard, validate=validate)
        if step == "save":
            yield m.Staged(self.rank, number)
            yield m.AwaitCommits(self.rank)
        if self._spec.judged:
            yield m.Join(self.rank, m.Op.VERDICT)

    def finish_copy(self):
        return m.Staged(self.rank, self.copying.pop(0))

    def leave(self, *events):
        self.last_words = [*events, m.Gone(self.rank)]


class SimulatedGroup:
    """One group as its agent runs it. `sent` and `loss` are as for `GroupMachine`."""

    def __init__(self, order, programs, disk, clock, random, tell, sent=(), loss=None):
        self._spec, self._programs, self._disk = order.spec, programs, disk
        self._clock, self._random, self._tell = clock, random, tell
        self.machine = GroupMachine(order, len(programs), random, sent, loss)
        self.workers, self._chores = [], []
        self._disk_is_full = self._stopped = False
        self._told = len(sent)
        self._perform(self.machine.start())

    def feed(self, event):
        self._stopped |= isinstance(event, i.StopGroup)
        self._perform(self.machine.handle(event, self._clock.now))

    def moves(self):
        moves = [lambda: self._chores.pop(0)()] if self._chores else []
        if self.machine.deadline <= self._clock.now:
            moves.append(partial(self.feed, e.Tick()))
        for worker in self.workers:
            if worker.last_words or worker.asked is None:
                moves.append(partial(self._step, worker))
            if worker.spawned and not worker.last_words:
                if worker.copying:
                    moves.append(lambda worker=worker: self.feed(worker.finish_copy()))
                if worker.told_to_stop:
                    moves.append(partial(worker.leave, m.Exited(worker.rank, KILLED)))
        return moves

    def suffer(self, mishap):
        forked = mishap != "no_fork"
        victims = [w for w in self.workers if not w.last_words and w.spawned == forked]
        if not victims:
            return
        worker = self._random.choice(victims)
        match mishap:
            case "raise" | "echo":
                fault = BUG if mishap == "raise" else ECHO
                worker.leave(m.Raised(worker.rank, fault), m.Exited(worker.rank, EXITED))
            case "kill":
                worker.leave(m.Exited(worker.rank, KILLED))
            case "no_fork":
                worker.leave(m.CannotStart("no more processes"))
            case "warn":
                self.feed(m.Warned(worker.rank, "SIGUSR1"))
            case "disk_full":
                self._disk_is_full = True

    def _step(self, worker):
        if worker.last_words:
            event = worker.last_words.pop(0)
        elif not worker.spawned:
            worker.spawned, event = True, m.Spawned(worker.rank, "node", 100 + worker.rank)
        elif (event := next(worker.messages, None)) is None:
            worker.leave(m.Exited(worker.rank, EXITED))
            event = m.Returned(worker.rank)
        match event:
            case m.Join() | m.AwaitCommits() | m.AskCheckpoints():
                worker.asked = event
            case m.Report(rank=0):
                self._disk.last = row(1, worker.attempt)
            case m.Gone():
                self.workers.remove(worker)
        self.feed(event)

    def _perform(self, instructions):
        for instruction in instructions:
            match instruction:
                case m.SpawnWorkers():
                    assert not self.workers, "two attempts overlap"
                    assert not self._stopped, "an attempt started after a stop"
                    self.workers = [
                        Worker(rank, steps, self._spec, instruction)
                        for rank, steps in enumerate(self._programs)
                    ]
                case m.Reply(ranks, answer):
                    for worker in self.workers:
                        if worker.rank in ranks:
                            self._answer(worker, answer)
                case m.StopWorkers():
                    for worker in self.workers:
                        worker.told_to_stop = True
                case m.Survey(after_loss=after_loss):
                    found = self._disk.survey() if after_loss else None
                    self._chores.append(partial(self.feed, m.Surveyed(found)))
                case m.Commit():
                    self._chores.append(partial(self._commit, instruction))
                case m.DumpStacks(attempt):
                    self._chores.append(partial(self.feed, m.StacksDumped(attempt, "stacks")))
                case m.Suspend():
                    assert not self.workers, "nodes were given up with workers alive"
                    self._tell(instruction)
                case e.FromGroup(number, news):
                    self._told += 1
                    assert number == self._told
                    if isinstance(news, r.AttemptEnded | e.GroupEnded):
                        assert not self.workers, "an ending was told with workers alive"
                    self._tell(instruction)

    def _answer(self, worker, answer):
        assert worker.asked is not None, "a worker got an answer to no question"
        if isinstance(worker.asked, m.AskCheckpoints) and self._disk.manifests:
            assert answer.checkpoints, "a worker got the answer to another question"
        worker.asked = None

    def _commit(self, commit):
        if self._disk_is_full:
            self._disk_is_full = False
            self.feed(m.WriteFailed(DISK_FULL))
            return
        assert all(earlier.index < commit.index for earlier in self._disk.commits)
        self._disk.commits.append(commit)
        self._disk.manifests[commit.index] = manifest_for(commit)
        self._chores.append(partial(self.feed, m.Committed(manifest_for(commit))))
