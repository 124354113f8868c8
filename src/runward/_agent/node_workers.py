"""Starting workers on this node, and writing their logs, metrics and return values."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from runward._agent import describing, environment, gpu_use
from runward._agent.child import Child
from runward._agent.node import NodeContext
from runward._agent.output import Output, Sink
from runward._core.group import messages as m
from runward._failures.capture import write_failure
from runward._model.records import ROOT
from runward._model.timing import GpuUse
from runward._os.hardware import LOOPBACK
from runward._protocol.controller import Address
from runward._protocol.framing import frame
from runward._protocol.nodes import AskDumps, Dumps, StartWorkers, WorkersEvent, WorkersOrder
from runward._protocol.worker import STACK_SIGNAL, Launch
from runward._store.folder import Folder
from runward._values.words import counted

DUMP_WAIT_S = 1.5
"""How long a worker has to give its stack when asked, and then again when forced."""

OnEvents = Callable[[list[WorkersEvent]], None]
SendOrder = Callable[[WorkersOrder], None]
Spawner = Callable[[StartWorkers, OnEvents], SendOrder]
"""Starts workers on one node, this one or a follower's. No event comes before it returns."""


def start_workers(context: NodeContext, request: StartWorkers, on_events: OnEvents) -> SendOrder:
    return NodeWorkers(context, request, on_events).handle


def _may_lead_to_commit(event: m.FromChild) -> bool:
    if isinstance(event, m.Report):
        return event.shard is not None
    return isinstance(event, m.Saved | m.Offer | m.Exited)


