"""A simulated controller whose groups are in batch jobs: they outlive it, and are requeued."""

from functools import partial

from runward._backends.batch.survivors import survivors
from runward._core import events as e
from runward._core import instructions as i
from runward._core.attempts import AttemptLog
from runward._core.group import messages as m
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.records import ROOT
from runward._protocol.controller import FromAgent, ToAgent
from tests.core.node import Node
from tests.core.world import World

NODE_FAILED = Fault(Kind.LOST, Exit.NODE_FAILURE, "the job lost a node")
EVICTED = Fault(Kind.PREEMPTED, Exit.PREEMPTED, "the job was preempted")
OF_JOBS = ("time_limit", "evict", "lose_node")


class Outliving(World):
    def __init__(self, *arguments, **settings):
        self._clear_agent()
        super().__init__(*arguments, **settings)

    def reopen(self, *, abort=False):
        super().reopen(abort=abort)
        for run in sorted((self._placed | {run for run, _ in self._validating}) - {ROOT}):
            self.post(ROOT, e.TrialAdopted(run))

    def _clear_agent(self):
        super()._clear_agent()
        self._starts, self._news, self._holds = {}, {}, {}

    def _change_controller(self):
        """Orders that were written are still read. News is told again from its start."""
        while self._down:
            self._deliver_order()
        runs = list(self._starts)
        orders = [ToAgent(at, run, self._starts[run]) for at, run in enumerate(runs)]
        news = [FromAgent(at, run, item) for at, run in enumerate(runs) for item in self._news[run]]
        starts, backlog = survivors(self.histories, orders, news)
        self._placed, self._heard = {start.run for start in starts}, {}
        assert self._placed >= self._nodes.keys(), "a live group is not adopted"
        self._validating = set(self._validations)
        self._up.clear()
        self._up += [(item.run, item.message) for item in backlog if item.run in self._placed]

    def _survey(self, run):
        validating = tuple(index for name, index in self._validating if name == run)
        return e.Surveyed(self.disks[run].survey(), run in self._placed, validating)

    def _deliver_order(self):
        run, order = self._down[0]
        if isinstance(order, i.StartGroup):
            self._starts[run], self._news[run], self._holds[run] = order, [], []
        elif isinstance(order, i.StopGroup | i.HoldRestarts):
            self._holds.setdefault(run, []).append(order)
        super()._deliver_order()

    def _tell(self, run, event):
        if isinstance(event, m.Suspend):
            self._suspended = run
            return
        if isinstance(event, e.FromGroup):
            self._news[run].append(event)
        super()._tell(run, event)

    _suspended = None

    def _move(self):
        if run := self._suspended:
            self._suspended = None
            self._requeue(run, EVICTED)
        return super()._move()

    def _trouble(self, trouble):
        if self._suspended:
            self._move()
        if trouble not in OF_JOBS:
            super()._trouble(trouble)
        elif self._nodes:
            run = self._random.choice(list(self._nodes))
            if trouble == "lose_node":
                self._requeue(run, NODE_FAILED)
            else:
                self._nodes[run].feed(m.Vacate(30.0, "SIGTERM" if trouble == "evict" else None))

    def _requeue(self, run, cause):
        """The job's next life takes the group up."""
        if self._random.random() < 0.5:
            self._up.append((run, _REQUEUED))
        disk, past = self.disks[run], AttemptLog(self._starts[run], self._news[run])
        past.catch_up(disk.survey())
        past.close(cause, disk.survey(), self._random)
        for news in past.untold:
            self._tell(run, news)
        if past.goes_on:
            tell = partial(self._tell, run)
            node = Node(past.order, self._programs, disk, self, self._random, tell, past.told)
            self._nodes[run] = node
            for order in self._holds[run]:
                node.stop(order) if isinstance(order, i.StopGroup) else node.feed(order)

    def _deliver_news(self):
        if self._up[0][1] is _REQUEUED:
            self.post(*self._up.popleft())
        else:
            super()._deliver_news()

    def _check_at_rest(self):
        if not self._up:  # A new controller has yet to hear of what it adopted.
            super()._check_at_rest()


_REQUEUED = e.Requeued()
