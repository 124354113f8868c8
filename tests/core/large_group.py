"""The real group machine with many ranks in `State.steps`, under a clock that skips ahead.

Unlike `World`, it goes by a model of how long things take, and so can say what share was training.
"""

import heapq
import itertools
import math
from dataclasses import dataclass, field
from random import Random

from msgspec.structs import replace

from runward._core import events as e
from runward._core import instructions as i
from runward._core.group import messages as m
from runward._core.group.machine import GroupMachine
from runward._model import records as r
from runward._model.checkpoints import SaveKind, StateSave
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.retry import Spent
from tests.core.kit import manifest_for, only, row, training


@dataclass
class Model:
    """Times are in seconds."""

    micro_batches: int
    batch_s: float
    start_s: float = 10.0
    """From the order to start until the first step."""
    stop_s: float = 1.0
    save_s: float = 2.0
    """From the order to save until the commit. Training goes on meanwhile."""
    blocked_s: float = 0.1
    """What a save takes from training."""
    notice_s: float = 0.0
    """From a node's death until the lead agent knows."""
    is_rescued: bool = False
    slow: dict = field(default_factory=dict)
    """How many times longer a batch takes, by node."""


class LargeGroup:
    """Node 0 is the lead agent's, and each other node is a guest."""

    def __init__(self, model, fewest, most, per_node=1, nodes=1):
        self.model, self.per_node, self.now, self.news = model, per_node, 0.0, []
        spec = training(most, backend={"type": "batch", "workers_per_node": per_node})
        spec = replace(spec, resources=replace(spec.resources, fewest=fewest))
        order = i.StartGroup(spec, 1, Spent(), None, 0, expected=nodes * per_node)
        self._machine = GroupMachine(order, per_node, Random(0))
        self._due, self._order, self._life = [], itertools.count(), 0
        self._hosts, self._dead = [], set()
        self.step = self.steps_begun = 0
        self.let_go, self.step_s = [], {}
        """How long each step took when it was last made, without its save."""
        self.held_s, self._nodes = 0.0, set()
        """The nodes' time, summed, while they were alive and with the group."""
        self._perform(self._machine.start())
        for node in range(nodes):
            self.join(node)

    @property
    def sizes(self):
        return [started.size for started in only(r.AttemptStarted, self.news)]

    def join(self, node):
        self._nodes.add(node)
        self.feed(
            m.NodeJoined(node, m.Member(f"n{node}", self.per_node, f"job_{node}" * bool(node)))
        )

    def kill(self, node):
        self._nodes.discard(node)
        self._dead.add(node)
        self._life += node in self._hosts  # The others wait for it in their next collective.
        self.later(self.model.notice_s, self._notice_loss, node)

    def feed(self, event):
        self._perform(self._machine.handle(event, self.now))

    def later(self, seconds, function, *arguments):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), function, arguments))

    def run(self, seconds):
        until = self.now + seconds
        while self.now < until:
            due_at = self._due[0][0] if self._due else math.inf
            then = max(self.now, min(due_at, self._machine.deadline, until))
            self.held_s, self.now = self.held_s + (then - self.now) * len(self._nodes), then
            if due_at <= then:
                _, _, function, arguments = heapq.heappop(self._due)
                function(*arguments)
            elif self._machine.deadline <= then:
                self.feed(e.Tick())

    def _ranks_on(self, node):
        return [
            rank for rank, host in enumerate(self._hosts) if host == node and rank in self._alive
        ]

    def _notice_loss(self, node):
        self.feed(m.NodeLost(node))
        ranks, fault = self._ranks_on(node), Fault(Kind.LOST, Exit.NODE_FAILURE, "was lost")
        self._alive -= {*ranks}
        for event in (*(m.Exited(rank, fault) for rank in ranks), *map(m.Gone, ranks)):
            self.feed(event)

    def _perform(self, instructions):
        model = self.model
        for instruction in instructions:
            match instruction:
                case m.Survey():
                    self.later(0, self.feed, m.Surveyed(None))
                case m.SpawnWorkers(attempt, latest, layout):
                    self._hosts = [node for node, count in layout.items() for _ in range(count)]
                    self._alive, self._attempt = {*range(len(self._hosts))}, attempt
                    self.step = latest.state.step if latest else 0
                    self._life += 1
                    if not self._dead & {*layout}:
                        self.later(model.start_s, self._start, self._life)
                case m.Reply(_, m.Answer(next_step=m.NextStep() as step)):
                    self._go_on(step)
                case m.Reply(ranks, m.AskOffer()):
                    self.later(0, self.feed, m.Offer(ranks[0], (self.step,)))
                case m.Reply(ranks, m.WriteRescue(step)):
                    self.later(model.save_s, self.feed, self._saved(ranks[0], step, is_rescue=True))
                case m.Commit():
                    self.later(0, self.feed, m.Committed(manifest_for(instruction)))
                case m.StopWorkers():
                    self._life += 1
                    self.later(model.stop_s, self._stop)
                case m.LetGo(nodes):
                    self.let_go += nodes
                    self._nodes -= {*nodes}
                case e.FromGroup(_, news):
                    self.news.append(news)

    def _start(self, life):
        if life == self._life:
            for rank, node in enumerate(self._hosts):
                self.feed(m.Spawned(rank, f"n{node}", 1))
                self.feed(m.Join(rank, m.Op.START))
            self.feed(m.Reads())
            self._finish_step(life, 0)

    def _go_on(self, step):
        model, size = self.model, len(self._hosts)
        if step.saves:
            self.later(model.save_s, self._stage, self._life, self.step)
        if not step.stops:
            self.steps_begun += 1
            shares = (len(range(rank, model.micro_batches, size)) for rank in range(size))
            batches = max(
                x * model.slow.get(node, 1) for x, node in zip(shares, self._hosts, strict=True)
            )
            self.step_s[self.step] = batches * model.batch_s
            took_s = batches * model.batch_s + model.blocked_s * step.saves
            self.later(took_s, self._finish_step, self._life, 1)

    def _finish_step(self, life, steps):
        if life != self._life:
            return
        self.step, model = self.step + steps, self.model
        digests = {"model": self.step} if model.is_rescued else {}
        for rank, node in enumerate(self._hosts):
            laps = (m.Lap(0.0, model.batch_s * model.slow.get(node, 1)),) * steps
            mark = m.Stepped(rank, self.step, holds=model.is_rescued, digests=digests, laps=laps)
            self.feed(replace(mark, micro_batches=model.micro_batches))

    def _stage(self, life, step):
        for rank in range(len(self._hosts)) if life == self._life else ():
            self.feed(self._saved(rank, step))

    def _saved(self, rank, step, is_rescue=False):
        shard = m.Shard("state", state=StateSave(SaveKind.AUTOMATIC, step))
        saved_row = replace(row(0, self._attempt), elapsed_s=self.now)
        return m.Saved(rank, saved_row, shard if is_rescue or not rank else None, is_rescue)

    def _stop(self):
        """A dead node's ranks are gone only once that is noticed."""
        for rank in [rank for rank in self._alive if self._hosts[rank] not in self._dead]:
            self._alive.remove(rank)
            self.feed(m.Gone(rank))