class NodeWorkers:
    """The processes that one attempt, or one validation, has on this node."""

    def __init__(self, context: NodeContext, request: StartWorkers, on_events: OnEvents) -> None:
        self._context, self._request, self._on_events = context, request, on_events
        self._folder = Folder(context.root, request.run)
        self._send = partial(context.send, request.ticket, request.run)
        self._loop = asyncio.get_running_loop()
        self._ranks = request.ranks
        self._metrics = {
            rank: context.open(self._folder.metrics(rank), None, self._send) for rank in self._ranks
        }
        self._returned: Sink | None = None
        self._children: dict[int, Child] = {}
        self._reading: asyncio.Task[None] | None = None
        self._describing: asyncio.Task[None] | None = None
        self._start()

    def handle(self, order: WorkersOrder) -> None:
        match order:
            case m.Reply(ranks, answer):
                data = frame(answer)
                for rank in self._children.keys() & ranks:
                    self._children[rank].channel.send_frame(data)
            case m.StopWorkers(grace_s):
                for child in self._children.values():
                    child.stop(grace_s)
            case m.SignalWorkers(name):
                for child in self._children.values():
                    child.signal(signal.Signals[name])
            case AskDumps(number):
                children = dict(self._children)
                for child in children.values():
                    child.ask_for_stack()
                until = self._loop.time() + DUMP_WAIT_S
                self._loop.call_soon(self._collect_dumps, number, children, until, False)

    def _start(self) -> None:
        context, request, grant = self._context, self._request, self._request.grant
        master = request.master
        address = context.address if request.nodes > 1 else LOOPBACK
        if master is None and not request.validates:
            master = Address(address, environment.choose_port(request.spec, address))
            if request.nodes > 1:
                self._emit_soon([master])
        if grant.visible and max(grant.visible) >= len(context.gpus):
            reason = f"{context.name} shows {counted(len(context.gpus), 'GPU')}, which is too few"
            self._emit_soon([m.CannotStart(reason), *map(m.Gone, self._ranks)])
            return
        visible = [context.gpus[at] for at in grant.visible]
        if (visible or request.first_rank == 0) and not request.validates:
            self._reading = self._loop.create_task(gpu_use.keep_reading(visible, self._on_gpus))
        shared = environment.gpu_environment(
            visible, sees_all=request.spec.is_script and request.run == ROOT
        )
        if master is not None:
            shared |= environment.group_environment(
                request, self._folder.name, master, address, is_chosen=context.has_chosen_interface
            )
        for local_rank, (rank, gpus) in enumerate(zip(self._ranks, grant.gpus, strict=True)):
            launch = Launch(
                root=str(context.root),
                run=request.run,
                spec=request.spec,
                env=shared | (environment.rank_environment(rank, local_rank) if master else {}),
                checkpoint=request.checkpoint,
                validates=request.validates,
                rank=rank,
                world_size=request.world_size,
                local_rank=local_rank,
                local_size=len(self._ranks),
                node_rank=request.node_rank,
                attempt=request.attempt,
                tag=request.tag,
                device=grant.visible.index(gpus[0]) if gpus else None,
            )
            spawned = m.Spawned(rank, context.name, 0, tuple(context.gpus[at] for at in gpus))
            child = Child(launch, spawned, self._output(rank), partial(self._on_child_events, rank))
            self._children[rank] = child
            child.start(context.servers, grant.threads)
        if (server := context.servers.running.get(grant.threads)) and not request.validates:
            task = self._describe(server.describer, shared.get("CUDA_VISIBLE_DEVICES"))
            self._describing = self._loop.create_task(task)
            self._describing.add_done_callback(asyncio.Task.result)

    async def _describe(self, describer: describing.Describer, visible: str | None) -> None:
        """This goes on while the workers start. If it fails, the attempt merely has no record."""
        spec, host = self._request.spec, self._context.name
        relay = self._send if self._context.relays else None
        with suppress(OSError, TimeoutError):
            async with asyncio.timeout(describing.LIMIT_S):
                described = await describer.describe(spec, self._folder, host, visible, relay)
            self._on_events([described])

    def _on_gpus(self, found: dict[str, GpuUse]) -> None:
        self._on_events([m.GpusRead(self._context.name, found)])

    def _emit_soon(self, events: list[WorkersEvent]) -> None:
        self._loop.call_soon(self._on_events, events)

    def _output(self, rank: int) -> Output:
        request, folder = self._request, self._folder
        if request.validates:
            assert request.checkpoint is not None
            log, heading = folder.validation_log(request.checkpoint.name), "again"
            source = f"validation {request.checkpoint.index}"
        else:
            log, heading = folder.rank_log(rank), f"attempt {request.attempt}"
            source = f"rank {rank}"
        return Output(self._context.open(log, heading, self._send), source, self._send)

    def _on_child_events(self, rank: int, events: list[m.FromChild]) -> None:
        """Pass events on, once their metrics are written. A rank's file is flushed at its end.

        Rank 0's is also flushed before each checkpoint, as a restart doesn't repeat those reports.
        """
        try:
            if rows := b"".join(
                event.row for event in events if isinstance(event, m.Report | m.RowPrinted)
            ):
                self._context.check_lease()
                self._metrics[rank].write(rows)
            if rank == 0 and any(map(_may_lead_to_commit, events)):
                self._metrics[rank].flush()
        except OSError as error:
            events = [m.WriteFailed(write_failure("metrics", error)), *events]
        if any(isinstance(event, m.Returning | m.Returned) for event in events):
            events = [each for event in events for each in self._keep_returned(event)]
        if events and isinstance(events[-1], m.Gone):
            del self._children[rank]
            if self._reading and not self._children:
                self._reading.cancel()
            with suppress(OSError):
                self._metrics[rank].close()
            if not self._children and self._describing and not self._describing.done():
                self._describing.add_done_callback(lambda _: self._on_events([*events]))
                return
        self._on_events([*events])

    def _keep_returned(self, event: m.FromChild) -> list[m.FromChild]:
        """Write a return value, so that its file is whole before the group learns of the return."""
        try:
            if isinstance(event, m.Returning):
                path = self._folder.path / event.file
                self._returned = self._returned or self._context.open(path, None, self._send)
                self._returned.write(event.data)
                return []
            if isinstance(event, m.Returned) and event.file and self._returned:
                self._returned.close()
        except OSError as error:
            return [m.WriteFailed(write_failure("the return value", error))]
        return [event]

    def _collect_dumps(
        self, number: int, children: dict[int, Child], until: float, forced: bool
    ) -> None:
        silent, now = [child for child in children.values() if child.owes_stack], self._loop.time()
        if silent and now < until:
            self._loop.call_later(0.02, self._collect_dumps, number, children, until, forced)
        elif silent and not forced:
            for child in silent:
                child.signal(STACK_SIGNAL)
            self._collect_dumps(number, children, now + DUMP_WAIT_S, True)
        else:
            texts = {rank: c.dump.decode(errors="replace") for rank, c in children.items()}
            self._on_events([Dumps(number, texts)])
