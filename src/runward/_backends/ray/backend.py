"""Allocations as placement groups. Ray's calls block, so each allocation has a thread."""

import asyncio
import io
import math
import os
import queue
import tarfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import msgspec

from runward._backends.base import Backend, Link, Owner
from runward._backends.ray import session
from runward._backends.ray.reservation import STOP_WAIT_S, UNEXPLAINED_WAIT_S, Reservation
from runward._core.pool.pool import Allocation, PoolPolicy
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.records import ROOT
from runward._model.spec import RaySpec, SweepSpec, training_of
from runward._protocol.controller import AgentConfig, FromAgent, ToAgent
from runward._protocol.framing import Parser, frame
from runward._store.journal.lease import Lease
from runward._values.words import one_line

LINGER_S = 2.0
_FROM_AGENT = msgspec.msgpack.Decoder(FromAgent)
_FOR_STORAGE = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL"),
    *("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_EC2_METADATA_DISABLED", "AWS_MAX_ATTEMPTS"),
    *("AWS_RETRY_MODE", "AWS_REQUEST_CHECKSUM_CALCULATION", "AWS_RESPONSE_CHECKSUM_VALIDATION"),
    "FSSPEC_",
)
"""Those that name a file or a profile would mean nothing on another node."""


class RayBackend(Backend):
    def __init__(self, lease: Lease, settings: RaySpec) -> None:
        spec = lease.histories[ROOT].spec
        self.settings, self._folder = settings, lease.folder
        relays = training_of(spec).storage_url is not None
        self.charter = AgentConfig(str(lease.folder.root), str(lease.successor), relays)
        passed = ("RUNWARD_", "OMP_NUM_THREADS", *(_FOR_STORAGE if relays else ()))
        self.env = {name: value for name, value in os.environ.items() if name.startswith(passed)}
        self.terms = PoolPolicy(
            is_shared=isinstance(spec, SweepSpec),
            has_guests=isinstance(spec, SweepSpec),
            grows_slowly=True,
            linger_s=LINGER_S,
            per_node=settings.workers_per_node,
        )
        self._lock, self._hush = threading.Lock(), ExitStack()
        self._joined: tuple[Any, Any] | None = None

    def acquire(self, owner: Owner, allocation: Allocation, groups: int) -> Link:
        return _RayLink(self, owner, allocation)

    def close(self) -> None:
        self._hush.close()

    def join(self) -> tuple[Any, Any]:
        """The `ray` module, and what stands for the run's code in a call to an actor."""
        with self._lock:
            if self._joined is None:
                self._hush.enter_context(session.hushed())
                ray = session.join(self.settings.address)
                self._joined = ray, ray.put(self._archive()) if self.charter.relays else b""
            return self._joined

    def _archive(self) -> bytes:
        data = io.BytesIO()
        with tarfile.open(fileobj=data, mode="w") as archive:
            if self._folder.code.is_dir():
                archive.add(self._folder.code, ".")
        return data.getvalue()


class _RayLink(Link):
    def __init__(self, backend: RayBackend, owner: Owner, allocation: Allocation) -> None:
        self._backend, self._owner, self._allocation = backend, owner, allocation
        self._loop = asyncio.get_running_loop()
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._live, name="runward-ray", daemon=True)
        self._thread.start()

    def send(self, message: ToAgent) -> None:
        self._outbox.put(frame(message))

    def release(self) -> None:
        self._released.set()
        self._outbox.put(None)

    def kill(self) -> None:
        self.release()

    def close(self) -> None:
        self.release()
        self._thread.join(STOP_WAIT_S)

    def _tell(self, hook: Callable[..., None], *arguments: object) -> None:
        with suppress(RuntimeError):  # The controller has left.
            self._loop.call_soon_threadsafe(hook, self._allocation, *arguments)

    def _live(self) -> None:
        try:
            joined = self._join()
            fault = self._serve(*joined) if joined else None
        except OSError as error:
            message = f"can't reach Ray: {one_line(str(error), 400)}"
            fault = Fault(Kind.LOST, Exit.WORKER_LOST, message)
        except Exception as error:
            message = f"can't use Ray: {one_line(str(error), 400) or type(error).__name__}"
            fault = Fault(Kind.REFUSED, Exit.LAUNCH_FAILED, message)
        self._outbox.put(None)
        self._tell(self._owner.on_gone, fault)

    def _join(self) -> tuple[Any, Any] | None:
        """None if it is released first: `ray.init` can take minutes to give up."""
        outcome: Future[tuple[Any, Any]] = Future()

        def join() -> None:
            try:
                outcome.set_result(self._backend.join())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=join, name="runward-ray-join", daemon=True).start()
        slow_at = time.monotonic() + UNEXPLAINED_WAIT_S
        while not wait([outcome], 0.25).done:
            if self._released.is_set():
                return None
            if time.monotonic() >= slow_at:
                slow_at = math.inf
                self._tell(self._owner.on_waiting, "waiting for Ray to answer")
        return outcome.result()

    def _serve(self, ray: Any, code: Any) -> Fault | None:
        backend, owner = self._backend, self._owner
        need, per_node = self._allocation.need, backend.settings.workers_per_node
        with Reservation(ray, need, per_node, self._released) as nodes:
            self._tell(owner.on_asked)
            if nodes.wait(partial(self._tell, owner.on_waiting)):
                nodes.staff(backend.charter, code, backend.env)
                threading.Thread(target=self._send_all, args=[nodes], daemon=True).start()
                parser = Parser(_FROM_AGENT)
                for data in nodes.receive():
                    self._tell(owner.on_messages, parser.feed(data))
        return None if self._released.is_set() else nodes.fault

    def _send_all(self, nodes: Reservation) -> None:
        """One call at a time, since an actor with threads may take calls in any order."""
        while (data := self._outbox.get()) is not None:
            nodes.send(data)
        nodes.hang_up()
