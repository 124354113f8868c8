"""Running shell commands on another host, through the system's OpenSSH.

All of a user's controllers share one multiplexed connection, and the user's own config applies.
Only a first command may prompt, so a second factor is asked for once, of a person who is there.
"""

import asyncio
import os
import random
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import IO

from runward._batch.transport import (
    MAX_READ_BYTES,
    TIMEOUT_S,
    LockedOutError,
    Transport,
    private_folder,
)
from runward._model.spec import ClusterSpec
from runward.schedulers import SchedulerError
from runward.schedulers._replies import Reply

SESSION_WAIT_S = 60.0

_SSH_FAILED = 255
_NEEDS_A_PERSON = re.compile(
    r"Permission denied \(|Too many authentication failures|Authentication failed"
    r"|Host key verification failed|HOST IDENTIFICATION HAS CHANGED|Unable to negotiate"
    r"|Bad owner or permissions|[Bb]ad configuration option|Can't open user config file"
    r"|^usage: ssh|password has expired",
    re.MULTILINE,
)
_DEFAULTS = {"connecttimeout": ("none", "30"), "serveraliveinterval": ("0", "15")}
"""What `ssh -G` shows when the user has set nothing, and what we then set."""


class _NoSessionError(SchedulerError):
    """The command has not been run."""


def transport_for(cluster: ClusterSpec) -> Transport:
    return Ssh(cluster.host, cluster.ssh_options) if cluster.host else Transport()


def is_in_foreground() -> bool:
    """Whether this process has a terminal, at which a person can answer ssh."""
    with suppress(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return False


class Ssh(Transport):
    """Runs commands and reads files on a login node."""

    is_remote = True

    def __init__(self, host: str, options: Sequence[str]) -> None:
        self._host, self._options = host, list(options)
        self._is_crowded = False
        """The shared connection has been full, and a login beside it was refused."""

    def log_in(self) -> None:
        with suppress(OSError, SchedulerError):  # The next command will tell what is wrong.
            if is_in_foreground():
                argv = [*self._ssh, "-n", "--", self._host, "true"]
                subprocess.run(argv, stdout=subprocess.DEVNULL, check=False)

    async def run(
        self,
        command: str,
        folder: str | None = None,
        *,
        stdin: IO[bytes] | None = None,
        stdout: IO[bytes] | None = None,
        timeout_s: float | None = TIMEOUT_S,
    ) -> Reply:
        """Wait for a session while the shared connection has all that sshd's MaxSessions allows."""
        until = time.monotonic() + SESSION_WAIT_S
        while True:
            try:
                return await super().run(
                    command, folder, stdin=stdin, stdout=stdout, timeout_s=timeout_s
                )
            except _NoSessionError:
                if time.monotonic() > until:
                    raise
            await asyncio.sleep(random.uniform(0.2, 1.0))

    async def read(self, folder: str, files: Sequence[tuple[str, int]]) -> list[bytes]:
        mark = os.urandom(16).hex()
        # As in `caches.revalidate`, a link that can't succeed has the name looked up afresh.
        reads = (
            f"link / {shlex.quote(name)} 2>/dev/null;"
            f" tail -c +{offset + 1} {shlex.quote(name)} 2>/dev/null | head -c {MAX_READ_BYTES}\n"
            for name, offset in files
        )
        command = "".join(f"printf {mark}; {read}" for read in reads) + f"printf {mark}"
        with tempfile.TemporaryFile() as file:
            (await self.run(command, folder, stdout=file)).check()
            file.seek(0)
            return file.read().split(mark.encode())[1:-1]

    def argv(self, command: str, *, may_prompt: bool = False) -> list[str]:
        # sbatch exits 255 as ssh does, so on the way a command's own 255 is called 254.
        command = f"(\n{command}\n); status=$?; exit $((status == {_SSH_FAILED} ? 254 : status))"
        ssh = self._without_login if self._is_crowded else self._ssh
        return [
            *ssh,
            *["-oBatchMode=yes"] * (not may_prompt),
            "--",
            self._host,
            _for_any_shell(command),
        ]

    def interpret(self, reply: Reply) -> Reply:
        if reply.returncode == 254:
            return reply._replace(returncode=_SSH_FAILED)
        if reply.returncode != _SSH_FAILED:
            return reply
        lines = [line for line in reply.stderr.splitlines() if line.strip()]
        # Refused a session, ssh tries to log in anew, which fails where that needs a person.
        is_full = "Session open refused by peer" in reply.stderr
        self._is_crowded = is_full and bool(
            self._is_crowded or _NEEDS_A_PERSON.search(reply.stderr)
        )
        if self._is_crowded:
            raise _NoSessionError(f"the connection to {self._host} has no session to spare")
        if refusals := [line for line in lines if _NEEDS_A_PERSON.search(line)]:
            raise LockedOutError(f"ssh {self._host}: {refusals[-1].strip()}")
        raise SchedulerError(lines[-1].strip() if lines else f"lost the connection to {self._host}")

    @cached_property
    def _without_login(self) -> list[str]:
        """A command that uses the shared connection or fails, as failed logins may get a ban."""
        shown = subprocess.run([*self._ssh, "-G", "--", self._host], capture_output=True, text=True)
        socket = dict(line.partition(" ")[::2] for line in shown.stdout.splitlines())["controlpath"]
        options = ("ControlMaster=no", "ProxyCommand=false", "RemoteCommand=none", "LogLevel=ERROR")
        return ["ssh", "-T", "-S", socket.replace("%", "%%"), *(f"-o{each}" for each in options)]

    @cached_property
    def _ssh(self) -> list[str]:
        try:
            shown = subprocess.run(
                ["ssh", "-G", *self._options, "--", self._host], capture_output=True, text=True
            )
        except FileNotFoundError:
            raise LockedOutError("there is no `ssh` on the PATH: install OpenSSH") from None
        config = dict(line.partition(" ")[::2] for line in shown.stdout.splitlines())
        ours = {key: value for key, (unset, value) in _DEFAULTS.items() if config.get(key) == unset}
        ours["ControlMaster"] = "auto"
        if "controlpath" not in config:
            ours["ControlPath"] = str(private_folder() / "%C")
        if config.get("controlpersist", "no") == "no":
            ours["ControlPersist"] = "10m"
        if config.get("loglevel") in ("SILENT", "QUIET", "FATAL"):
            ours["LogLevel"] = "ERROR"  # Else a refused key would pass for an outage.
        ours["RemoteCommand"] = "none"
        options = [option for option in self._options if option != "-q"]
        return ["ssh", *options, "-T", *(f"-o{key}={value}" for key, value in ours.items())]


def _for_any_shell(command: str) -> str:
    """Encode a command for the user's login shell, since csh and fish quote unlike sh.

    It starts bash: dash would drop the exported functions, such as `module`, that jobs inherit.
    """
    plain = re.compile(rb"[^A-Za-z0-9 _./=,:+]")
    escaped = plain.sub(lambda byte: b"\\%03o" % byte[0][0], os.fsencode(command)).decode()
    return f"""bash --norc -c 'eval "$(printf "{escaped}")"'"""
