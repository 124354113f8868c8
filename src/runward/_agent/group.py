"""Performs a group machine's instructions, on all the group's nodes."""

import asyncio
import itertools
import os
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from functools import partial
from random import Random
from typing import Any, Protocol, assert_never

from msgspec.structs import replace

from runward._agent.node_workers import SendOrder, Spawner
from runward._core import events as e
from runward._core import instructions as i
from runward._core.group import messages as m
from runward._core.group.lockstep import decode_row
from runward._core.group.machine import GroupMachine
from runward._core.pool.placement import Grant
from runward._failures import stacks
from runward._failures.capture import write_failure
from runward._model.checkpoints import Manifest
from runward._model.errors import StorageOutageError
from runward._model.faults import Fault
from runward._model.records import AttemptEnded
from runward._model.spec import TrainSpec
from runward._os.alarm import Alarm
from runward._os.threads import on_loop
from runward._protocol.controller import Address, AgentMessage, Progress, ToAgent
from runward._protocol.nodes import AskDumps, Dumps, StartWorkers, WorkersEvent
from runward._store.checkpoints.bucket import Listener
from runward._store.checkpoints.store import CheckpointStore

SHOW_PROGRESS_S = 0.25


class GroupHost(Protocol):
    """What a group needs of the lead agent's node."""

    random: Random

    def send(self, ticket: int, run: str, message: AgentMessage) -> None: ...
    def check_lease(self, *, must_know: bool = False) -> None: ...
    def store_for(self, run: str, spec: TrainSpec, on_setback: Listener) -> CheckpointStore: ...


