"""Allocations as placement groups. Ray's calls block, so they are made on threads."""

import asyncio
import io
import os
import tarfile
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from typing import Any

import msgspec

from runward._agent.handshake import new_secret
from runward._agent.node import open_sink
from runward._backends.base import AllocationError, Backend, NodeEvent, NodeRequest, Nodes
from runward._backends.ray import session
from runward._backends.ray.reservation import (
    PLACEMENT_LOST,
    STOP_WAIT_S,
    UNEXPLAINED_WAIT_S,
    Reservation,
    fault_of,
)
from runward._core.events import Awaiting
from runward._core.pool import messages as m
from runward._core.pool.policy import PoolPolicy
from runward._model.faults import Fault
from runward._model.spec import TrainSpec
from runward._os.threads import DaemonThread, in_thread, on_loop
from runward._protocol.controller import AgentConfig, AgentMessage, FromAgent, ToAgent, Written
from runward._protocol.framing import Parser, frame
from runward._store import files
from runward._store.code.frozen.copies import USES
from runward._store.folder import Folder
from runward._store.journal.lease import Lease

LINGER_S = 2.0
_FROM_AGENT = msgspec.msgpack.Decoder(FromAgent)
_FOR_STORAGE = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL"),
    *("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_EC2_METADATA_DISABLED", "AWS_MAX_ATTEMPTS"),
    *("AWS_RETRY_MODE", "AWS_REQUEST_CHECKSUM_CALCULATION", "AWS_RESPONSE_CHECKSUM_VALIDATION"),
    "FSSPEC_",
)
"""The storage variables that agents get. Files and profiles would mean nothing on a node."""


class RayBackend(Backend):
    """Gets each allocation as a placement group of a Ray cluster."""

    def __init__(self, lease: Lease, training: TrainSpec) -> None:
        super().__init__(lease, training)
        self._per_node: int | None = training.backend.get("workers_per_node")
        relays = training.storage_url is not None
        self._config = AgentConfig(
            str(lease.folder.root), "" if relays else str(lease.fence), relays, secret=new_secret()
        )
        passed = ("RUNWARD_", "OMP_NUM_THREADS", *(_FOR_STORAGE if relays else ()))
        self._env = {name: value for name, value in os.environ.items() if name.startswith(passed)}
        self.policy = PoolPolicy(
            is_shared=self._has_many_groups,
            colocates_validations=self._has_many_groups,
            grows_slowly=True,
            linger_s=LINGER_S,
            per_node=self._per_node,
        )
        self._lock, self._hush = threading.Lock(), ExitStack()
        self._joined: tuple[Any, Any] | None = None

    @classmethod
    def controller_environment(cls) -> dict[str, str]:
        return session.for_new_controller()

    @asynccontextmanager
    async def acquire(self, request: NodeRequest) -> AsyncIterator[Nodes]:
        def say(reason: str) -> None:
            request.report(Awaiting(reason))

        slow = asyncio.get_running_loop().call_later(
            UNEXPLAINED_WAIT_S, say, "waiting for Ray to answer"
        )
        try:
            ray, code = await in_thread(self._join)
        except Exception as error:
            raise AllocationError(fault_of(error)) from None
        finally:
            slow.cancel()
        nodes = RayNodes(Reservation(ray, request.need, self._per_node), self._lease.folder)
        try:
            try:
                nodes.cluster_size = await nodes.thread.run(
                    nodes.reservation.request, request.avoid, request.exclude
                )
                request.report(m.Accepted())
                await nodes.thread.run(nodes.reservation.wait, on_loop(say))
                await nodes.thread.run(
                    nodes.reservation.start_agents, self._config, code, self._env
                )
            except Exception as error:
                raise AllocationError(await nodes.close(error)) from None
            yield nodes
        finally:
            await nodes.close()

    def close(self) -> None:
        self._hush.close()

    def _join(self) -> tuple[Any, Any]:
        """The `ray` module, and what stands for the run's code in a call to an actor."""
        with self._lock:
            if self._joined is None:
                self._hush.enter_context(session.hushed())
                ray = session.join(self._training.backend.get("address"))
                self._joined = ray, ray.put(self._archive()) if self._config.relays else b""
            return self._joined

    def _archive(self) -> bytes:
        data = io.BytesIO()
        with tarfile.open(fileobj=data, mode="w") as archive:
            code, needed = self._lease.folder.code, {*self._lease.tree.root.spec.code_files, USES}
            for name in filter(needed.__contains__, files.names_in(code)):
                archive.add(code / name, name)
        return data.getvalue()


class RayNodes(Nodes):
    """A placement group's agents, reached through the actor on the first node."""

    def __init__(self, reservation: Reservation, folder: Folder) -> None:
        self.reservation, self._folder = reservation, folder
        self.thread = DaemonThread()
        self._sender = DaemonThread()  # An actor with threads may take calls in any order.
        self._fault: Fault | None = None

    def send(self, message: ToAgent) -> None:
        self._sender.submit(self.reservation.send, frame(message))

    async def events(self) -> AsyncIterator[Sequence[NodeEvent]]:
        parser, received, error = Parser(_FROM_AGENT), self.reservation.receive(), None
        while True:
            try:
                if (data := await self.thread.run(next, received, None)) is None:
                    break
            except Exception as raised:
                error = raised
                break
            yield [item for item in parser.feed(data) if not self._write(item.message)]
        was_released = self.reservation.released.is_set()
        fault = await self.close(error)
        yield [m.Gone(None if was_released else fault)]

    def release(self) -> None:
        self.reservation.released.set()
        self._sender.submit(self.reservation.hang_up)

    def cancel(self) -> None:
        self.release()

    async def close(self, error: Exception | None = None) -> Fault:
        """Give the placement group back. Returns what ended it, if that wasn't a release."""
        if self._fault is None:
            self._fault = PLACEMENT_LOST
            self.release()
            with self._sender, self.thread, suppress(TimeoutError):
                closed = asyncio.shield(self.thread.run(self.reservation.close, error))
                self._fault = await asyncio.wait_for(closed, 3 * STOP_WAIT_S)
        return self._fault

    def _write(self, message: AgentMessage) -> bool:
        """Write a log or metrics for a node that doesn't see the run's folder, if this is one."""
        if not isinstance(message, Written):
            return False
        path = self._folder.root / message.path
        try:
            if message.opens:
                with closing(open_sink(path, message.heading, self._folder.root)) as sink:
                    sink.write(message.data)
            else:
                files.append(path, message.data)
        except OSError:
            if message.heading is None:  # Training goes on without a log, but not without metrics.
                raise
        return True
