"""Spawning an agent's process. This imports little, so that it can be done early."""

import os
import signal
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from runward._os import processes

WaitingAgent = tuple[subprocess.Popen[bytes], socket.socket]
"""An agent that waits for its config on its standard input, and the socket to it."""

early_agents: dict[str, WaitingAgent] = {}
"""By token, the local agents that no controller has taken yet."""


def spawn_agent(
    token: str, env: Mapping[str, str], output: int, fds: Sequence[int] = ()
) -> WaitingAgent:
    """The agent gets a session of its own, so that a Ctrl-C reaches the controller alone."""
    terminal = {processes.TERMINAL_VARIABLE: processes.foreground_terminal()}
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            processes.python_command("runward._agent.main", theirs.fileno()),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=[theirs.fileno(), *fds],
            env={**env, **terminal, processes.TOKEN_VARIABLE: token},
            start_new_session=True,
        )
    return process, ours


@contextmanager
def early_agent() -> Iterator[str]:
    """Let a local agent load while its controller does. Yields the token for that controller."""
    token = os.urandom(8).hex()
    with suppress(OSError):  # The backend will try again, and report the error.
        early_agents[token] = spawn_agent(token, os.environ, subprocess.PIPE)
    try:
        yield token
    finally:
        if unused := early_agents.pop(token, None):
            with unused[0] as process, unused[1]:
                processes.send_signal([-process.pid], signal.SIGKILL)
