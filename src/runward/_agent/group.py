"""Performs a group machine's instructions, and writes the ranks' metrics."""

import asyncio
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from random import Random
from typing import assert_never

from runward._agent import environment
from runward._agent.alarm import Alarm
from runward._agent.child import Child
from runward._agent.node import Node
from runward._agent.output import Output
from runward._agent.protocol import STACK_SIGNAL, Launch, Progress
from runward._agent.wire import frame
from runward._core.events import FromGroup, Tick
from runward._core.group import messages as m
from runward._core.group.lockstep import decode_row
from runward._core.group.machine import GroupMachine
from runward._core.instructions import StartGroup
from runward._core.placement import Grant
from runward._core.records import AttemptEnded
from runward._failures import stacks
from runward._failures.capture import write_failure
from runward._store import commits, files
from runward._store.folder import Folder
from runward._store.metrics import MetricsFile

PROGRESS_S = 0.25
DUMP_WAIT_S = 1.5
"""How long a worker has to give its stack when asked, and then again when forced."""


class Group:
    def __init__(self, node: Node, folder: Folder, order: StartGroup, grant: Grant) -> None:
        self._node, self._folder, self._spec, self._grant = node, folder, order.spec, grant
        self._ranks = range(order.spec.resources.workers)
        self._machine = GroupMachine(order, grant.gpus, Random())
        self._children: list[Child] = []
        self._metrics = [MetricsFile(folder.metrics(rank)) for rank in self._ranks]
        self._events: deque[m.GroupEvent] = deque()
        self._busy = False
        self._alarm = Alarm(lambda: self.feed([Tick()]))
        self._progress = Alarm(self._show_progress)
        self._last_row = b""
        self._drafted: commits.Drafted | None = None

    @property
    def ended(self) -> bool:
        return self._machine.ended

    def start(self) -> None:
        for instruction in self._machine.start(time.monotonic()):
            self._perform(instruction)
        self.feed([])

    def feed(self, events: Iterable[m.GroupEvent]) -> None:
        """Events that arise while others are handled wait their turn."""
        self._events.extend(events)
        if self._busy:
            return
        self._busy, now = True, time.monotonic()
        while self._events:
            for instruction in self._machine.handle(self._events.popleft(), now):
                self._perform(instruction)
                now = time.monotonic()
        self._busy = False
        if self.ended:
            self._alarm.cancel()
            self._progress.cancel()
        else:
            self._alarm.ring_within(self._machine.deadline - now)

    def dump_stacks(self, then: Callable[[str], None]) -> None:
        children, loop = self._children, asyncio.get_running_loop()
        for child in children:
            child.ask_for_stack()

        def collect(until: float, forced: bool) -> None:
            silent = [child for child in children if child.owes_stack]
            if silent and loop.time() < until:
                loop.call_later(0.02, collect, until, forced)
            elif silent and not forced:
                for child in silent:
                    child.signal(STACK_SIGNAL)
                collect(loop.time() + DUMP_WAIT_S, True)
            else:
                dumps = {rank: c.dump.decode(errors="replace") for rank, c in enumerate(children)}
                then(stacks.compare(dumps))

        loop.call_soon(collect, loop.time() + DUMP_WAIT_S, False)

    def _hear(self, rank: int, events: list[m.GroupEvent]) -> None:
        if rows := [event.row for event in events if isinstance(event, m.Report)]:
            self._node.check_lease()
            try:
                self._metrics[rank].write(b"".join(rows))
            except OSError as error:
                events = [m.WriteFailed(write_failure("metrics", error)), *events]
            if rank == 0:
                self._last_row = rows[-1]
                self._progress.ring_within(PROGRESS_S)
        self.feed(events)

    def _show_progress(self) -> None:
        self._node.tell(self._folder, Progress(decode_row(self._last_row)))

    def _perform(self, instruction: m.GroupInstruction) -> None:
        match instruction:
            case m.Reply(ranks, answer):
                data = frame(answer)
                for rank in ranks:
                    self._children[rank].channel.send_frame(data)
            case m.Draft(order):
                with suppress(OSError):  # The commit will try again, and tell.
                    self._drafted = commits.draft(self._folder, order)
            case m.Commit():
                self._events.appendleft(self._commit(instruction))
            case FromGroup(_, news):
                if isinstance(news, AttemptEnded):
                    self._close_attempt()
                self._node.tell(self._folder, instruction)
            case m.SpawnWorkers():
                self._spawn(instruction)
            case m.StopWorkers(grace_s):
                for child in self._children:
                    child.stop(grace_s)
            case m.SignalWorkers(name):
                for child in self._children:
                    child.signal(signal.Signals[name])
            case m.DumpStacks(attempt):
                self.dump_stacks(lambda text: self.feed([m.StacksDumped(attempt, text)]))
            case _:
                assert_never(instruction)

    def _commit(self, order: m.Commit) -> m.Committed | m.WriteFailed:
        self._node.check_lease()
        try:
            if self._drafted is None or self._drafted.order is not order:
                self._drafted = commits.draft(self._folder, order)
            return commits.commit(self._folder, self._drafted)
        except OSError as error:
            return m.WriteFailed(write_failure("a checkpoint", error))

    def _spawn(self, order: m.SpawnWorkers) -> None:
        folder, grant = self._folder, self._grant
        shared = environment.group_environment(self._spec, grant, folder.name, order.attempt)
        show = partial(self._node.tell, folder)
        self._children = []
        for rank in self._ranks:
            launch = Launch(
                str(folder.root),
                folder.run,
                self._spec,
                shared | environment.rank_environment(rank),
                order.latest,
                rank=rank,
                attempt=order.attempt,
                device=environment.device_of(rank, grant),
            )
            output = Output(folder.rank_log(rank), f"attempt {order.attempt}", f"rank {rank}", show)
            self._children.append(Child(launch, output, partial(self._hear, rank)))
            self._children[rank].start(self._node.servers, grant.threads)

    def _close_attempt(self) -> None:
        self._node.check_lease()
        self._children = []
        files.remove_tree(self._folder.staging)
        for metrics in self._metrics:
            with suppress(OSError):
                metrics.close()