class Group:
    """Drives one `GroupMachine` with its workers' events, on the lead agent."""

    def __init__(
        self,
        host: GroupHost,
        spawners: Sequence[Spawner],
        order: ToAgent,
        report: Callable[[e.FromGroup | m.Suspend | m.LetGo], None],
    ) -> None:
        assert isinstance(order.order, i.StartGroup)
        self._host, self._report = host, report
        self._ticket, self._order, self._spec = order.ticket, order.order, order.order.spec
        self._run, self._store = order.run, host.store_for(order.run, self._spec, self._on_setback)
        self._storage_task: asyncio.Task[None] | None = None
        self._deletions: set[asyncio.Task[None]] = set()
        self._nodes = {node: (spawners[node], grant) for node, grant in order.grants.items()}
        self._node_of: list[int] = []
        """By rank, the node's position among those of the present attempt."""
        self._senders: list[SendOrder] = []
        self._unstarted: list[tuple[Spawner, StartWorkers]] = []
        self._early_orders: list[m.WorkerOrder] = []
        self._events: deque[m.GroupEvent] = deque()
        self._is_feeding = self._is_stopping = False
        self._feed_from_thread = on_loop(self.feed)
        self._now = asyncio.get_running_loop().time
        self._alarm = Alarm(lambda: self.feed([e.Tick()]))
        self._progress = Alarm(self._show_progress)
        self._last_row, self._attempt = b"", 0
        self._numbers = itertools.count()
        self._dumps: dict[int, tuple[int, list[Dumps], Callable[[str], None]]] = {}

    @property
    def spec(self) -> TrainSpec:
        return self._spec

    def start(self, sent: Sequence[e.FromGroup] = (), loss: Fault | None = None) -> None:
        """In a requeued job, `sent` is the group's news so far, and `loss` what ended its agent."""
        size = sum(len(grant.gpus) for _, grant in self._nodes.values())
        self._machine = GroupMachine(self._order, size, self._host.random, sent, loss)
        for instruction in self._machine.start():
            self._perform(instruction)

    def add_node(
        self, node: int, spawner: Spawner, grant: Grant, name: str, guest: str = ""
    ) -> None:
        """An elastic group uses only the nodes that are added, its own allocation's included."""
        self._nodes[node] = spawner, grant
        self.feed([m.NodeJoined(node, m.Member(name, len(grant.gpus), guest))])

    def feed(self, events: Iterable[m.GroupEvent]) -> None:
        """Events that arise while others are handled wait their turn."""
        self._events.extend(events)
        if self._is_feeding:
            return
        self._is_feeding, now = True, self._now()
        while self._events:
            self._is_stopping |= isinstance(self._events[0], i.StopGroup)
            for instruction in self._machine.handle(self._events.popleft(), now):
                self._perform(instruction)
                now = self._now()
        self._is_feeding = False
        if self._machine.ended:
            self._alarm.cancel()
            self._progress.cancel()
        else:
            self._alarm.fire_within(self._machine.deadline - now)

    def dump_stacks(self, then: Callable[[str], None]) -> None:
        if not self._senders:
            then(stacks.compare({}))
            return
        number = next(self._numbers)
        self._dumps[number] = len(self._senders), [], then
        for send in self._senders:
            send(AskDumps(number))

    def _perform(self, instruction: m.GroupInstruction) -> None:
        match instruction:
            case m.Reply(ranks, answer) if len(self._senders) > 1:
                for node, own in itertools.groupby(sorted(ranks), self._node_of.__getitem__):
                    self._senders[node](m.Reply(tuple(own), answer))
            case m.Reply() | m.StopWorkers() | m.SignalWorkers():
                self._early_orders += [instruction] if self._unstarted else []
                for send in self._senders:
                    send(instruction)
            case m.Survey():
                self._use_storage(self._survey(instruction))
            case m.Draft(order):
                self._store.draft(order)
            case m.Commit():
                self._use_storage(self._commit(instruction))
            case m.Discard(manifest):
                self._deletions.add(task := asyncio.create_task(self._discard(manifest)))
                task.add_done_callback(self._deletions.remove)
            case e.FromGroup(news=AttemptEnded()):
                self._host.check_lease()
                self._senders = []
                self._store.end_attempt(self._attempt)
                self._report(instruction)
            case e.FromGroup() | m.Suspend() | m.LetGo():
                self._report(instruction)
            case m.SpawnWorkers():
                self._spawn(instruction)
            case m.DumpStacks(attempt):
                self.dump_stacks(lambda text: self.feed([m.StacksDumped(attempt, text)]))
            case _:
                assert_never(instruction)

    # The checkpoint store.

    def _use_storage(self, work: Coroutine[Any, Any, None]) -> None:
        """The machine asks for one thing at a time. A bug in that ends the agent, as any other."""
        self._storage_task = asyncio.create_task(work)
        self._storage_task.add_done_callback(asyncio.Task.result)

    async def _survey(self, order: m.Survey) -> None:
        try:
            surveyed = m.Surveyed(await self._store.survey(order))
        except OSError as error:
            surveyed = m.Surveyed(write_failure("to the run's storage", error))
        self.feed([surveyed])

    async def _commit(self, order: m.Commit) -> None:
        result: m.Committed | m.WriteFailed
        check_lease = partial(self._host.check_lease, must_know=True)
        try:
            result = await self._store.commit(order, len(self._node_of), check_lease)
        except OSError as error:
            result = m.WriteFailed(write_failure("a checkpoint", error))
        self.feed([result])

    async def _discard(self, manifest: Manifest) -> None:
        with suppress(OSError):  # A controller deletes it too.
            await self._store.delete(manifest)

    def _on_setback(self, problem: str) -> None:
        """Called on the thread that waits a storage outage out."""
        if self._is_stopping:
            raise StorageOutageError(problem)
        self._feed_from_thread([m.Held(problem)])

    # The workers.

    def _spawn(self, order: m.SpawnWorkers) -> None:
        """Rank 0's node goes first, as the others have to know where it listens."""
        tag, first_rank, starts = os.urandom(4).hex(), 0, []
        self._attempt = order.attempt
        layout = order.layout or {node: len(x.gpus) for node, (_, x) in self._nodes.items()}
        self._node_of = [at for at, count in enumerate(layout.values()) for _ in range(count)]
        for node_rank, (node, count) in enumerate(layout.items()):
            spawner, whole = self._nodes[node]
            grant = replace(whole, gpus=whole.gpus[:count])
            start = StartWorkers(
                self._ticket,
                self._run,
                self._spec,
                grant,
                order.latest,
                attempt=order.attempt,
                tag=tag,
                first_rank=first_rank,
                node_rank=node_rank,
                nodes=len(layout),
                world_size=len(self._node_of),
            )
            starts.append((spawner, start))
            first_rank += len(grant.gpus)
        (spawner, start), *self._unstarted = starts
        self._senders = [spawner(start, self._take_events)]

    def _start_other_nodes(self, master: Address) -> None:
        rest, self._unstarted = self._unstarted, []
        orders, self._early_orders = self._early_orders, []
        for spawner, start in rest:
            self._senders.append(spawner(replace(start, master=master), self._take_events))
            for order in orders:
                self._senders[-1](order)

    def _take_events(self, events: list[WorkersEvent]) -> None:
        for event in events:
            if isinstance(event, Address):
                self._start_other_nodes(event)
            elif isinstance(event, Dumps):
                self._gather_dumps(event)
            elif isinstance(event, m.Gone) and self._unstarted:  # Rank 0's node was lost.
                never, self._unstarted, self._early_orders = self._unstarted, [], []
                self._events += [event, *(m.Gone(x) for _, start in never for x in start.ranks)]
            else:
                if isinstance(event, m.RowPrinted) or (
                    isinstance(event, m.Report) and not event.rank
                ):
                    self._last_row = event.row
                    self._progress.fire_within(SHOW_PROGRESS_S)
                self._events.append(event)
        self.feed([])

    def _show_progress(self) -> None:
        self._host.send(self._ticket, self._run, Progress(decode_row(self._last_row)))

    def _gather_dumps(self, dumps: Dumps) -> None:
        asked, heard, then = self._dumps[dumps.number]
        heard.append(dumps)
        if len(heard) == asked:
            del self._dumps[dumps.number]
            then(stacks.compare({r: text for part in heard for r, text in part.texts.items()}))
