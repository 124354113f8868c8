"""The actor that a Ray node gets. It only starts an agent, and carries its messages."""

import io
import os
import signal
import socket
import subprocess
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from runward import __version__
from runward._backends.agent_process import loss_of, reap, start_agent
from runward._model.errors import RunwardError
from runward._model.faults import Fault
from runward._os.processes import kill_marked, send_signal
from runward._os.suspension import Watchdog
from runward._protocol.controller import Address, AgentConfig
from runward._store import files
from runward._store.folder import Folder, is_run

MAX_RECEIVE_BYTES = 4 * 1024 * 1024


class AgentActor:
    """Starts a node's agent as a child process, and passes bytes to and from it."""

    def __init__(self, token: str) -> None:
        """`token` marks the processes that it starts."""
        self._token = token
        self._listener: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._scratch: Path | None = None

    def pid(self) -> int:
        return os.getpid()

    def listen(self, host: str) -> Address:
        self._listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
        return Address(host, self._listener.getsockname()[1])

    def start(
        self, version: str, config: AgentConfig, code: bytes, env: dict[str, str]
    ) -> str | None:
        """Returns why it could not. If several actors raised, Ray would print their errors."""
        try:
            self._start(version, config, code, env)
        except (RunwardError, OSError) as error:
            return str(error)
        return None

    def _start(self, version: str, config: AgentConfig, code: bytes, env: dict[str, str]) -> None:
        """`code` is an archive of the run's code folder, for an agent that relays."""
        if version != __version__:
            raise RunwardError(f"{config.name} has runward {__version__}, and this is {version}")
        if config.relays:
            self._scratch = _scratch_of(self._token)
            self._scratch.mkdir(0o700)
            root = self._scratch / Path(config.root).name
            with tarfile.open(fileobj=io.BytesIO(code)) as archive:
                archive.extractall(Folder(root).code, filter="fully_trusted")
            config = replace(config, root=str(root))
        elif not is_run(Path(config.root)):
            raise RunwardError(
                f"the Ray node {config.name} doesn't see the run's folder, {config.root}. "
                "Give storage_path a shared folder, or a URL such as s3://bucket/runs"
            )
        if self._listener:
            config = replace(config, listener_fd=self._listener.fileno())
        own = dict(os.environ)
        if "OMP_NUM_THREADS" not in _stated_variables():
            own.pop("OMP_NUM_THREADS", None)  # Ray has set it for this actor, which needs no CPU.
        self._name, config = config.name, replace(config, actor_pid=os.getpid())
        self._printed = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as we do.
        output = self._printed.fileno()
        self._process, self._link = start_agent(config, self._token, own | env, output)
        Watchdog(self._process.pid).start()
        if self._listener:
            self._listener.close()

    def send(self, data: bytes) -> None:
        with suppress(OSError):
            self._link.sendall(data)

    def receive(self) -> bytes:
        """Waits for the agent to say something. Empty once it has ended."""
        with suppress(OSError):
            return self._link.recv(MAX_RECEIVE_BYTES)
        return b""

    def stop(self) -> Fault | None:
        """Returns once the agent is gone with all that it started, and tells if it had died."""
        if self._process is None:
            return None
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)
        returncode = reap(self._process, self._token)
        if self._scratch:  # An agent that was killed has left it.
            files.remove_tree(self._scratch)
        if not returncode:
            return None
        self._printed.seek(0)
        return loss_of(f"the agent on {self._name}", returncode, self._printed.read())


def kill_actor(pid: int, token: str) -> None:
    """A task for the node of an actor that doesn't answer. `ray.kill` leaves a suspended one."""
    send_signal([pid], signal.SIGKILL)
    kill_marked(token)
    files.remove_tree(_scratch_of(token))


def _scratch_of(token: str) -> Path:
    return Path(tempfile.gettempdir(), f"runward-{token}")


def _stated_variables() -> dict[str, str]:
    import ray

    return dict(ray.get_runtime_context().runtime_env.get("env_vars") or {})
