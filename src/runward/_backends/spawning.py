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

_early_agents: dict[str, tuple[WaitingAgent, dict[str, str]]] = {}
"""By token, the local agents that no controller has taken yet, with their environments."""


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
        _early_agents[token] = spawn_agent(token, os.environ, subprocess.PIPE), dict(os.environ)
    try:
        yield token
    finally:
        if unused := _early_agents.pop(token, None):
            _discard(unused[0])


def take_early_agent(token: str, env: Mapping[str, str]) -> WaitingAgent | None:
    """None too if a variable has changed since it was spawned, which its workers would miss."""
    agent, spawned_with = _early_agents.pop(token, (None, {}))
    if agent and spawned_with != dict(env):
        _discard(agent)
        return None
    return agent


def _discard(agent: WaitingAgent) -> None:
    with agent[0] as process, agent[1]:
        processes.send_signal([-process.pid], signal.SIGKILL)
