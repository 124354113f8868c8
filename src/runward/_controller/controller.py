"""The controller's loop: feed events to the machines, record what they decide, then act on it."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from runward._backends.base import Backend
from runward._controller.pool import PoolDriver
from runward._controller.search.driver import SearchDriver
from runward._core import events as e
from runward._core import instructions as i
from runward._core.job_steps import Step, StepEnded
from runward._core.machine import Machine
from runward._core.machines import machine_for
from runward._core.opening import open_run
from runward._model import records as r
from runward._model.reasons import Why
from runward._model.records import ROOT
from runward._model.states import TERMINAL, State
from runward._os.tasks import Wakeup, background_tasks
from runward._present.reporter import Reporter
from runward._protocol.controller import Lines
from runward._store.checkpoints.store import CheckpointStore
from runward._store.journal.lease import Lease

if TYPE_CHECKING:
    from runward._batch.runner import JobRunner
    from runward._store.tasks.log import TaskLog

_NEED_DURABLE_INTENT = (
    i.Start,
    i.SaveAndStop,
    i.DeleteCheckpoint,
    i.CopyCheckpoint,
    i.LogTasks,
    Step,
)


@dataclass(frozen=True)
class Services:
    """All that a controller reaches outside itself. A simulation replaces each."""

    lease: Lease
    reporter: Reporter
    backend: Backend
    search: SearchDriver
    store_for: Callable[[str], CheckpointStore]
    job_runner_for: Callable[[str, Callable[[Lines], None]], "JobRunner"]
    clock: Callable[[], float]
    random: Random
    task_log: Callable[[], "TaskLog"]


class Controller:
    """Drives a tree of runs until its root is terminal, or until it is told to leave."""

    def __init__(self, services: Services) -> None:
        self._services, self._lease, self._tree = services, services.lease, services.lease.tree
        self._machines: dict[str, Machine] = {}
        self._deadlines: dict[str, float] = {}
        self._events: deque[tuple[str, e.Event]] = deque()
        self._entries: list[r.Entry] = []
        self._instructions: list[tuple[str, i.Instruction]] = []
        self._job_runners: dict[str, JobRunner] = {}
        self._job_steps: dict[str, asyncio.Task[None]] = {}
        self._wakeup, self._idle = Wakeup(), asyncio.Event()
        self._is_leaving = False
        self.pool = PoolDriver(services.backend, self._lease, self, services.reporter.show)

    async def run(self) -> None:
        """If this raises, the workers are gone all the same, and the run can be resumed."""
        try:
            async with background_tasks() as self._tasks:
                self._begin()
                while self._step():
                    await self._wakeup.sleep(min(self.pool.due_in_s, self._due_in_s))
                    self._tick()
                self._lease.append(self._entries)  # A job may have been opened as the caller left.
                self._lease.flush()
        finally:
            for run in list(self._job_runners):
                self._close_runner(run)

    def post(self, run: str, event: e.Event) -> None:
        self._events.append((run, event))
        self.wake()

    def wake(self) -> None:
        self._idle.clear()
        self._wakeup.set()

    async def handled(self) -> None:
        """Return once all the events that were posted are handled, and their records written."""
        await self._idle.wait()

    def dismiss(self) -> None:
        """The controller's caller has to go. What can outlive the controller is left running."""
        self._is_leaving = self._services.backend.outlives_controller
        self.post(
            ROOT, e.Tick() if self._is_leaving else e.AbortRequested(Why.CALLER_LEFT(), force=True)
        )

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task that ends with the controller, and whose error ends the controller."""
        return self._tasks.create_task(work)

    def open_child(self, parent: str, child: i.OpenChild) -> None:
        name, earlier = child.name, self._tree.get(child.name)
        opened = replace(open_run(earlier, child.spec), parent=parent, role=child.role)
        self._entries.append(r.Entry(name, self._services.clock(), opened))
        self._tree.apply(self._entries[-1])
        stored = earlier and self._services.store_for(name).in_folder(is_live=False)
        self._enlist(name, e.Surveyed(stored or e.StoredState()))

    def _begin(self) -> None:
        early, self._events = self._events, deque()
        survivors = self.pool.adopt()
        for run, history in self._tree.items():
            if not history.is_terminal:
                alive = survivors.get(run, set())
                stored = self._services.store_for(run).in_folder(is_live=None in alive)
                validating = tuple(index for index in alive if index is not None)
                self._enlist(run, e.Surveyed(stored, None in alive, validating))
        for run in self._lease.standing_aborts:
            self.post(run, e.AbortRequested(Why.ABORT_REQUESTED()))
        for run in (ROOT, *self._tree.live_allocations):
            self.post(run, e.Admitted())
        for run in survivors:
            if parent := self._tree[run].parent:
                self.post(parent, e.ChildAdopted(run))
        self._events += early
        if not self._tree.root.is_aborting:
            self.spawn(self._post_all(self._services.search.load()))

    def _enlist(self, run: str, surveyed: e.Surveyed) -> None:
        self._machines[run] = machine_for(self._tree, run, self._services.random)
        self.post(run, surveyed)

    @property
    def _due_in_s(self) -> float:
        return min(self._deadlines.values(), default=math.inf) - self._services.clock()

    def _tick(self) -> None:
        now = self._services.clock()
        for run, deadline in self._deadlines.items():
            if deadline <= now:
                self.post(run, e.Tick())

    # Deciding, recording and acting.

    def _step(self) -> bool:
        """Handle all that is ready. Returns whether the controller is to go on."""
        root = self._machines[ROOT]
        if not self._events:
            self.pool.plan(root.demand)
        while self._events and not self._is_leaving:
            while self._events:
                self._decide(*self._events.popleft())
            self._record_and_act()
            root = self._machines.get(ROOT, root)  # A wait for other runs may have ended.
            self.pool.plan(root.demand)
            # With events waiting, a child may be about to take the room.
            if not self._events and root.wants_room and self.pool.has_room:
                self.post(ROOT, e.RoomFound())
        self._wakeup.clear()
        self._idle.set()
        return not (self._is_leaving or self._tree.root.is_terminal)

    def _decide(self, run: str, event: e.Event) -> None:
        if (machine := self._machines.get(run)) is None:
            return
        if isinstance(event, e.GroupLost):
            self._lease.check()  # Or the look would clear a successor's files away as debris.
            event = e.GroupLost(event.fault, self._services.store_for(run).in_folder(is_live=False))
        now = self._services.clock()
        for output in machine.handle(event, now):
            if isinstance(output, r.Record):
                self._entries.append(r.Entry(run, now, output))
                if isinstance(output, r.Moved):
                    self._follow_move(run, output.state)
            else:
                self._instructions.append((run, output))
        self.pool.observe(run, event)
        self._deadlines[run] = machine.deadline
        if self._deadlines[run] == math.inf:
            del self._deadlines[run]

    def _follow_move(self, run: str, state: State) -> None:
        if state in TERMINAL:
            del self._machines[run]
        if (parent := self._tree[run].parent) and (state in TERMINAL or state is State.PAUSED):
            self.post(parent, e.ChildSettled(run))

    def _record_and_act(self) -> None:
        """Write the pending records with one flush, and then perform the pending instructions."""
        entries, self._entries = self._entries, []
        instructions, self._instructions = self._instructions, []
        if entries:
            self._lease.check()
        self._services.reporter.write_errors(entries)
        self._lease.append(entries)
        runs = (self._tree[entry.run] for entry in entries)
        # The mailbox of a job that has ended is cleared, so the journal must not lose that end.
        has_job_ended = any(run.role is r.Role.ALLOCATION and run.is_terminal for run in runs)
        if has_job_ended or any(isinstance(each, _NEED_DURABLE_INTENT) for _, each in instructions):
            self._lease.flush()
        if lines := [each.line for _, each in instructions if isinstance(each, i.LogTasks)]:
            self._lease.check()
            self._task_log.append(lines)
        self._services.reporter.report(entries)
        for run, instruction in instructions:
            self._perform(run, instruction)

    def _perform(self, run: str, instruction: i.Instruction) -> None:
        match instruction:
            case i.Post(to, event):
                self.post(to, event)
            case i.OpenChild():
                self.open_child(run, instruction)
            case i.Judge() | i.ProposeChild() | i.TellResult() | i.ChooseTurns():
                self.spawn(self._post_all(self._services.search.perform(run, instruction)))
            case i.LoadTasks():
                self._task_log = self._services.task_log()
                self.post(run, e.TasksLoaded(self._task_log.load()))
            case i.LogTasks():
                pass
            case i.DeleteCheckpoint(manifest):
                self.spawn(self._services.store_for(run).delete(manifest))
            case i.ForgetCheckpoint(manifest):
                self.spawn(self._services.store_for(run).forget(manifest))
            case i.CheckCheckpoints():
                self.spawn(self._check_checkpoints(run))
            case i.CopyCheckpoint(clone):
                self.spawn(self._copy_checkpoint(run, clone))
            case i.ProbeStorage():
                self.spawn(self._probe_storage(run))
            case Step():
                if earlier := self._job_steps.get(run):
                    earlier.cancel()
                self._job_steps[run] = self.spawn(self._take_job_step(run, instruction))
            case i.Begin():
                stored = self._services.store_for(run).in_folder(is_live=False)
                self._enlist(run, e.Surveyed(stored))
                self.post(run, e.Admitted())
            case i.Tidy():
                self.spawn(self._tidy(run))
            case i.Leave():
                self._is_leaving = True
            case order:
                self.pool.order(run, order)

    async def _post_all(self, answer: Awaitable[list[i.Post]]) -> None:
        for post in await answer:
            self.post(post.run, post.event)

    async def _check_checkpoints(self, run: str) -> None:
        manifests = [kept.manifest for kept in self._tree[run].checkpoints.values()]
        gone = await self._services.store_for(run).gone(manifests)
        self.post(run, e.CheckpointsChecked(tuple(gone)))

    async def _copy_checkpoint(self, run: str, clone: r.CloneStarted) -> None:
        manifest = await self._services.store_for(run).copy(clone, self._lease.check)
        self.post(run, e.CheckpointCopied(manifest))

    async def _probe_storage(self, run: str) -> None:
        self.post(run, e.StorageProbed(await self._services.store_for(run).is_reachable()))
        self.post(ROOT, e.Tick())  # A parent is PAUSED only while its children are.

    async def _take_job_step(self, run: str, step: Step) -> None:
        if run not in self._job_runners:
            # The agents in an allocation's job send their workers' output themselves.
            show = partial(self._services.reporter.show, run) if run == ROOT else lambda _: None
            self._job_runners[run] = self._services.job_runner_for(run, show)
        self.post(run, StepEnded(step.number, await self._job_runners[run].perform(step)))

    async def _tidy(self, run: str) -> None:
        if step := self._job_steps.pop(run, None):
            step.cancel()
        self._close_runner(run)
        await self.pool.wind_up(run)
        if problem := await self._services.store_for(run).clear_debris(self._tree[run]):
            self._services.reporter.warn(Why.DEBRIS_LEFT(problem))
        self.post(run, e.Tidied())

    def _close_runner(self, run: str) -> None:
        if runner := self._job_runners.pop(run, None):
            runner.close()
