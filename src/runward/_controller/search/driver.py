"""Calls the searcher, the scheduler and the stop rule, each on a thread of its own.

Each is called one call at a time and in order, so a slow one holds up only its own answers. What a
thread needs of the tree is copied for it.
"""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from runward._controller.search.history import result_of
from runward._controller.search.proposing import Proposer
from runward._controller.search.scheduling import Scheduling
from runward._controller.search.stopping import Stopping
from runward._core import events as e
from runward._core import instructions as i
from runward._core.children.members import Member
from runward._core.children.search import Plan, Warn
from runward._core.history import History, Validation
from runward._core.tree import numbered
from runward._core.verdicts import Continue, Stop
from runward._failures.capture import capture
from runward._model.errors import UsageError
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.records import ROOT, Role
from runward._model.spec import SweepSpec, TrialSpec
from runward._os.threads import DaemonThread
from runward._store import files
from runward._store.code import pickles
from runward._store.snapshot import Snapshot

T = TypeVar("T")
Posts = list[i.Post]


class _UserCodeFailed(Exception):
    """The user's code has raised, in this call or in an earlier one."""


class SearchDriver:
    """Asks for new trials, for verdicts and for turns. Each answer is a list of events to post."""

    def __init__(self, snapshot: Snapshot, warn: Warn) -> None:
        """The snapshot's tree is the controller's own, and so is always up to date."""
        self._snapshot, self._spec = snapshot, snapshot.run.spec
        self._proposer, self._stopping = Proposer(snapshot, warn), Stopping(snapshot, warn)
        self._scheduling = Scheduling(snapshot, warn)
        self._threads: dict[object, DaemonThread] = defaultdict(DaemonThread)
        self._is_usable = False
        """False until the user's code is being loaded, and again once it has raised."""
        self._fault: Fault | None = None
        self._ended: dict[str, tuple[History, Member]] = {}

    def load(self) -> Awaitable[Posts]:
        spec, snapshot = self._spec, self._snapshot
        if not (spec.training and (spec.training.stop_code or isinstance(spec, SweepSpec))):
            return asyncio.sleep(0, [])
        self._is_usable = True
        sys.path += [entry for entry in spec.training.origin.sys_path if entry not in sys.path]
        before = Snapshot.of_tree(snapshot.folder, snapshot.tree.detached())
        plan: Future[Plan | None] = self._threads[self._proposer].submit(_load_plan, before)
        parts = (
            (self._proposer, self._scheduling, self._stopping)
            if self._is_judged
            else (self._proposer,)
        )
        loads = [self._call(part, partial(_load, part, plan, before)) for part in parts]
        return self._answer(_nothing_after(loads), [])

    def perform(self, run: str, instruction: i.ForSearch) -> Awaitable[Posts]:
        match instruction:
            case i.ProposeChild(index):
                return self._answer(self._propose(run, index), [i.Post(run, e.ChildProposed(None))])
            case i.TellResult(name):
                return self._answer(self._tell(run, name), [i.Post(run, e.ResultTold())])
            case i.ChooseTurns(can_grow):
                choose = partial(self._scheduling.choose, run, self._members(), can_grow=can_grow)
                chosen = self._call(self._scheduling, choose)
                return self._answer(chosen, [i.Post(run, e.TurnsChosen())])
            case i.Judge(result):
                spec = self._snapshot.tree[run].spec
                trial = spec if isinstance(spec, TrialSpec) else None
                return self._answer(self._judge(run, trial, result), _go_on(run, result))

    def close(self) -> None:
        self._is_usable = False
        for thread in self._threads.values():
            thread.shutdown()

    @property
    def _is_judged(self) -> bool:
        return self._snapshot.training.judged

    async def _propose(self, parent: str, index: int) -> Posts:
        has_rule = self._snapshot.training.stop_code is not None
        if has_rule and (stops := await self._call(self._stopping, self._stopping.stop_all)):
            return [*stops, i.Post(parent, e.ChildProposed(None))]
        proposal = await self._call(self._proposer, partial(self._proposer.propose, index))
        if proposal.name and proposal.name in self._snapshot.tree:
            message = f"two trials would be named {proposal.name!r}: put trial.trial_id in the name"
            await self._call(self._proposer, partial(_refuse, message))
        if proposal.spec and self._snapshot.training.takes_turns:
            later = await self._call(self._proposer, partial(self._proposer.upcoming, index))
            new = {proposal.name or numbered(Role.TRIAL, index): proposal.spec}
            new |= {numbered(Role.TRIAL, spec.index): spec for spec in later}
            self._send(self._scheduling, partial(self._scheduling.introduce, new))
        return [i.Post(parent, proposal)]

    async def _tell(self, parent: str, name: str) -> Posts:
        ended = result_of(self._snapshot, name)
        told = self._call(self._proposer, partial(self._proposer.tell, ended))
        if not self._is_judged:
            await told
            return [i.Post(parent, e.ResultTold())]
        stops = self._call(self._scheduling, partial(self._scheduling.end, ended))
        await _nothing_after([told, stops])
        return [*await stops, i.Post(parent, e.ResultTold())]

    async def _judge(
        self, run: str, trial: TrialSpec | None, result: e.Reported | Validation
    ) -> Posts:
        judge = partial(self._scheduling.judge, run, trial, result)
        verdict, shown, stops = await self._call(self._scheduling, judge)
        is_repeat = isinstance(result, e.Reported) and result.is_repeat
        if trial and self._proposer.wants_reports and not is_repeat:
            self._send(self._proposer, partial(self._proposer.observe, trial.index, shown))
        if self._snapshot.training.stop_code:
            judge_by_rule = partial(self._stopping.judge, run, shown, is_repeat=is_repeat)
            by_rule, stop_all = await self._call(self._stopping, judge_by_rule)
            verdict, stops = by_rule if isinstance(by_rule, Stop) else verdict, stops + stop_all
        if isinstance(verdict, Stop):
            return [i.Post(run, e.Judged(verdict)), *stops]
        if any(stop.run in (run, ROOT) for stop in stops) or isinstance(result, Validation):
            return stops
        return [i.Post(run, e.Judged(verdict, result.row.attempt, shown)), *stops]

    def _members(self) -> dict[str, Member]:
        members = {}
        for name, run in self._snapshot.trials.items():
            known, member = self._ended.get(name, (None, None))
            members[name] = member if member and known is run else Member.of(name, run)
            if run.is_terminal:
                self._ended[name] = run, members[name]
        return members

    def _call(self, part: object, call: Callable[[], T]) -> "asyncio.Future[T]":
        return self._threads[part].run(self._guarded, call)

    def _send(self, part: object, call: Callable[[], None]) -> None:
        """Nothing waits for this call. If it raises, the next answer tells."""
        self._threads[part].submit(self._guarded, call)

    def _guarded(self, call: Callable[[], T]) -> T:
        """Once the user's code raises, the run ends with its error, and it is called no more."""
        if not self._is_usable:
            raise _UserCodeFailed
        try:
            return call()
        except BaseException as error:
            if isinstance(error, OSError) and error.errno in files.PASSING:
                raise  # The storage has failed, and not the code. The run can be resumed.
            is_plain = isinstance(error, UsageError)
            fault = Fault(Kind.USER, Exit.EXCEPTION, str(error)) if is_plain else capture(error)
            self._fault, self._is_usable = self._fault or fault, False
            raise _UserCodeFailed from None

    async def _answer(self, answer: Awaitable[Posts], otherwise: Posts) -> Posts:
        try:
            return await answer
        except _UserCodeFailed:
            fault, self._fault = self._fault, None
            return [i.Post(ROOT, e.FailedOutright(fault))] if fault else otherwise


def _load_plan(before: Snapshot) -> Plan | None:
    spec = before.run.spec
    if not isinstance(spec, SweepSpec):
        return None
    plan: Plan = pickles.load(before.folder, spec.code)
    if plan.scheduler:
        plan.scheduler._start(spec.seed)
    return plan


def _load(
    part: Proposer | Scheduling | Stopping, plan: Future[Plan | None], before: Snapshot
) -> None:
    part.load(plan.result(), before)


def _refuse(message: str) -> None:
    raise UsageError(message)


async def _nothing_after(calls: list["asyncio.Future[Any]"]) -> Posts:
    await asyncio.gather(*calls)
    return []


def _go_on(run: str, result: e.Reported | Validation) -> Posts:
    is_awaited = isinstance(result, e.Reported)
    return [i.Post(run, e.Judged(Continue(), result.row.attempt))] if is_awaited else []
