"""The local backend: one agent, and this machine's cores and GPUs shared among the runs."""

import asyncio
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from functools import cached_property

from runward._backends.agent_process import AgentProcess
from runward._backends.base import AllocationError, Backend, NodeEvent, NodeRequest, Nodes
from runward._core.pool.messages import Gone
from runward._core.pool.placement import Node
from runward._core.pool.policy import PoolPolicy
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._os import hardware
from runward._protocol.controller import AgentConfig, ToAgent


class LocalBackend(Backend):
    """Has one allocation, which is this machine."""

    is_local = True
    policy = PoolPolicy(is_fixed=True, is_shared=True, max_allocations=1, linger_s=math.inf)

    @asynccontextmanager
    async def acquire(self, request: NodeRequest) -> AsyncIterator[Nodes]:
        lease, cores = self._lease, self._training.backend.get("cpus") or hardware.cores()
        config = AgentConfig(str(lease.folder.root), str(lease.fence), cpus=cores, gpus=self._gpus)
        with closing(
            LocalAgent(config, lease.holder.token, [Node(cores, len(self._gpus))])
        ) as nodes:
            yield nodes

    @cached_property
    def _gpus(self) -> tuple[str, ...]:
        """Listing them can take seconds, so it is left out if no workload can ask for one."""
        spec = self._training
        needs = [spec.resources, *([spec.validation.resources] if spec.validation else [])]
        is_wanted = self._has_many_groups or any(need.gpus for need in needs)
        return tuple(hardware.gpus()[: spec.backend.get("gpus")]) if is_wanted else ()


class LocalAgent(Nodes):
    """A lead agent that is a child of this process, and is reached by a socket."""

    def __init__(self, config: AgentConfig, token: str, sizes: Sequence[Node] = ()) -> None:
        self.sizes, self._is_closed = sizes, False
        self._events: asyncio.Queue[Sequence[NodeEvent]] = asyncio.Queue()
        try:
            self._process = AgentProcess(config, token, self._events.put_nowait, self._end)
        except OSError as error:
            message = f"the agent could not start: {error}"
            raise AllocationError(Fault(Kind.LOST, Exit.WORKER_LOST, message)) from None

    def send(self, message: ToAgent) -> None:
        self._process.channel.send(message)

    async def events(self) -> AsyncIterator[Sequence[NodeEvent]]:
        while not (self._is_closed and self._events.empty()):
            yield await self._events.get()

    def release(self) -> None:
        self.close()

    def cancel(self) -> None:
        self._process.kill()
        self.close()

    def close(self) -> None:
        if not self._is_closed:
            self._process.close()
            self._end(None)

    def _end(self, fault: Fault | None) -> None:
        self._is_closed = True
        self._events.put_nowait([Gone(fault)])
