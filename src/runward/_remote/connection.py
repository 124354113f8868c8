"""One SSH session with a server at its other end, which a process keeps for all its requests."""

import os
import subprocess
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import IO, Any, TypeVar

import msgspec

from runward._batch.ssh import Ssh, is_in_foreground
from runward._batch.transport import LockedOutError
from runward._model import errors
from runward._model.errors import RunwardError
from runward._protocol import remote as p
from runward._protocol.framing import Parser, frame
from runward._remote import library
from runward._store.mirror import Site
from runward.schedulers import SchedulerError
from runward.schedulers._replies import Reply, summary

T = TypeVar("T")

MAX_EARLY_BYTES = 2048
"""csh, as a login shell, takes no word of over 4 KiB or 8 KiB."""

_REPLY = msgspec.msgpack.Decoder(p.Reply)


class UnreachableError(RunwardError):
    """The connection has failed in a way that may pass. The request may have been carried out."""


class _NotInstalledError(Exception):
    """The host lacks this version of runward's source."""


@cache
def connection_to(site: Site) -> "Connection":
    if not site.host:
        raise RunwardError(f"that is another user's mirror: name {site.name} in your runward.toml")
    return Connection(site)


class Connection:
    """Only the first try to log in may prompt. A failed authentication raises `LockedOutError`."""

    def __init__(self, site: Site) -> None:
        self.site, self._ssh = site, Ssh(site.host, site.ssh_options)
        self._session: _Session | None = None
        self._lock = threading.RLock()
        self.may_prompt = True

    def patiently(
        self, talk: Callable[[], T], patience_s: float = 0.0, tell: Callable[[str], None] = print
    ) -> T:
        """Have a conversation, from its start again if the connection fails. It must be repeatable.

        A session that has died while it was idle, as in a laptop's sleep, is always replaced once.
        """
        until, delay_s, has_told = time.monotonic() + patience_s, 0.5, False
        while True:
            with self._lock:
                was_open = self._session is not None
                try:
                    return self._installing(talk)
                except UnreachableError as error:
                    if was_open and not has_told and not patience_s:
                        continue
                    if time.monotonic() >= until:
                        raise
                    if not has_told:
                        tell(f"{error}; trying again")
            time.sleep(delay_s)
            delay_s, has_told = min(2 * delay_s, 30.0), True

    def call(self, request: p.Request, kind: type[T]) -> T:
        return self.patiently(lambda: self.ask(request, kind))

    def ask(
        self,
        request: p.Request,
        kind: type[T],
        take: Callable[[p.Found | p.Piece], None] = lambda _: None,
    ) -> T:
        """Part of a conversation. What comes before the answer goes to `take`."""
        session = self.tell(request)
        try:
            while isinstance(reply := session.receive(), p.Found | p.Piece):
                take(reply)
        except BaseException:  # The rest of this reply would pass for the next one.
            self.close()
            raise
        if reply is None:
            raise self._lost()
        if isinstance(reply, p.Error):
            if reply.kind == "FileNotFoundError":
                raise FileNotFoundError(reply.message)
            error = getattr(errors, reply.kind, None)
            is_ours = isinstance(error, type) and issubclass(error, RunwardError)
            raise (error if error and is_ours else RunwardError)(reply.message)
        return msgspec.convert(reply.value, kind)

    def tell(self, request: p.Request) -> "_Session":
        data = frame(request)
        if self._session is None:  # Any user there can see a command, so only a `Look` is in one.
            is_early = isinstance(request, p.Look) and len(data) <= MAX_EARLY_BYTES
            first, data = (data, b"") if is_early else (b"", data)
            self._session = _Session(self._argv(library.start_command(self.site, first)))
        try:
            self._session.send(data)
        except BrokenPipeError:
            raise self._lost() from None
        except BaseException:
            self.close()
            raise
        return self._session

    def run(self, command: str, data: bytes = b"") -> Reply:
        """Run a bash command in a session of its own."""
        with tempfile.TemporaryFile() as said:  # A new master connection would hold a pipe open.
            status = subprocess.run(self._argv(command), input=data, stdout=said, stderr=said)
            return self._interpreted(status.returncode, said)

    def close(self) -> None:
        if session := self._session:
            self._session = None
            session.close()

    def _installing(self, talk: Callable[[], T]) -> T:
        try:
            return talk()
        except _NotInstalledError:
            reply = self.run(library.install_command(self.site), library.archive())
        if reply.returncode:
            raise RunwardError(
                f"runward's source can't be put in {library.workdir_of(self.site)} on "
                f"{self.site.host}: {summary(reply.stderr)}. Give the cluster another `workdir`"
            )
        try:
            return talk()
        except _NotInstalledError:
            raise RunwardError(f"{self.site.host} has lost the source that was just sent") from None

    def _argv(self, command: str) -> list[str]:
        may_prompt, self.may_prompt = self.may_prompt and is_in_foreground(), False
        return self._ssh.argv(command, may_prompt=may_prompt)

    def _lost(self) -> Exception:
        assert self._session is not None
        session, self._session, site = self._session, None, self.site
        with session.errors:
            reply = self._interpreted(session.finish(), session.errors)
        if reply.returncode == library.NOT_THERE:
            return _NotInstalledError()
        said = "\n".join(reply.stderr.strip().splitlines()[-12:])
        if reply.returncode == library.LACKS_PACKAGES:
            install = f"runward doctor {site.name} --install"
            return RunwardError(f"on {site.host}, {said.splitlines()[-1]}. To add them: {install}")
        if session.was_greeted and (reply.returncode < 0 or reply.returncode > 128):
            return UnreachableError(f"runward was killed on {site.host}")
        return RunwardError(
            f"runward could not run on {site.host}. See the cluster's `python` and `setup`:\n{said}"
        )

    def _interpreted(self, status: int, said: IO[bytes]) -> Reply:
        said.seek(0)
        try:
            return self._ssh.interpret(Reply(status, "", said.read().decode(errors="replace")))
        except LockedOutError:
            self.may_prompt = True  # Nothing tries again but a person.
            raise
        except SchedulerError as error:
            raise UnreachableError(f"can't reach {self.site.name}: {error}") from None


class _Session:
    """An ssh process, and the messages that pass through it."""

    def __init__(self, argv: list[str]) -> None:
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the session.
        # Ctrl-C is for this process, which needs the session to pass the abort on.
        argv = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *argv]
        self._process = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.errors, bufsize=0
        )
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._input, self._output = self._process.stdin, self._process.stdout
        self._parser, self._replies, self._noise = Parser(_REPLY), deque[Any](), b""
        self.was_greeted = False

    def send(self, framed: bytes) -> None:
        data = memoryview(framed)
        while data:
            data = data[os.write(self._input.fileno(), data) :]

    def receive(self) -> p.Reply | None:
        """None once the session has ended."""
        while not self._replies:
            if not (data := os.read(self._output.fileno(), 1 << 20)):
                return None
            if not self.was_greeted:
                self._noise = self._noise[-len(p.GREETING) :] + data
                _, greeting, data = self._noise.partition(p.GREETING)
                self.was_greeted = bool(greeting)
            self._replies += self._parser.feed(data)
        reply: p.Reply = self._replies.popleft()
        return reply

    def finish(self) -> int:
        self._input.close()
        self._output.close()
        return self._process.wait()

    def close(self) -> None:
        with self.errors, suppress(OSError):
            self._process.terminate()
            self.finish()
