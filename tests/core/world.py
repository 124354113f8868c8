"""A simulated controller, with real run, sweep and group machines and slow links between them.

It keeps the order of the real loop: decide on a batch of events, write the records, then perform
the instructions. The promises that must hold at every moment are asserted as it goes.
"""

import math
from collections import defaultdict, deque
from functools import partial

import msgspec

from runward._core import events as e
from runward._core import instructions as i
from runward._core.children.supervisor import SweepMachine
from runward._core.history import Histories, fold, trials_of
from runward._core.training.machine import TrainingMachine
from runward._model import records as r
from runward._model.exit_codes import Exit
from runward._model.records import ROOT
from runward._model.spec import SweepSpec, TrialSpec, training_for, training_of
from runward._model.states import HIDDEN, TERMINAL, TRANSITIONS, State
from runward._present import detail
from runward._store.code.frozen import opening
from runward._values.metrics import freeze
from tests.core.kit import ABORT, AGENT_LOST, BUG, KILLED
from tests.core.node import MISHAPS, Disk, Node

REQUESTS = {
    "pause": e.PauseRequested(),
    "resume": e.ResumeRequested(),
    "sigusr1": e.Signalled("SIGUSR1", fatal=False),
    "sigterm": e.Signalled("SIGTERM", fatal=True),
    "abort": ABORT,
    "code_fails": e.FailedOutright(BUG),
}
HARMLESS = ("pause", "resume", "repeat_news", "kill_controller")
SURVIVABLE = (*HARMLESS, "sigusr1", "warn", "kill", "echo", "no_fork", "kill_agent", "time_passes")
TROUBLES = tuple(
    dict.fromkeys(
        (*SURVIVABLE, *REQUESTS, *MISHAPS, "stop_early", "break_validation", "abort_unattended")
    )
)
MAX_MOVES = 20_000
_ENTRY = msgspec.json.Decoder(r.Entry)


