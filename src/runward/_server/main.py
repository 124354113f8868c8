"""Reading requests from the session, and writing each one's replies."""

import os
import signal
import traceback
from base64 import b64decode
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, assert_never

import msgspec

from runward._model.errors import RunwardError
from runward._protocol import remote as p
from runward._protocol.framing import Parser, frame
from runward._server import reading
from runward._store import files

_REQUEST = msgspec.msgpack.Decoder(p.Request)


def main(workdir: str, first: str) -> None:
    """A request that has been read is carried out, even if the session ends meanwhile."""
    signal.signal(signal.SIGHUP, lambda *_: None)
    requests, replies = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with ExitStack() as stack:
        server = _Server(Path(workdir), stack)
        try:
            files.write_all(replies, p.GREETING)
            for request in _read(b64decode(first), requests):
                for reply in server.replies_to(request):
                    files.write_all(replies, frame(reply))
        except BrokenPipeError:
            pass


def _read(first: bytes, fd: int) -> Iterator[p.Request]:
    parser = Parser(_REQUEST)
    yield from parser.feed(first)
    while data := os.read(fd, 1 << 20):
        yield from parser.feed(data)


class _Server:
    """Most sessions only read, so the rest is imported when it is asked for."""

    def __init__(self, workdir: Path, stack: ExitStack) -> None:
        self._workdir, self._stack = workdir, stack
        self._launcher: Any = None

    def replies_to(self, request: p.Request) -> Iterator[p.Reply]:
        try:
            value = yield from self._answer(request)
        except (RunwardError, OSError) as error:
            yield p.Error(type(error).__name__, str(error))
        except Exception:
            yield p.Error("", f"runward has failed on the cluster:\n{traceback.format_exc()}")
        else:
            if not isinstance(request, p.Upload):
                yield p.Answer(value)

    def _answer(self, request: p.Request) -> Generator[p.Found | p.Piece, None, object]:
        match request:
            case p.Look():
                return (yield from reading.look(request))
            case p.Fetch():
                return (yield from reading.fetch(request))
            case p.ListRuns():
                return reading.listings()
            case p.Measure(name):
                from runward._store.sizes import size_of
                from runward._store.snapshot import Snapshot

                return size_of(Snapshot.read(reading.folder_of(name)))
            case p.Steer():
                from runward._server.steering import steer

                return steer(request)
            case p.Check():
                from runward._server.checks import check

                return list(check(request))
            case p.Clean() | p.FindCopies() | p.RemoveCopies():
                from runward._server.cleaning import Cleaner

                return Cleaner(self._workdir).answer(request)
            case p.Compare():
                from runward._server.launching import Launcher

                self._launcher = self._stack.enter_context(Launcher(self._workdir))
                return self._launcher.compare(request)
            case p.FindMissing():
                return self._launcher.find_missing(request)
            case p.Upload():
                return self._launcher.receive(request)
            case p.Launch():
                return self._launcher.launch(request)
            case _:
                assert_never(request)
