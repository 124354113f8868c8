"""An exception, flattened to plain data in the process that raised it. It is never pickled."""

import errno
import os
import re
from collections.abc import Iterator
from traceback import FrameSummary, StackSummary, TracebackException
from typing import Any

from msgspec.structs import replace

from runward._failures.classify import fault_for
from runward._failures.stacks import is_ours
from runward._model.errors import StorageOutageError
from runward._model.faults import Fault, Frame

MAX_MESSAGE = 4_000
MAX_TRACEBACK = 40_000
MAX_FRAMES = 64
_STDLIB = re.compile(rf"<frozen |{re.escape(os.path.dirname(os.__file__))}/(?!\w+-packages/)")
_TRAINER = re.compile(r"-packages/(lightning|pytorch_lightning|transformers|accelerate)/")
_LIBRARY = re.compile(r"-packages/")
_UNDERLINED_CALL = re.compile(r"(?P<kept>.*\n {4}(?P<call>.*\))\n) {4}(?P<marks>~+\^+)\n")


class _Folded(StackSummary):
    """A stack with one line for the frames by which a framework comes to call the user back."""

    notes: dict[int, str]

    @classmethod
    def of(cls, frames: list[FrameSummary]) -> "_Folded":
        stack = cls()
        stack.notes = {}
        between: list[FrameSummary] = []
        for frame in frames:
            if not _is_users(frame.filename) or _LIBRARY.search(frame.filename):
                between.append(frame)
                continue
            if len(between) > 1 and (trainer := _TRAINER.search(between[0].filename)):
                stack.notes[id(frame)] = f"  [{len(between)} frames in {trainer[1]} left out]\n"
            else:
                stack.extend(between)
            stack.append(frame)
            between = []
        stack.extend(between)
        return stack

    def format_frame_summary(self, frame_summary: FrameSummary, **options: Any) -> str:
        note = self.notes.get(id(frame_summary), "")
        return note + _without_idle_marks(super().format_frame_summary(frame_summary, **options))


def _without_idle_marks(frame: str) -> str:
    """Python 3.13 underlines even a call that is its whole line, which singles nothing out."""
    found = _UNDERLINED_CALL.fullmatch(frame)
    return found["kept"] if found and len(found["marks"]) == len(found["call"]) else frame


def capture(error: BaseException, *, retry_wanted: bool = False) -> Fault:
    if isinstance(error, StorageOutageError):  # The client's own frames would fill a screen.
        return fault_for(error, _fit(f"could not read a checkpoint: {error}"))
    trace = TracebackException.from_exception(error, compact=True)
    is_users = any(_is_users(frame.filename) for frame in trace.stack)
    if isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE) and not is_users:
        return fault_for(error, _fit(f"could not read the run's storage: {error}"))
    full = "".join(trace.format())
    # With no frame of the user's the bug is ours, and is shown whole. A syntax error has no frame.
    if isinstance(error, SyntaxError) or is_users:
        for link in _links(trace):
            own = [frame for frame in link.stack if not is_ours(frame.filename)]
            link.stack = _Folded.of(own)
    cls = type(error)
    module = "" if cls.__module__ in ("builtins", "__main__") else f"{cls.__module__}."
    return replace(
        fault_for(error, _fit(str(trace), MAX_MESSAGE)),
        exception=module + cls.__qualname__.rpartition("<locals>.")[2],
        frames=tuple(
            Frame(_fit(frame.filename), frame.lineno or 0, frame.name, _fit(frame.line or ""))
            for frame in trace.stack[-MAX_FRAMES:]
        ),
        traceback=_fit("".join(trace.format()).rstrip(), MAX_TRACEBACK),
        full_traceback=_fit(full.rstrip(), 4 * MAX_TRACEBACK),
        retry_wanted=retry_wanted,
    )


def write_failure(what: str, error: BaseException) -> Fault:
    """The fault of one of runward's own writes, for which a traceback would only be noise."""
    why = error if isinstance(error, OSError) else repr(error)
    return fault_for(error, _fit(f"could not write {what}: {why}"))


def _is_users(file: str) -> bool:
    return not is_ours(file) and not _STDLIB.match(file)


def _links(trace: TracebackException) -> Iterator[TracebackException]:
    pending = [trace]
    while pending:
        link = pending.pop()
        yield link
        pending += filter(None, (link.__cause__, link.__context__, *(link.exceptions or ())))


def _fit(text: str, limit: int = MAX_MESSAGE) -> str:
    """Text that is valid Unicode, with its middle left out if it is too long."""
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]} [{len(text) - limit:,} characters left out] {text[-half:]}"
    return text.encode(errors="backslashreplace").decode()
