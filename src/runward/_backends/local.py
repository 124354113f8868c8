"""The local backend: one agent, and this machine's cores and GPUs shared among the runs."""

import asyncio
import math
from functools import cached_property, partial

from runward._backends.agent_process import AgentProcess
from runward._backends.base import Backend, Link, Owner
from runward._core.pool.placement import Node
from runward._core.pool.pool import Allocation, PoolPolicy
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.records import ROOT
from runward._model.spec import TrainSpec
from runward._os import hardware
from runward._protocol.controller import AgentConfig, ToAgent
from runward._store.journal.lease import Lease


class LocalBackend(Backend):
    terms = PoolPolicy(is_given=True, is_shared=True, limit=1, linger_s=math.inf)

    def __init__(self, lease: Lease) -> None:
        self._lease = lease

    def acquire(self, owner: Owner, allocation: Allocation, groups: int) -> Link:
        lease, cores = self._lease, hardware.cores()
        charter = AgentConfig(
            str(lease.folder.root), str(lease.successor), cpus=cores, gpus=self._gpus
        )
        allocation.is_up = True  # The agent finds its orders when it has loaded.
        owner.on_sized(allocation, [Node(cores, len(self._gpus))])
        return _LocalLink(owner, allocation, charter, lease.holder.token)

    @cached_property
    def _gpus(self) -> tuple[str, ...]:
        """Listing them can take seconds."""
        spec = self._lease.histories[ROOT].spec
        if isinstance(spec, TrainSpec):
            needs = [spec.resources, *([spec.validation.resources] if spec.validation else [])]
            if not any(need.gpus for need in needs):
                return ()
        return tuple(hardware.gpus())


class _LocalLink(Link):
    def __init__(
        self, owner: Owner, allocation: Allocation, charter: AgentConfig, token: str
    ) -> None:
        self._gone = partial(owner.on_gone, allocation)
        self._agent: AgentProcess | None = None
        try:
            hear = partial(owner.on_messages, allocation)
            self._agent = AgentProcess(charter, token, hear, self._gone)
        except OSError as error:
            fault = Fault(Kind.LOST, Exit.WORKER_LOST, f"the agent could not start: {error}")
            asyncio.get_running_loop().call_soon(self._gone, fault)

    def send(self, message: ToAgent) -> None:
        if self._agent is not None:
            self._agent.channel.send(message)

    def release(self) -> None:
        if self._agent is not None:
            self.close()
            self._gone(None)

    def kill(self) -> None:
        if self._agent is not None:
            self._agent.kill()
        self.release()

    def close(self) -> None:
        if self._agent is not None:
            self._agent.close()
            self._agent = None
