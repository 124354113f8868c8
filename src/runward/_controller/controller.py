"""The controller's loop: feed events to the machines, record what they say, then act on it."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from random import Random
from typing import Any

from runward._backends.registry import launcher_for, outlives_controller
from runward._controller.inbox import POLL_S, Inbox
from runward._controller.keeper import Keeper
from runward._controller.search import SearchDriver, has_advice
from runward._core import events as e
from runward._core import instructions as i
from runward._core.children.supervisor import SweepMachine
from runward._core.history import Validation, fold, holds_nodes, jobs_of
from runward._core.job.machine import JobMachine
from runward._core.job.steps import Step
from runward._core.machine import Machine
from runward._core.training.machine import TrainingMachine
from runward._failures.capture import capture
from runward._model import records as r
from runward._model.checkpoints import CheckpointStatus
from runward._model.errors import UsageError
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.records import ROOT
from runward._model.reports import Row
from runward._model.spec import JobSpec, SweepSpec, TrialSpec, training_for
from runward._model.states import TERMINAL, State
from runward._os.alarm import Alarm
from runward._os.awake_loop import AwakeLoop
from runward._present.reporter import Reporter
from runward._protocol.controller import Display, Stacks
from runward._store.checkpoints import commits
from runward._store.journal.lease import Lease

_NEED_DURABLE_INTENT = (i.StartGroup, i.DeleteCheckpoint, Step)


class Controller:
    """Drives a run, and a sweep's trials with it, until it is terminal or it has to leave."""

    def __init__(self, lease: Lease, narrator: Reporter) -> None:
        self._lease, self._narrator = lease, narrator
        self._folder, self._histories = lease.folder, lease.histories
        self._spec = self._histories[ROOT].spec
        self._loop = AwakeLoop()
        self._random = Random()
        self._machines: dict[str, Machine] = {}
        self._deadlines: dict[str, float] = {}
        self._events: deque[tuple[str, e.Event]] = deque()
        self._entries: list[r.Entry] = []
        self._instructions: list[tuple[str, i.Instruction]] = []
        self._advisor: SearchDriver | None = None
        self._keeper = Keeper(lease, narrator.warn)
        self._closing = ExitStack()
        self._outlives = outlives_controller(self._histories)
        self._pump_due = False
        self._error: BaseException | None = None

    def run(self) -> None:
        """If this raises, the workers are gone all the same, and the run can be resumed."""
        self._loop.set_exception_handler(self._crash)
        self._loop.call_soon(self._begin)
        try:
            self._loop.run_forever()
        finally:
            for task in (tasks := asyncio.all_tasks(self._loop)):
                task.cancel()
            if tasks:
                self._loop.run_until_complete(asyncio.wait(tasks))
            self._closing.close()
            self._loop.close()
        if self._error is not None:
            raise self._error

    def post_from_any_thread(self, event: e.Event) -> None:
        with suppress(RuntimeError):  # The loop has closed, so the run has ended.
            if isinstance(event, e.Dismissed) and self._outlives:
                self._loop.call_soon_threadsafe(self._loop.stop)
            else:
                self._loop.call_soon_threadsafe(self.post, ROOT, event)

    def _begin(self) -> None:
        self._alarm = Alarm(self._tick)
        early, self._events = self._events, deque()
        self._launcher = launcher_for(self._lease, self)
        self._closing.callback(self._launcher.close)
        self._inbox = Inbox(self._lease, self.post, self._launcher.ask_stacks)
        survivors = self._launcher.survivors
        for run, history in self._histories.items():
            if not history.is_terminal:
                alive = survivors.get(run, set())
                found = (commits.look if None in alive else commits.survey)(self._folder.of(run))
                validating = tuple(index for index in alive if index is not None)
                self._enlist(run, e.Surveyed(found, None in alive, validating))
        self._inbox.take_standing_aborts()
        for run in (ROOT, *jobs_of(self._histories)):
            self.post(run, e.Admitted())
        for run in survivors.keys() - {ROOT}:
            self.post(ROOT, e.TrialAdopted(run))
        self._events += early
        if not self._histories[ROOT].is_aborting and has_advice(self._spec):
            with self._guard():
                self._advisor = SearchDriver(self._folder, self._histories, self._narrator.warn)
        self._poll()

    def _enlist(self, run: str, surveyed: e.Surveyed) -> None:
        history, root = self._histories[run], self._spec
        if isinstance(history.spec, SweepSpec):
            self._machines[run] = SweepMachine(self._histories, history.spec)
        elif isinstance(history.spec, JobSpec):
            self._machines[run] = JobMachine(history, history.spec, self._random)
        elif isinstance(history.spec, TrialSpec):
            assert isinstance(root, SweepSpec)
            self._machines[run] = TrainingMachine(
                history, training_for(history.spec, root), self._random
            )
        else:
            self._machines[run] = TrainingMachine(history, history.spec, self._random)
        self.post(run, surveyed)

    def open(self, name: str, spec: TrialSpec | JobSpec) -> None:
        self._entries.append(r.Entry(name, time.time(), r.Opened(spec)))
        fold(self._histories, self._entries[-1])
        self._enlist(name, e.Surveyed(e.StoredState()))
        self.post(name, e.Admitted())

    def post(self, run: str, event: e.Event) -> None:
        self._events.append((run, event))
        if not self._pump_due:
            self._pump_due = True
            self._loop.call_soon(self._pump)

    def show(self, run: str, aside: Display) -> None:
        if isinstance(aside, Stacks):
            self._inbox.answer(run, aside.text)
        else:
            self._narrator.show(run, aside)

    def _poll(self) -> None:
        self._inbox.poll()
        self._narrator.refresh()
        self._loop.call_later(POLL_S, self._poll)

    def _tick(self) -> None:
        for run in self._deadlines:
            self.post(run, e.Tick())

    def _crash(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        self._error = self._error or context.get("exception") or RuntimeError(context["message"])
        self._loop.stop()

    # Deciding, recording and acting.

    def _pump(self) -> None:
        """All that is ready is handled in one batch, which shares a write and a flush to disk."""
        root = self._machines[ROOT]
        while self._events and self._error is None:
            while self._events:
                self._decide(*self._events.popleft())
            entries, self._entries = self._entries, []
            instructions, self._instructions = self._instructions, []
            if entries:
                self._lease.check()
            self._narrator.keep_errors(entries)
            self._lease.append(entries)
            if any(isinstance(order, _NEED_DURABLE_INTENT) for _, order in instructions):
                self._lease.flush()
            self._narrator.tell(entries)
            for run, instruction in instructions:
                self._perform(run, instruction)
            # With events waiting, a trial may be about to take the room.
            if isinstance(root, SweepMachine):
                is_free = self._launcher.has_room(root.appetite) and not self._events
                if is_free and root.wants_room:
                    self.post(ROOT, e.RoomFound())
        self._pump_due = False
        if self._histories[ROOT].is_terminal:
            self._lease.flush()
            self._loop.stop()
        else:
            self._alarm.fire_within(min(self._deadlines.values(), default=math.inf) - time.time())

    def _decide(self, run: str, event: e.Event) -> None:
        if (driven := self._machines.get(run)) is None:
            return
        if missed := self._keeper.missed_before(run, event):
            self._decide(run, missed)
        if isinstance(event, e.FromGroup) and isinstance(event.news, e.Reported):
            self._judge(run, event.news.row, otherwise=e.Judged())
        if run == ROOT and isinstance(event, e.ResumeRequested):
            for job in jobs_of(self._histories):
                self.post(job, event)
        now = time.time()
        for output in driven.handle(event, now):
            if isinstance(output, r.Record):
                self._entries.append(r.Entry(run, now, output))
                self._follow_up(run, output)
            else:
                self._instructions.append((run, output))
        self._deadlines[run] = driven.deadline
        if self._deadlines[run] == math.inf:
            del self._deadlines[run]

    def _follow_up(self, run: str, record: r.Record) -> None:
        history = self._histories[run]
        match record:
            case r.ValidationEnded(status=CheckpointStatus.VALIDATED):
                validated = (v for v in reversed(history.validations) if v.fault is None)
                self._judge(run, next(validated))
            case r.Moved(state) if holds_nodes(self._histories, run):
                if state in TERMINAL:
                    del self._machines[run]
            case r.Moved(state) if run != ROOT and (state in TERMINAL or state is State.PAUSED):
                if state in TERMINAL:
                    del self._machines[run]
                    with self._guard():
                        if self._advisor:
                            self._advisor.tell(run)
                self.post(ROOT, e.TrialSettled(run))

    def _perform(self, run: str, instruction: i.Instruction) -> None:
        match instruction:
            case i.DeleteCheckpoint(manifest):
                self._keeper.delete(run, manifest)
            case i.ForgetCheckpoint(manifest):
                self._keeper.forget(run, manifest)
            case i.CheckCheckpoints():
                self._keeper.check(run, partial(self.post, run))
            case i.ProbeStorage():
                self._keeper.probe(run, partial(self._hear_of_storage, run))
            case i.Tidy():
                tidied = partial(self.post, run, e.Tidied())
                self._launcher.tidy(run, partial(self._keeper.tidy, run, tidied))
            case i.Leave():
                self._loop.stop()
            case i.TellTrial(name, event):
                self.post(name, event)
            case i.CreateTrial(name, index):
                self._create_trial(name, index)
            case order:
                self._launcher.perform(run, order)

    def _hear_of_storage(self, run: str, is_back: bool) -> None:
        self.post(run, e.StorageProbed(is_back))
        self.post(ROOT, e.Tick())  # A sweep is PAUSED only while its trials are.

    # The user's code.

    def _create_trial(self, name: str, index: int) -> None:
        spec = None
        with self._guard():
            if self._advisor and not self._ends_all():
                spec = self._advisor.suggest(index)
        if spec is None:
            self.post(ROOT, e.SearchExhausted(name))
        else:
            self.open(name, spec)

    def _judge(self, run: str, result: Row | Validation, otherwise: e.Event | None = None) -> None:
        with self._guard():
            reason = self._advisor.judge(run, result) if self._advisor else None
            if reason:
                self.post(run, e.StopRequested(reason))
            if not self._ends_all() and not reason and otherwise:
                self.post(run, otherwise)

    def _ends_all(self) -> bool:
        if reason := self._advisor and self._advisor.why_end_all():
            self.post(ROOT, e.StopRequested(reason))
        return bool(reason)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """The user's code has had its chance once it raises, and the run ends with its error."""
        try:
            yield
        except Exception as error:
            self._advisor = None
            plain = isinstance(error, UsageError)
            fault = Fault(Kind.USER, Exit.EXCEPTION, str(error)) if plain else capture(error)
            self.post(ROOT, e.FailedOutright(fault))
