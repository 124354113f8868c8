"""The real controller and lead agents, under a simulated clock, disk, scheduler and network.

Whatever could happen next is a move: a worker's step, a message's arrival, a service's answer or a
turn of the controller's event loop. Moves are picked at random, so one seed gives one order of
events. The promises that must hold at every moment are asserted as it goes.
"""

import itertools
import math
from collections import defaultdict
from functools import partial

import msgspec

from runward._controller.controller import Controller, Services
from runward._core import events as e
from runward._core import instructions as i
from runward._core.history import History
from runward._core.opening import open_to_abort, open_to_carry_on, open_tree
from runward._model import records as r
from runward._model.exit_codes import Exit
from runward._model.records import ROOT, Role
from runward._model.states import HIDDEN, TERMINAL, TRANSITIONS, State
from tests.core.agent import Machine
from tests.core.kit import ABORT, BUG, KILLED, detail_of
from tests.core.loop import SteppedLoop
from tests.core.node import MISHAPS, Disk, Workers
from tests.core.services import Journal, Killed, Lease, Reporter, Search, Store

REQUESTS = {
    "pause": e.PauseRequested(),
    "resume": e.ResumeRequested(),
    "sigusr1": e.Signalled("SIGUSR1", fatal=False),
    "sigterm": e.Signalled("SIGTERM", fatal=True),
    "abort": ABORT,
    "code_fails": e.FailedOutright(BUG),
}
HARMLESS = ("pause", "resume", "repeat_news", "kill_controller")
SURVIVABLE = (
    *HARMLESS,
    "sigusr1",
    "warn",
    "kill",
    "echo",
    "ecc",
    "no_fork",
    "kill_agent",
    "time_passes",
)
_OTHERS = ("stop_early", "break_validation", "abort_unattended", "dismiss")
TROUBLES = tuple(dict.fromkeys((*SURVIVABLE, *REQUESTS, *MISHAPS, *_OTHERS)))
MAX_MOVES = 20_000


class Watched(Controller):
    """The real controller, except that `watch` stands around each machine's `handle`."""

    def __init__(self, services, watch):
        super().__init__(services)
        self._watch = watch

    def _enlist(self, run, surveyed):
        super()._enlist(run, surveyed)
        machine = self._machines[run]
        machine.handle = partial(self._watch, run, machine.handle)


