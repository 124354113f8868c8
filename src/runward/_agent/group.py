"""Performs a group machine's instructions, on all the group's nodes."""

import asyncio
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from random import Random
from typing import assert_never

from msgspec.structs import replace

from runward._agent.node import NodeContext
from runward._agent.node_workers import SendOrder, Spawner
from runward._core import events as e
from runward._core import instructions as i
from runward._core.attempts import AttemptLog
from runward._core.group import messages as m
from runward._core.group.lockstep import decode_row
from runward._core.group.machine import GroupMachine
from runward._failures import stacks
from runward._failures.capture import write_failure
from runward._model.checkpoints import Manifest
from runward._model.errors import StorageOutageError
from runward._model.faults import Fault
from runward._model.records import AttemptEnded, AttemptStarted
from runward._os.alarm import Alarm
from runward._os.threads import in_thread
from runward._protocol.controller import Address, Progress, ToAgent
from runward._protocol.nodes import AskDumps, Dumps, StartWorkers, WorkersEvent
from runward._store.checkpoints import commits, marker, merging, presence, remote
from runward._store.checkpoints.bucket import Bucket
from runward._store.folder import Folder

SHOW_PROGRESS_S = 0.25

_QUESTIONS = (e.Reported, e.CheckpointsWanted)
_LASTING = (i.StopGroup, i.HoldRestarts, i.WarnGroup, m.Vacate)
"""Events that are about the group, and not about one attempt."""