class World:
    def __init__(self, spec, steps, random, *, configs=math.inf):
        """Every rank follows `steps`. A sweep's searcher runs out after `configs`."""
        self._spec, self._random, self._configs = spec, random, configs
        self._programs = [steps] * training_of(spec).resources.workers
        self.now, self.journal, self.disks = 0.0, [], defaultdict(Disk)
        self.reopen()

    @property
    def root(self):
        return self.histories[ROOT]

    @property
    def trials(self):
        return trials_of(self.histories)

    def replay(self):
        histories = {}
        for line in self.journal:
            fold(histories, _ENTRY.decode(line))
        return histories

    def reopen(self, *, abort=False):
        """A new controller takes over. Nothing of the old one is left but its files."""
        self.histories, self._entries = self.replay(), []
        self._machines, self._events = {}, deque()
        self._change_controller()
        root = self.histories.get(ROOT)
        if abort:
            self._open(ROOT, r.Opened(self._spec, root.spent, Exit.ABORTED.because("on request")))
        else:
            self._open(ROOT, opening(root, self._spec))
            for name, trial in self.trials.items():
                if trial.state not in (State.FINISHED, State.ERRORED):
                    self._open(name, opening(trial, trial.spec))
        self._write()
        for run, history in self.histories.items():
            if not history.is_terminal:
                self._enlist(run)
        self.post(ROOT, e.Admitted())

    def _change_controller(self):
        self._clear_agent()

    def _survey(self, run):
        return e.Surveyed(self.disks[run].survey())

    def post(self, run, event):
        self._events.append((run, event))

    def shake(self, troubles, moves):
        """Make random moves, with trouble now and then."""
        for _ in range(moves):
            if self.root.is_terminal:
                return
            if troubles and self._random.random() < 0.15:
                self._trouble(self._random.choice(troubles))
            else:
                self._move()

    def settle(self):
        """Go on with no trouble until the run ends or pauses."""
        for _ in range(MAX_MOVES):
            if not self._move():
                assert self.root.is_terminal or self.root.state is State.PAUSED, "a silent hang"
                return
        raise AssertionError("the run never ends")

    def finish(self):
        self.settle()
        if not self.root.is_terminal:
            self.post(ROOT, e.ResumeRequested())
            self.settle()
        assert self.root.is_terminal, "one resume is not enough"
        assert self.replay() == self.histories
        assert msgspec.json.decode(msgspec.json.encode(self.histories), type=Histories) == (
            self.histories
        )

    def _move(self):
        """Do one thing that can happen now, or else skip to the next deadline."""
        moves = [move for node in self._nodes.values() for move in node.moves()]
        moves += [partial(self._end_validation, *key) for key in self._validations]
        moves += [self._pump] * 3 * bool(self._events)
        moves += [self._deliver_news] * 2 * bool(self._up) + [self._deliver_order] * bool(
            self._down
        )
        if not self._events:
            self._check_at_rest()
            due = [run for run, machine in self._machines.items() if machine.deadline <= self.now]
            moves += [partial(self.post, run, e.Tick()) for run in due]
            root = self._machines.get(ROOT)
            if isinstance(root, SweepMachine) and root.wants_room and len(self._placed) < 3:
                moves.append(partial(self.post, ROOT, e.RoomFound()))
        if moves:
            self._random.choice(moves)()
            return True
        machines = [*self._machines.values(), *(node.machine for node in self._nodes.values())]
        deadline = min((machine.deadline for machine in machines), default=math.inf)
        self.now = self.now if deadline == math.inf else deadline
        return deadline < math.inf

    def _trouble(self, trouble):
        choice = self._random.choice
        match trouble:
            case "kill_controller" | "abort_unattended":
                self._decide_batch()
                del self._entries[self._random.randint(0, len(self._entries)) :]
                self._write()
                self.histories = self.replay()
                if not self.root.is_terminal:
                    self.reopen(abort=trouble == "abort_unattended")
            case "kill_agent":
                self._kill_agent()
            case "time_passes":
                self.now += choice([0.3, 6.0, 70.0, 700.0])
            case "repeat_news" if self._heard:
                run = choice(list(self._heard))
                self.post(run, choice(self._heard[run]))
            case "stop_early":
                self.post(choice(list(self.histories)), e.StopRequested("it is good enough"))
            case "break_validation" if self._validations:
                self._end_validation(*choice(list(self._validations)), choice([BUG, KILLED]))
            case _ if trouble in REQUESTS:
                self.post(ROOT, REQUESTS[trouble])
            case _ if trouble in MISHAPS and self._nodes:
                choice(list(self._nodes.values())).suffer(trouble)

    # The controller.

    def _open(self, run, opened):
        self._entries.append(r.Entry(run, self.now, opened))
        fold(self.histories, self._entries[-1])

    def _enlist(self, run):
        history = self.histories[run]
        if isinstance(spec := history.spec, SweepSpec):
            self._machines[run] = SweepMachine(self.histories, spec)
        else:
            spec = training_for(spec, self._spec) if isinstance(spec, TrialSpec) else spec
            self._machines[run] = TrainingMachine(history, spec, self._random)
        self.post(run, self._survey(run))

    def _write(self):
        self.journal += map(msgspec.json.encode, self._entries)
        self._entries = []

    def _pump(self):
        instructions = self._decide_batch()
        self._write()
        for run, instruction in instructions:
            self._perform(run, instruction)

    def _decide_batch(self):
        instructions = []
        while self._events:
            run, event = self._events.popleft()
            if run not in self._machines:
                continue
            if isinstance(event, e.FromGroup) and isinstance(event.news, e.Reported):
                self.post(run, e.Judged())
            history = self.histories[run]
            state, was_aborted = history.state, self._is_aborted(run)
            for output in self._machines[run].handle(event, self.now):
                if isinstance(output, r.Moved):
                    assert output.state in TRANSITIONS[state]
                    state = output.state
                    self._follow_move(run, state)
                if isinstance(output, r.Record):
                    self._entries.append(r.Entry(run, self.now, output))
                else:
                    starts = isinstance(output, i.StartGroup | i.StartValidation | i.CreateTrial)
                    assert not (starts and was_aborted), f"{output} comes after an abort"
                    instructions.append((run, output))
            assert history.status not in HIDDEN
            assert (history.exit_code is None) == (history.status not in TERMINAL)
            assert detail.detail(history, self.trials)
        return instructions

    def _is_aborted(self, run):
        """A sweep's abort reaches its trials a batch later, unless it was opened to be aborted."""
        opened_to_abort = self.root.state is State.INITIALIZING
        outcomes = [self.histories[run].outcome, opened_to_abort and self.root.outcome]
        return any(outcome and outcome.status == Exit.ABORTED for outcome in outcomes)

    def _follow_move(self, run, state):
        if run != ROOT and (state in TERMINAL or state is State.PAUSED):
            self.post(ROOT, e.TrialSettled(run))
        if state in TERMINAL:
            del self._machines[run]
            self._check_ending(run)

    def _perform(self, run, instruction):
        match instruction:
            case i.DeleteCheckpoint(manifest):
                assert manifest.index != self.disks[run].commits[-1].index, "the latest is deleted"
                assert (run, manifest.index) not in self._validations
                self.disks[run].manifests.pop(manifest.index, None)
            case i.Tidy():
                self.post(run, e.Tidied())
            case i.TellTrial(name, event):
                self.post(name, event)
            case i.CreateTrial(name, index) if index >= self._configs:
                self.post(ROOT, e.SearchExhausted(name))
            case i.CreateTrial(name, index):
                assert name not in self.histories
                self._open(name, r.Opened(TrialSpec(index, {}, b"", self._spec.trial.resources)))
                self._enlist(name)
                self.post(name, e.Admitted())
            case order:
                if isinstance(order, i.StartGroup):
                    assert run not in self._placed, "a run has two groups"
                    self._placed.add(run)
                elif isinstance(order, i.StartValidation):
                    self._validating.add((run, order.manifest.index))
                    in_flight = sum(name == run for name, _ in self._validating)
                    assert in_flight <= order.spec.validation.max_in_flight
                self._down.append((run, order))

    # The agent, and the links to it.

    def _clear_agent(self):
        self._nodes, self._validations, self._up, self._down = {}, {}, deque(), deque()
        self._placed, self._validating, self._heard = set(), set(), {}

    def _kill_agent(self):
        for run in sorted(self._placed):
            self.post(run, e.GroupLost(AGENT_LOST, self.disks[run].survey()))
        for run, index in sorted(self._validating):
            self.post(run, e.ValidationGone(index, fault=AGENT_LOST))
        self._clear_agent()

    def _deliver_order(self):
        run, order = self._down.popleft()
        match order:
            case i.StartGroup():
                tell = partial(self._tell, run)
                disk = self.disks[run]
                self._nodes[run] = Node(order, self._programs, disk, self, self._random, tell)
            case i.StartValidation(manifest=manifest):
                assert manifest.index in self.disks[run].manifests
                self._validations[run, manifest.index] = None
            case i.CancelValidation(index):
                if self._validations.pop((run, index), False) is None:
                    self._tell(run, e.ValidationGone(index))
            case i.StopGroup() if run in self._nodes:
                self._nodes[run].stop(order)
            case _ if run in self._nodes:
                self._nodes[run].feed(order)

    def _end_validation(self, run, index, fault=None):
        del self._validations[run, index]
        score = self._random.choice([0.1, 0.5, 0.9, math.nan])
        self._tell(run, e.ValidationGone(index, None if fault else freeze({"acc": score}), fault))

    def _tell(self, run, event):
        if isinstance(event, e.FromGroup) and isinstance(event.news, e.GroupEnded):
            del self._nodes[run]
        self._up.append((run, event))

    def _deliver_news(self):
        run, event = self._up.popleft()
        if isinstance(event, e.ValidationGone):
            self._validating.remove((run, event.index))
        elif isinstance(event.news, e.GroupEnded):
            self._placed.remove(run)
            self._heard.pop(run, None)
        else:
            self._heard.setdefault(run, []).append(event)
        self.post(run, event)

    # The promises.

    def _check_ending(self, run):
        history = self.histories[run]
        assert run not in self._placed, "terminal with a group alive"
        assert not any(name == run for name, _ in self._validating), "terminal while validating"
        assert history.state is State.ABORTED or not history.pending
        assert history.checkpoints.keys() == self.disks[run].manifests.keys()
        assert all(attempt.ended_at is not None for attempt in history.attempts)
        numbers = [attempt.number for attempt in history.attempts]
        assert numbers == sorted(set(numbers))
        if history.state is State.ERRORED and history.outcome.status != Exit.TRIALS_FAILED:
            is_for_trials = run == ROOT and history.outcome.status == Exit.STORAGE_FULL
            assert history.fatal or (is_for_trials and any(t.fatal for t in self.trials.values()))
        if run == ROOT:
            assert all(trial.is_terminal for trial in self.trials.values())

    def _check_at_rest(self):
        if self.root.state is State.PAUSED:
            assert not self._placed, "PAUSED with workers alive"
