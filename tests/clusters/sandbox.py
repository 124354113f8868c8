"""A machine within the machine: its own network, processes, mounts, host name and ordinary user.

Everything inside descends from one process that waits for the end of a pipe. When the pipe closes,
because we are done or because we were killed, the kernel ends the lot.
"""

import os
import re
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, ClassVar, Self

import psutil

from support import eventually
from tests.trackers.offline import OFFLINE

USER = "ada"
UID = 61_000
PRIVATE = f"/tmp/runward-{UID}"
"""Each sandbox has its own: the SSH sockets here would lead from one into another."""
PROJECT = Path(__file__).resolve().parents[2]
PATH = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"

# Left to themselves, Ray and the AWS clients ask cloud metadata services where they are, and Ray
# finds its own address by way of a public one.
_STAY_HOME = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this means 127.0.0.1.
    "RAY_TMPDIR": "/run",  # Its sockets in /tmp would lead from one sandbox into another.
    "RAY_worker_niceness": "0",  # Or other tests would starve Ray's workers.
}

# With SIGCHLD ignored, the kernel reaps the orphans that a namespace's first process inherits.
_INIT = "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); input()"
_ABSENT = str(Path(__file__).with_name("absent"))
_NAMESPACES = ("--net", "--pid", "--mount", "--uts", "--ipc")


class Unavailable(Exception):
    """This machine can't run the cluster. The message says what it lacks."""


class Process(subprocess.Popen[str]):
    """A command in a sandbox. Signals reach the command, although `pid` is nsenter's."""

    def send_signal(self, sig: int) -> None:
        def delivered() -> bool:
            with suppress(psutil.NoSuchProcess):
                for command in psutil.Process(self.pid).children():
                    command.send_signal(sig)
                    return True
            return self.poll() is not None

        if self.poll() is not None:
            return
        eventually(delivered, "the command to start")
        # nsenter stops itself when its command stops, and has to be woken with it.
        if sig == signal.SIGSTOP:
            eventually(lambda: psutil.Process(self.pid).status() == psutil.STATUS_STOPPED, "a stop")
        else:
            super().send_signal(signal.SIGCONT)


