"""Starting and ending an agent on this machine."""

import os
import subprocess
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec

from runward._backends.spawning import WaitingAgent, spawn_agent, take_early_agent
from runward._failures.classify import signal_name
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._os import processes
from runward._os.reader import Reader
from runward._os.suspension import Watchdog
from runward._protocol.channel import Channel
from runward._protocol.controller import AgentConfig, FromAgent

EXIT_WAIT_S = 10.0
TAIL_BYTES = 8000
_FROM_AGENT = msgspec.msgpack.Decoder(FromAgent)


def start_agent(
    config: AgentConfig, token: str, env: Mapping[str, str], output: int
) -> WaitingAgent:
    fds = [config.listener_fd] if config.listener_fd else []
    process, ours = take_early_agent(token, env) or spawn_agent(token, env, output, fds)
    assert process.stdin is not None
    with suppress(BrokenPipeError), process.stdin as pipe:
        pipe.write(msgspec.msgpack.encode(config))
    return process, ours


def reap(process: subprocess.Popen[bytes], token: str) -> int:
    """Wait until an agent that was told to end is gone with its processes. Return its exit code."""
    overdue = threading.Timer(EXIT_WAIT_S, process.kill)  # `wait` with a timeout polls.
    overdue.start()
    returncode = process.wait()
    overdue.cancel()
    if returncode:
        processes.kill_marked(token)
    return returncode


def loss_of(agent: str, returncode: int, printed: bytes) -> Fault:
    """Return the fault for an agent that ended unasked."""
    how = f"exited with code {returncode}"
    if returncode < 0:
        how, printed = f"was killed by {signal_name(-returncode)}", b""
    output = printed[-TAIL_BYTES:].decode(errors="replace").strip()
    code = returncode if returncode >= 0 else None
    return Fault(Kind.LOST, Exit.WORKER_LOST, f"{agent} {how}", exit_code=code, output=output)


class AgentProcess:
    """The controller's handle on an agent that runs on the same machine."""

    def __init__(
        self,
        config: AgentConfig,
        token: str,
        on_messages: Callable[[list[FromAgent]], None],
        on_lost: Callable[[Fault], None],
    ) -> None:
        self._token, self._on_lost = token, on_lost
        self._printed = b""
        self._process, link = start_agent(config, token, os.environ, subprocess.PIPE)
        self._watchdog = Watchdog(self._process.pid).start()
        self.channel = Channel(link, _FROM_AGENT, on_messages, self._lose)
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            self._output = Reader(os.dup(pipe.fileno()), self._keep_tail)

    def close(self) -> int:
        self.channel.close()
        returncode = reap(self._process, self._token)
        self._watchdog.close()
        self._output.drain()
        self._output.close()
        return returncode

    def kill(self) -> None:
        """Kill the agent. A later `close` ends the processes that it started."""
        self._process.kill()

    def _keep_tail(self, data: bytes) -> None:
        self._printed = (self._printed + data)[-TAIL_BYTES:]

    def _lose(self) -> None:
        returncode = self.close()
        self._on_lost(loss_of("the agent", returncode, self._printed))
