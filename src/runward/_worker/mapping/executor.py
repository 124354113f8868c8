"""The child in which a map's tasks run, and the worker's handle on it."""

import faulthandler
import os
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import msgspec

from runward._core.task_queue import positions
from runward._model.data import Data
from runward._model.faults import Fault
from runward._model.spec import Function
from runward._model.tasks import Ranges, TaskResult
from runward._os import processes
from runward._os.oom import oom_kills
from runward._protocol.framing import Parser, frame
from runward._store.code.pickles import Call
from runward._store.tasks.items import Items
from runward._worker.exiting import exit_quickly
from runward._worker.mapping import calls
from runward._worker.rendezvous import reseed
from runward._worker.session import Session

EXIT_WAIT_S = 5.0


class Batch(Data, frozen=True):
    ranges: Ranges
    until: float
    """After this time, by the monotonic clock, no task but the first is begun."""


class Idle(Data, frozen=True, array_like=True, tag="Idle"):
    """The executor has loaded the code, or has ended a batch. With a fault, it could not load."""

    fault: Fault | None = None


Said = TaskResult | Idle
_SAID = msgspec.msgpack.Decoder(Said)
_BATCH = msgspec.msgpack.Decoder(Batch)


class Executor:
    """The user's code is loaded only after the fork, since it may start CUDA or threads."""

    def __init__(
        self, session: Session, items: Items, load: Callable[[str], Call], python: calls.RunPython
    ) -> None:
        self._session, self._items, self._load, self._python = session, items, load, python
        self._output, self._errors = calls.Capture(), calls.Capture()
        self._socket, theirs = socket.socketpair()
        self._parser, self._oom_kills = Parser(_SAID), oom_kills()
        self.returncode: int | None = None
        self._pid = os.fork() or self._become_executor(theirs)
        theirs.close()

    def give(self, batch: Batch) -> None:
        with suppress(OSError):
            self._socket.sendall(frame(batch))

    def listen(self, timeout_s: float) -> list[Said]:
        """All that it has said by now. `returncode` is set only once nothing more is to come."""
        said: list[Said] = []
        pid, status = os.waitpid(self._pid, os.WNOHANG)
        while select.select([self._socket], [], [], 0 if said or pid else max(0, timeout_s))[0]:
            with suppress(ConnectionError):
                if data := self._socket.recv(1 << 20):
                    said += self._parser.feed(data)
                    continue
            if not pid:
                time.sleep(0.005)  # It is on its way out.
            break
        self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return said

    def kill(self) -> None:
        """Tasks that have finished may have left programs running, so all below the worker go."""
        processes.send_signal(processes.with_descendants([os.getpid()])[1:], signal.SIGKILL)
        if self.returncode is None:
            os.waitpid(self._pid, 0)
        self._socket.close()

    def last_words(self) -> TaskResult:
        """What the task that it was in has printed and, if it died, the fault."""
        out, err, fault = self._output.take(), self._errors.take(), None
        if (code := self.returncode) is not None:
            is_oom = code == -signal.SIGKILL and oom_kills() > self._oom_kills
            fault = calls.fault_of_exit(code, err or out, out_of_memory=is_oom)
        return TaskResult(b"", out, err, "", fault)

    def close(self) -> None:
        """It exits as Python would, and so flushes what the user's code has left open."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        until = time.monotonic() + EXIT_WAIT_S
        while self.returncode is None and time.monotonic() < until:
            self.listen(0.05)

    def _become_executor(self, link: socket.socket) -> NoReturn:
        code = 1
        try:
            self._socket.close()
            reseed()
            code = self._serve(link)
        except BaseException:
            traceback.print_exc()
        exit_quickly(code)

    def _serve(self, link: socket.socket) -> int:
        try:
            perform = self._prepare()
        except BaseException as error:
            link.sendall(frame(Idle(calls.fault_of(error, self._session))))
            return 1
        parser, pid = Parser(_BATCH), os.getpid()
        link.sendall(frame(Idle()))
        while data := link.recv(1 << 20):
            for batch in parser.feed(data):
                for position in positions(batch.ranges):
                    result = self._perform(perform, position)
                    if os.getpid() != pid:  # A task's own fork has run off the end of the function.
                        return 0
                    link.sendall(frame(result))
                    if time.monotonic() >= batch.until:
                        break
                link.sendall(frame(Idle()))
        return 0

    def _prepare(self) -> Callable[[Any], TaskResult]:
        spec, output, errors = self._session.launch.spec, self._output, self._errors
        perform: Callable[[Any], TaskResult]
        if isinstance(spec.task, Function):
            call, errors = self._load(spec.task.code), output
            perform = calls.Caller(call.function, output, self._session)
        else:
            perform = partial(calls.run, spec, output=output, errors=errors, python=self._python)
        for stream, capture in ((sys.stdout, output), (sys.stderr, errors)):
            stream.flush()
            os.dup2(capture.fd, stream.fileno())
        faulthandler.enable(sys.stderr.fileno())
        return perform

    def _perform(self, perform: Callable[[Any], TaskResult], position: int) -> TaskResult:
        try:
            item = self._items[position]
        except Exception as error:
            return TaskResult(item=f"number {position}", fault=calls.fault_of(error, self._session))
        return perform(item)