class Group:
    def __init__(
        self,
        context: NodeContext,
        spawners: Sequence[Spawner],
        order: ToAgent,
        report: Callable[[e.FromGroup | m.Suspend], None],
    ) -> None:
        assert isinstance(order.order, i.StartGroup)
        self._context, self._send = context, report
        self._told: list[e.FromGroup] = []
        """The news that another machine would need, to go on where this one is."""
        self._ticket, self._order, self._spec = order.ticket, order.order, order.order.spec
        self._folder = Folder(context.root, order.run)
        self._url = remote.url_of(self._spec.storage_url, order.run)
        self._nodes = [(spawners[node], grant) for node, grant in order.grants.items()]
        self._node_of = [at for at, (_, grant) in enumerate(self._nodes) for _ in grant.gpus]
        self._machine: GroupMachine | None = None
        self._is_called_off = self._is_stopping = False
        self._senders: list[SendOrder] = []
        self._unstarted: list[tuple[Spawner, StartWorkers]] = []
        self._early_orders: list[m.WorkerOrder] = []
        self._events: deque[m.GroupEvent] = deque()
        self._busy = False
        self._now = asyncio.get_running_loop().time
        self._alarm = Alarm(lambda: self.feed([e.Tick()]))
        self._progress = Alarm(self._show_progress)
        self._last_row = b""
        self._drafted: commits.Drafted | None = None
        self._numbers = itertools.count()
        self._dumps: dict[int, tuple[int, list[Dumps], Callable[[str], None]]] = {}

    def start(self, told: Sequence[e.FromGroup] = (), cause: Fault | None = None) -> None:
        """In a requeued job, `told` is the group's news so far, and `cause` what ended it."""
        self._told = list(told)
        past = self._past = AttemptLog(self._order, told)
        if self._url:
            survey = partial(self._survey, self._url, self._root())
            in_thread(survey, partial(self._take_up, past, cause))
        elif told or self._has_lost(past.order.latest):
            self._take_up(past, cause, commits.survey(self._folder))
        else:
            self._take_up(past, cause, None)

    def feed(self, events: Iterable[m.GroupEvent]) -> None:
        """Events that arise while others are handled wait their turn."""
        self._events.extend(events)
        if (machine := self._machine) is None:
            if not self._is_called_off and any(isinstance(x, i.StopGroup) for x in self._events):
                self._is_called_off = True  # A storage outage must not hold an abort up.
                self._past.goes_on = False
                self._take_up(self._past, None, None)
            return
        if self._busy:
            return
        self._busy, now = True, self._now()
        while self._events:
            self._is_stopping |= isinstance(self._events[0], i.StopGroup)
            instructions = machine.handle(self._events.popleft(), now)
            for at, instruction in enumerate(instructions):
                if isinstance(instruction, e.FromGroup) and isinstance(
                    instruction.news, AttemptStarted
                ):
                    self._restart(instructions[at:])
                    return
                self._perform(instruction)
                now = self._now()
        self._busy = False
        if machine.ended:
            self._alarm.cancel()
            self._progress.cancel()
        else:
            self._alarm.fire_within(machine.deadline - now)

    def dump_stacks(self, then: Callable[[str], None]) -> None:
        if not self._senders:
            then(stacks.compare({}))
            return
        number = next(self._numbers)
        self._dumps[number] = len(self._senders), [], then
        for send in self._senders:
            send(AskDumps(number))

    def _root(self) -> Bucket:
        """The URL of the run, or of a trial's sweep."""
        assert self._spec.storage_url is not None
        return Bucket(self._spec.storage_url, self._on_setback())

    def _survey(self, url: str, root: Bucket) -> e.StoredState:
        marker.claim(root, self._folder, self._spec)
        return remote.survey(url, root.on_setback)

    def _report(self, news: e.FromGroup | m.Suspend) -> None:
        if isinstance(news, e.FromGroup) and not isinstance(news.news, _QUESTIONS):
            self._told.append(news)
        self._send(news)

    def _restart(self, instructions: Sequence[m.GroupInstruction]) -> None:
        """The next attempt waits for a look at its checkpoint, which a person may have deleted."""

        def go_on(is_lost: bool | OSError) -> None:
            if is_lost is True:
                self._machine, self._busy = None, False
                self._events = deque(x for x in self._events if isinstance(x, _LASTING))
                self.start(self._told)
            else:
                for instruction in instructions:
                    self._perform(instruction)
                self._busy = False
            self.feed([])

        latest = next(x.latest for x in instructions if isinstance(x, m.SpawnWorkers))
        if self._url and latest:
            in_thread(partial(self._has_lost, latest), go_on)
        else:
            go_on(self._has_lost(latest))

    def _has_lost(self, latest: Manifest | None) -> bool:
        return bool(latest and presence.gone(self._folder, self._url, [latest]))

    def _take_up(
        self, past: AttemptLog, cause: Fault | None, found: e.StoredState | OSError | None
    ) -> None:
        if self._is_called_off and found is not None:
            return
        if isinstance(found, OSError):
            past.give_up(write_failure("to the run's storage", found), Random())
        else:
            if found is not None:
                past.catch_up(found)
            past.close(cause, found or e.StoredState(), Random())
        for news in past.untold:
            self._report(news)
        if past.goes_on:
            self._machine, self._busy = GroupMachine(past.order, Random(), past.told), True
            for instruction in self._machine.start(self._now()):
                self._perform(instruction)
            self._busy = False
            self.feed([])

    def _on_setback(self) -> Callable[[str], None]:
        """For a thread that waits a storage outage out."""
        loop = asyncio.get_running_loop()

        def on_setback(problem: str) -> None:
            if self._is_stopping or self._is_called_off:
                raise StorageOutageError(problem)
            loop.call_soon_threadsafe(self._hold, problem)

        return on_setback

    def _hold(self, problem: str) -> None:
        if self._machine:
            self.feed([m.Held(problem)])
        elif not self._is_called_off:
            for news in self._past.warn(f"{problem}; trying again"):
                self._report(news)

    def _on_events(self, events: list[WorkersEvent]) -> None:
        for event in events:
            if isinstance(event, Address):
                self._start_other_nodes(event)
            elif isinstance(event, Dumps):
                self._gather(event)
            else:
                if isinstance(event, m.Report) and event.rank == 0:
                    self._last_row = event.row
                    self._progress.fire_within(SHOW_PROGRESS_S)
                self._events.append(event)
        self.feed([])

    def _show_progress(self) -> None:
        self._context.send(self._ticket, self._folder.run, Progress(decode_row(self._last_row)))

    def _gather(self, dumps: Dumps) -> None:
        asked, heard, then = self._dumps[dumps.number]
        heard.append(dumps)
        if len(heard) == asked:
            del self._dumps[dumps.number]
            then(stacks.compare({r: text for part in heard for r, text in part.texts.items()}))

    def _perform(self, instruction: m.GroupInstruction) -> None:
        match instruction:
            case m.Reply(ranks, answer) if len(self._senders) > 1:
                self._reply(ranks, answer)
            case m.Reply() | m.StopWorkers() | m.SignalWorkers():
                self._early_orders += [instruction] if self._unstarted else []
                for send in self._senders:
                    send(instruction)
            case m.Draft(order):
                with suppress(OSError):  # The commit will try again, and tell.
                    self._drafted = None if self._url else commits.draft(self._folder, order)
            case m.Commit():
                self._commit(instruction)
            case e.FromGroup(_, news):
                if isinstance(news, AttemptEnded):
                    self._context.check_lease()
                    self._senders = []
                    commits.clear_staging(self._folder)
                self._report(instruction)
            case m.Suspend():
                self._report(instruction)
            case m.SpawnWorkers():
                self._spawn(instruction)
            case m.DumpStacks(attempt):
                self.dump_stacks(lambda text: self.feed([m.StacksDumped(attempt, text)]))
            case _:
                assert_never(instruction)

    def _reply(self, ranks: Iterable[int], answer: m.Answer) -> None:
        for node, own in itertools.groupby(sorted(ranks), self._node_of.__getitem__):
            self._senders[node](m.Reply(tuple(own), answer))

    def _commit(self, order: m.Commit) -> None:
        def tell(result: m.Committed | OSError) -> None:
            if isinstance(result, OSError):
                self.feed([m.WriteFailed(write_failure("a checkpoint", result))])
            else:
                self._events.appendleft(result)
                self.feed([])

        def join(plan: merging.Plan | OSError) -> None:
            if isinstance(plan, OSError):
                tell(plan)
                return
            self._context.check_lease()
            try:
                if self._drafted is None or self._drafted.order is not order:
                    self._drafted = commits.draft(self._folder, order)
                committed = commits.commit(self._folder, self._drafted, plan, workers)
            except OSError as error:
                tell(error)
            else:
                tell(committed)

        workers = self._spec.resources.workers
        if self._url:
            self._context.check_lease()
            commit = partial(remote.commit, self._url, order, workers, self._on_setback())
            in_thread(partial(marker.if_owned, self._root(), self._spec.token, commit), tell)
        elif len(order.shards) > 1:  # Comparing the ranks' files can take minutes.
            in_thread(partial(merging.plan, order.shards), join)
        else:
            try:
                plan = merging.plan(order.shards)
            except OSError as error:
                tell(error)
            else:
                join(plan)

    def _spawn(self, order: m.SpawnWorkers) -> None:
        """Rank 0's node goes first, as the others have to know where it listens."""
        tag, first_rank, requests = os.urandom(4).hex(), 0, []
        for node_rank, (spawn, grant) in enumerate(self._nodes):
            request = StartWorkers(
                self._ticket,
                self._folder.run,
                self._spec,
                grant,
                order.latest,
                attempt=order.attempt,
                tag=tag,
                world_size=len(self._node_of),
                first_rank=first_rank,
                node_rank=node_rank,
                nodes=len(self._nodes),
            )
            requests.append((spawn, request))
            first_rank += len(grant.gpus)
        (spawn, request), *self._unstarted = requests
        self._senders = [spawn(request, self._on_events)]

    def _start_other_nodes(self, master: Address) -> None:
        rest, self._unstarted = self._unstarted, []
        orders, self._early_orders = self._early_orders, []
        for spawn, request in rest:
            self._senders.append(spawn(replace(request, master=master), self._on_events))
            for order in orders:
                self._senders[-1](order)
