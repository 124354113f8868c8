"""A crew: the processes that one attempt, or one validation, has on this node."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from runward._agent import environment
from runward._agent.child import Child
from runward._agent.node import NodeContext
from runward._agent.output import Output, Sink
from runward._core.group import messages as m
from runward._failures.capture import write_failure
from runward._os.hardware import LOOPBACK
from runward._protocol.controller import Address
from runward._protocol.framing import frame
from runward._protocol.nodes import AskDumps, Dumps, StartWorkers, WorkersEvent, WorkersOrder
from runward._protocol.worker import STACK_SIGNAL, Launch
from runward._store.folder import Folder
from runward._values.words import counted

DUMP_WAIT_S = 1.5
"""How long a worker has to give its stack when asked, and then again when forced."""

Hear = Callable[[list[WorkersEvent]], None]
Obey = Callable[[WorkersOrder], None]


class Host(Protocol):
    """A node, be it this one or a follower's."""

    def __call__(self, muster: StartWorkers, hear: Hear) -> Obey:
        """Start a crew. Nothing is heard of it before this returns."""


def start_workers(station: NodeContext, muster: StartWorkers, hear: Hear) -> Obey:
    return NodeWorkers(station, muster, hear).obey


class NodeWorkers:
    def __init__(self, station: NodeContext, muster: StartWorkers, hear: Hear) -> None:
        self._station, self._muster, self._hear = station, muster, hear
        self._folder = Folder(station.root, muster.run)
        self._tell = partial(station.tell, muster.ticket, muster.run)
        self._loop = asyncio.get_running_loop()
        self._ranks = range(muster.first_rank, muster.first_rank + len(muster.grant.gpus))
        self._metrics = {
            rank: station.open(self._folder.metrics(rank), None, self._tell) for rank in self._ranks
        }
        self._returned: Sink | None = None
        self._children: dict[int, Child] = {}
        self._start()

    @property
    def is_gone(self) -> bool:
        return not self._children

    def obey(self, order: WorkersOrder) -> None:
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
        station, muster, grant = self._station, self._muster, self._muster.grant
        meeting = muster.meeting
        if meeting is None and not muster.validates:
            host = station.address if muster.nodes > 1 else LOOPBACK
            meeting = Address(host, environment.choose_port(muster.spec, host))
            if muster.nodes > 1:
                self._tell_soon([meeting])
        if grant.visible and max(grant.visible) >= len(station.gpus):
            reason = f"{station.name} shows {counted(len(station.gpus), 'GPU')}, which is too few"
            self._tell_soon([m.CannotStart(reason), *map(m.Gone, self._ranks)])
            return
        visible = [station.gpus[at] for at in grant.visible]
        shared = environment.gpu_environment(visible, is_script=muster.spec.is_script)
        if meeting is not None:
            own = station.address if muster.nodes > 1 else LOOPBACK
            shared |= environment.group_environment(muster, self._folder.name, meeting, own)
        for local_rank, (rank, gpus) in enumerate(zip(self._ranks, grant.gpus, strict=True)):
            launch = Launch(
                root=str(station.root),
                run=muster.run,
                spec=muster.spec,
                env=shared | (environment.rank_environment(rank, local_rank) if meeting else {}),
                checkpoint=muster.checkpoint,
                validates=muster.validates,
                rank=rank,
                local_rank=local_rank,
                local_size=len(self._ranks),
                node_rank=muster.node_rank,
                attempt=muster.attempt,
                tag=muster.tag,
                device=grant.visible.index(gpus[0]) if gpus else None,
            )
            spawned = m.Spawned(rank, station.name, 0, tuple(station.gpus[at] for at in gpus))
            child = Child(launch, spawned, self._output(rank), partial(self._pass_on, rank))
            self._children[rank] = child
            child.start(station.servers, grant.threads)

    def _tell_soon(self, events: list[WorkersEvent]) -> None:
        self._loop.call_soon(self._hear, events)

    def _output(self, rank: int) -> Output:
        muster, folder = self._muster, self._folder
        if muster.validates:
            assert muster.checkpoint is not None
            log, heading = folder.validation_log(muster.checkpoint.name), "again"
            source = f"validation {muster.checkpoint.index}"
        else:
            log, heading, source = (
                folder.rank_log(rank),
                f"attempt {muster.attempt}",
                f"rank {rank}",
            )
        return Output(self._station.open(log, heading, self._tell), source, self._tell)

    def _pass_on(self, rank: int, events: list[m.FromChild]) -> None:
        """Metrics are in their file before the group hears of them, and flushed before its end."""
        if rows := [event.row for event in events if isinstance(event, m.Report)]:
            self._station.check_lease()
            try:
                self._metrics[rank].write(b"".join(rows))
            except OSError as error:
                events = [m.WriteFailed(write_failure("metrics", error)), *events]
        if any(isinstance(event, m.Returning | m.Returned) for event in events):
            events = [each for event in events for each in self._keep_returned(event)]
        if events and isinstance(events[-1], m.Gone):
            del self._children[rank]
            with suppress(OSError):
                self._metrics[rank].close()
        self._hear([*events])

    def _keep_returned(self, event: m.FromChild) -> list[m.FromChild]:
        """A return value is whole in its file before the group hears that the worker returned."""
        try:
            if isinstance(event, m.Returning):
                path = self._folder.path / event.file
                self._returned = self._returned or self._station.open(path, None, self._tell)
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
            self._hear([Dumps(number, texts)])