class Sandbox:
    """Use it in a `with` statement. Subclasses start their daemons in `_boot`."""

    programs: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        self.env = {"PATH": PATH, "PYTHONPATH": str(PROJECT / "src"), "LANG": "C.UTF-8"}
        self.env |= _STAY_HOME | OFFLINE
        self.daemons: dict[str, Process] = {}
        self._daemon_argv: dict[str, tuple[str | Path, ...]] = {}
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        if sys.platform != "linux" or os.geteuid() != 0:
            raise Unavailable("needs root on Linux, to make namespaces")
        require("unshare", "nsenter", "ip", *self.programs)
        if _ABSENT not in os.environ["PATH"]:  # A reader asks after a job that is to take over.
            os.environ["PATH"] = f"{_ABSENT}:{os.environ['PATH']}"
        with ExitStack() as undo:
            undo.push(self._cleanup)
            self.root = Path(tempfile.mkdtemp(prefix="cluster-"))
            self._cleanup.callback(shutil.rmtree, self.root)
            self.root.chmod(0o755)
            self.home = self.root / "home"
            self._prepare()
            self._isolate()
            self._add_user()
            self._confine_ray()
            self._share([Path(sys.base_prefix), Path(sys.prefix), PROJECT])
            self._boot()
            undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def folder(self, parent: Path | None = None) -> Path:
        """A new folder of the user's, with the same path inside and out, unlike `tmp_path`."""
        path = Path(tempfile.mkdtemp(dir=parent or self.home))
        os.chown(path, UID, UID)
        return path

    def popen(
        self,
        *argv: str | Path,
        root: bool = False,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        **options: Any,
    ) -> Process:
        """Start a command inside, as the ordinary user unless `root`. `env` adds variables."""
        name, uid = ("root", 0) if root else (USER, UID)
        enter = ["nsenter", f"--target={self._init}", *_NAMESPACES, f"-S{uid}", f"-G{uid}"]
        identity = {"USER": name, "LOGNAME": name, "HOME": str(self.root if root else self.home)}
        return Process(
            [*enter, "env", f"--chdir={cwd or identity['HOME']}", *argv],
            env={**self.env, **identity, **(env or {})},
            **{"stdin": subprocess.DEVNULL, "text": True, **options},
        )

    def run(
        self, *argv: str | Path, timeout_s: float = 120.0, **options: Any
    ) -> subprocess.CompletedProcess[str]:
        """Run a command inside to its end, and capture its output. Takes `popen`'s options."""
        with self.popen(*argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as child:
            try:
                stdout, stderr = child.communicate(timeout=timeout_s)
            finally:
                child.kill()
        return subprocess.CompletedProcess(argv, child.returncode, stdout, stderr)

    def admin(self, script: str) -> str:
        """Run shell lines as root. They must succeed."""
        done = self.run("sh", "-ec", script, root=True)
        if done.returncode:
            raise RuntimeError(f"{script}\nexited {done.returncode}: {done.stdout}{done.stderr}")
        return done.stdout

    def start(self, name: str, *argv: str | Path) -> None:
        """Start a daemon, logging to NAME.log. With no `argv`, start it as it was before."""
        argv = self._daemon_argv[name] = argv or self._daemon_argv[name]
        with (self.root / f"{name}.log").open("a") as log:
            self.daemons[name] = self.popen(*argv, root=True, stdout=log, stderr=log)

    def stop(self, name: str) -> None:
        self.daemons[name].terminate()
        self.daemons[name].wait(60)

    def await_daemon(self, name: str, ready: Callable[[], object]) -> None:
        def settled() -> object:
            if self.daemons[name].poll() is not None:
                raise RuntimeError(f"{name} exited:\n{(self.root / f'{name}.log').read_text()}")
            return ready()

        eventually(settled, f"{name} to be ready")

    def listens(self, port: int) -> bool:
        # gRPC listens on 127.0.0.1 with an IPv6 socket.
        tables = Path(f"/proc/{self._init}/net").glob("tcp*")
        return any(re.search(f":{port:04X} 0+:0000 0A ", table.read_text()) for table in tables)

    def _prepare(self) -> None:
        """Make what can be removed only after every process inside has gone."""

    def _boot(self) -> None:
        """Start the daemons, and wait until they are ready."""

    def _isolate(self) -> None:
        unshare = ["unshare", *_NAMESPACES, "--mount-proc", "--kill-child"]
        holder = subprocess.Popen(
            [*unshare, sys.executable, "-IS", "-c", _INIT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env={"PATH": PATH},  # With a test's mark, it would be ended with that test.
            start_new_session=True,
        )
        self._cleanup.callback(self._end, holder)
        assert holder.stdout
        assert holder.stderr
        if not holder.stdout.readline():
            raise Unavailable(f"can't make namespaces: {holder.stderr.read().strip()}")
        self._init = psutil.Process(holder.pid).children()[0].pid
        # glibc's AI_ADDRCONFIG look-ups find no IPv4 while 127.0.0.1 is the only address.
        self.admin("""
            ip link set lo up
            ip address add 127.0.0.2/8 dev lo
            hostname localhost
            mount -t tmpfs -o mode=755 tmpfs /run
        """)

    def _end(self, holder: subprocess.Popen[str]) -> None:
        # A namespace outlasts its last zombie, and a stopped nsenter reaps none.
        for child in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):
                if child.status() == psutil.STATUS_STOPPED and self._is_ours(child):
                    child.resume()
        holder.communicate(timeout=60)
        for daemon in self.daemons.values():
            daemon.wait(60)

    def _is_ours(self, process: psutil.Process) -> bool:
        return f"--target={self._init}" in process.cmdline()

    def _add_user(self) -> None:
        """Root is exempt from schedulers' rules, and `nobody` can't log in."""
        self.home.mkdir()
        os.chown(self.home, UID, UID)
        entries = {
            "passwd": f"{USER}:*:{UID}:{UID}::{self.home}:/bin/sh",
            "group": f"{USER}::{UID}:",
        }
        for name, entry in entries.items():
            (self.root / name).write_text(f"{Path('/etc', name).read_text()}{entry}\n")
            self.admin(f"mount --bind {self.root / name} /etc/{name}")
        self.admin(f"mkdir -p {PRIVATE}; mount -t tmpfs -o uid={UID},mode=700 tmpfs {PRIVATE}")

    def _confine_ray(self) -> None:
        """Only a file in HOME that names the provider stops Ray's metadata requests."""
        for home in (self.home, self.root):
            (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        self.admin(f"chmod 644 {self.home}/ray_bootstrap_config.yaml; install -d -o {UID} /run/ray")

    def _share(self, paths: Iterable[Path]) -> None:
        """Let the user reach Python and the project, even below a closed folder such as /root.

        Inside the sandbox only, that folder is replaced by one with just these paths, read-only.
        """
        below: dict[Path, list[Path]] = {}
        for path in sorted({path.resolve() for path in paths}):
            if closed := [up for up in path.parents if not up.stat().st_mode & stat.S_IXOTH]:
                below.setdefault(closed[-1], []).append(path)
        for index, (folder, wanted) in enumerate(below.items()):
            view = Path(f"/run/view{index}")
            for path in wanted:
                source, target = (
                    shlex.quote(str(p)) for p in (path, view / path.relative_to(folder))
                )
                self.admin(f"umask 022; mkdir -p {target}; mount --bind -o ro {source} {target}")
            self.admin(f"mount --rbind {view} {shlex.quote(str(folder))}")


def kill_tree(root: psutil.Process) -> None:
    """Kill a process and its descendants. All are frozen first, so that none sees another die."""
    frozen: set[psutil.Process] = set()
    while found := {root, *root.children(recursive=True)} - frozen:
        signal_each(found, signal.SIGSTOP)
        frozen |= found
    signal_each(frozen, signal.SIGKILL)


def signal_each(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def require(*programs: str) -> None:
    if missing := [name for name in programs if not shutil.which(name, path=PATH)]:
        raise Unavailable(f"{', '.join(missing)} not installed: run .ci/install-schedulers")
