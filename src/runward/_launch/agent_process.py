"""An agent on this machine, as its controller sees it."""

import os
import socket
import subprocess
import threading
from collections.abc import Callable

import msgspec

from runward._agent import processes
from runward._agent.channel import Channel, Reader
from runward._agent.protocol import FromAgent
from runward._core.exit_codes import Exit
from runward._core.faults import Fault, Kind
from runward._store.lease import Lease

EXIT_WAIT_S = 10.0
_FROM_AGENT = msgspec.msgpack.Decoder(FromAgent)


class AgentProcess:
    """It has a session of its own, so that a Ctrl-C reaches the controller alone."""

    def __init__(
        self,
        lease: Lease,
        on_messages: Callable[[list[FromAgent]], None],
        on_lost: Callable[[Fault], None],
    ) -> None:
        self._token, self._on_lost = lease.holder.token, on_lost
        self._printed = b""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            arguments = (theirs.fileno(), lease.folder.root, lease.successor)
            self._process = subprocess.Popen(
                processes.python_command("runward._agent.main", *arguments),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=os.environ | {processes.TOKEN_VARIABLE: self._token},
                start_new_session=True,
            )
            self.channel = Channel(ours, _FROM_AGENT, on_messages, self._lose)
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            self._output = Reader(os.dup(pipe.fileno()), self._keep_tail)

    def close(self) -> int:
        """Returns its exit code once it is gone, with all that it started."""
        self.channel.close()
        overdue = threading.Timer(EXIT_WAIT_S, self._process.kill)  # `wait` with a timeout polls.
        overdue.start()
        returncode = self._process.wait()
        overdue.cancel()
        if returncode:
            processes.kill_marked(self._token)
        self._output.drain()
        self._output.close()
        return returncode

    def _keep_tail(self, data: bytes) -> None:
        self._printed = (self._printed + data)[-8000:]

    def _lose(self) -> None:
        code = self.close()
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        output = self._printed.decode(errors="replace").strip() if code > 0 else ""
        self._on_lost(Fault(Kind.LOST, Exit.WORKER_LOST, f"the agent {how}", output=output))