class World:
    """A run or a sweep with all that is around it, through any number of controllers."""

    start_workers, task_log = Workers, None

    def __init__(self, spec, steps, random, backend=Machine, *, configs=math.inf, is_synch=True):
        """Every rank follows `steps`. A sweep's searcher runs out after `configs`."""
        self.spec, self.steps, self.random, self._configs = spec, steps, random, configs
        self.now, self.journal, self.disks = 1.0, Journal(), defaultdict(Disk)
        self.agents, self.is_synch, self.ports = [], is_synch, itertools.count()
        self.alive = set()
        """The workloads that agents are running, as (run, index of a checkpoint or None)."""
        self._allocation_of = {}
        self.tree, self.backend = self.journal.replay(), backend(self)
        self.reopen()

    @property
    def root(self):
        return self.tree.root

    @property
    def trials(self):
        return self.tree.trials

    def reopen(self, *, abort=False, may_be_standby=False):
        """A new controller takes over. Nothing of the old one is left but its files and jobs."""
        openings = open_to_abort(self.tree) if abort else open_tree(self.tree, self.spec)
        is_standby = may_be_standby and self.backend.outlives_controller and not abort
        if is_standby and not self.root.is_terminal and self.random.random() < 0.5:
            openings = open_to_carry_on(self.tree)
        self._lease = Lease(self.journal, self.tree, openings, self.now)
        self.loop = SteppedLoop(self)
        self._search, self._delays = Search(self, self._configs), []
        self._ordered = set()
        """The workloads that this controller's machines take to be alive."""
        services = Services(
            self._lease,
            Reporter(),
            self.backend,
            self._search,
            partial(Store, self),
            lambda run, show: self.backend.runner_for(run, show),
            self.loop.time,
            self.random,
            lambda: self.task_log,
        )
        self.controller = Watched(services, self._watch)
        self._task = self.loop.create_task(self.controller.run())
        self._is_over = self._is_dismissed = False

    def delay(self, until=lambda: True):
        """A future that some later move completes, once `until()` is true."""
        self._delays.append((future := self.loop.create_future(), until))
        return future

    def shake(self, troubles, moves):
        """Make random moves, with trouble now and then. It may begin at any stage of the run."""
        calm = self.random.choice([0, self.random.randint(0, 100)])
        for move in range(calm + moves):
            if self._is_over:
                return
            if troubles and move >= calm and self.random.random() < 0.15:
                self.suffer(self.random.choice(troubles))
            else:
                self._move()

    def settle(self, until=lambda: False):
        """Go on with no trouble until the run ends or pauses."""
        for _ in range(MAX_MOVES):
            if self._is_over or until():
                return
            if not self._move():
                assert self.root.state is State.PAUSED, f"a silent hang: {detail_of(self.tree)}"
                return
        raise AssertionError(f"the run never ends: {detail_of(self.tree)}")

    def finish(self):
        self.settle()
        if not self.root.is_terminal:
            self.controller.post(ROOT, e.ResumeRequested())
            self.settle()
        assert self.root.is_terminal, "one resume is not enough"
        assert self.journal.replay() == self.tree
        stored = msgspec.json.encode(dict(self.tree))
        assert msgspec.json.decode(stored, type=dict[str, History]) == self.tree

    def suffer(self, trouble):
        choice = self.random.choice
        match trouble:
            case "kill_controller" | "abort_unattended":
                self._kill_controller()
                if not self._is_over:
                    self.reopen(abort=trouble == "abort_unattended", may_be_standby=True)
            case "dismiss":
                self._is_dismissed = True
                self.controller.dismiss()
            case "resize":
                self.controller.post(ROOT, e.ResizeRequested(choice(self.spec.training.sizes)))
            case "cut_network":
                for agent in self.random.sample(self.agents, min(1, len(self.agents))):
                    agent.cut_connections()
            case "time_passes":
                self.now += choice([0.3, 6.0, 70.0, 700.0])
            case "stop_early":
                self.controller.post(choice([ROOT, *self.trials]), e.StopRequested("good enough"))
            case "break_validation":
                if found := [share for share in self._shares if share.is_validating]:
                    choice(found).end_validation(choice([BUG, KILLED]))
            case _ if trouble in REQUESTS:
                self.controller.post(ROOT, REQUESTS[trouble])
            case _ if trouble in MISHAPS:
                if found := [share for share in self._shares if share.workers.alive]:
                    choice(found).workers.suffer(trouble, self.random)
            case _:
                self.backend.suffer(trouble)

    @property
    def _shares(self):
        return [share for agent in self.agents for share in agent.shares]

    def _move(self):
        """Do one thing that can happen now, or else skip to the next deadline."""
        self._delays = [(future, until) for future, until in self._delays if not future.done()]
        parts = (*self.agents, self.backend, self._search)
        moves = [move for part in parts for move in part.moves()]
        moves += [partial(future.set_result, None) for future, until in self._delays if until()]
        if self.loop.is_ready:
            moves += [self._run_controller] * 3
        else:
            self._check_at_rest()
        if moves:
            self.random.choice(moves)()
            return True
        deadline = min([self.loop.deadline, *(agent.deadline for agent in self.agents)])
        self.now = self.now if deadline == math.inf else deadline
        return deadline < math.inf

    def _run_controller(self):
        """Mostly it goes on until it is idle, but anything may come between two of its turns."""
        self.loop.turn()
        while self.loop.is_ready and self.random.random() < 0.9:
            self.loop.turn()
        if self._task.done():
            self._task.result()
            self.loop.cancel_all()
            self._is_over = self.root.is_terminal
            if self._is_over:
                assert self.journal.flushed == len(self.journal.lines)
            else:
                assert self._is_dismissed, "the controller has left unasked"
                assert self.backend.outlives_controller, "the controller has left its workers"
                assert self.journal.replay() == self.tree
                self.reopen(may_be_standby=True)

    def _kill_controller(self):
        self._lease.dies_in_next_write = True
        for _ in range(self.random.randint(0, 3)):
            self.loop.turn()
        self.loop.cancel_all()
        if not self._task.cancelled() and not isinstance(self._task.exception(), Killed):
            self._task.result()
        self.journal.lose_tail(self.random)
        self.tree = self.journal.replay()
        self._is_over = self.root.is_terminal

    # The promises.

    def check_sent(self, allocation, message):
        if isinstance(message.order, i.Start):
            assert message.ticket not in self._allocation_of, "a workload is placed twice"
            self._allocation_of[message.ticket] = allocation
        elif message.ticket and not isinstance(message.order, i.JoinGroup):
            assert self._allocation_of[message.ticket] == allocation

    def _watch(self, run, handle, event, now):
        history = self.tree[run]
        state, was_aborted = history.state, self._is_aborted(run)
        self._note_event(run, event)
        outputs = handle(event, now)
        for output in outputs:
            match output:
                case r.Moved():
                    assert output.state in TRANSITIONS[state]
                    state = output.state
                    if state in TERMINAL:
                        self._check_ending(run)
                case i.StartGroup() | i.StartValidation() | i.ProposeChild() | i.OpenChild():
                    assert not was_aborted, f"{output} comes after an abort"
                    self._check_start(run, output)
        if any(isinstance(output, r.Record) for output in outputs):
            assert history.status not in HIDDEN
            assert (history.final_outcome is None) == (history.status not in TERMINAL)
            assert detail_of(self.tree, run)
        return outputs

    def _is_aborted(self, run):
        """A sweep's abort reaches its trials a batch later, unless it was opened to be aborted."""
        opened_to_abort = self.root.state is State.INITIALIZING and self.root.is_aborting
        return self.tree[run].is_aborting or opened_to_abort

    def _note_event(self, run, event):
        match event:
            case e.Surveyed(_, has_group, validating):
                self._ordered |= {(run, index) for index in (*[None] * has_group, *validating)}
                running = {key for key in self.alive if key[0] == run}
                assert running <= self._ordered, "a live workload is not adopted"
            case e.FromGroup(news=e.GroupEnded()) | e.GroupLost():
                self._ordered.discard((run, None))
            case e.ValidationGone(index):
                self._ordered.discard((run, index))

    def _check_start(self, run, start):
        match start:
            case i.StartGroup():
                assert (run, None) not in self._ordered, "a run has two groups"
                self._ordered.add((run, None))
            case i.StartValidation(spec, manifest):
                self._ordered.add((run, manifest.index))
                in_flight = sum(name == run and index is not None for name, index in self._ordered)
                assert in_flight <= spec.validation.max_in_flight
            case i.OpenChild(name):
                assert name not in self.tree or self.tree[name].is_terminal

    def _check_ending(self, run):
        history, workloads = self.tree[run], self._ordered | self.alive
        assert (run, None) not in workloads, "terminal with a group alive"
        assert not any(name == run for name, _ in workloads), "terminal while validating"
        assert history.state is State.ABORTED or not history.pending
        assert history.checkpoints.keys() == self.disks[run].manifests.keys()
        assert all(attempt.ended_at is not None for attempt in history.attempts)
        numbers = [attempt.number for attempt in history.attempts]
        assert numbers == sorted(set(numbers))
        is_for_children = history.outcome.status in (Exit.TRIALS_FAILED, Exit.TASKS_FAILED)
        if history.state is State.ERRORED and not is_for_children:
            is_for_trials = run == ROOT and history.outcome.status == Exit.STORAGE_FULL
            assert history.fatal or (is_for_trials and any(t.fatal for t in self.trials.values()))
        if history.role is Role.ALLOCATION:
            assert not self.backend.allocations[run].is_queued, "terminal with its job in the queue"
        if run == ROOT:
            assert all(child.is_terminal for child in self.tree.values())
            assert self.backend.is_empty, "an allocation is left"
            assert not self.agents

    def _check_at_rest(self):
        """A run that can't reach its scheduler is PAUSED too, and says what it is waiting for."""
        is_paused = self.root.state is State.PAUSED and not self.root.waiting
        if is_paused and not self.backend.has_unread_news:
            groups = [run for run, index in self._ordered | self.alive if index is None]
            assert not groups, "PAUSED with workers alive"
