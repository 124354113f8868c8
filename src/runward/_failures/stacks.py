"""Stacks that faulthandler wrote: of a process that crashed, or of every rank of a stuck group."""

import linecache
import os
import re
from collections.abc import Mapping

from runward._model.faults import Frame
from runward._values.words import name_ranks

Stack = tuple[Frame, ...]

MAX_SHOWN = 4
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB = os.path.dirname(os.__file__) + os.sep
_LAUNCHERS = re.compile(r"^<frozen (runpy|importlib)|/runpy\.py$|/cloudpickle/")
_THREAD = re.compile(r"^(?=(?:Current thread|Thread) 0x)", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_SNAPSHOT = re.compile(r"^.*/code/[0-9a-f]{16}\.source(?=/)")  # It differs from node to node.
_WAITS = re.compile(r"/torch/distributed/distributed_c10d\.py$")
_mirror: str | None = None


def is_ours(file: str) -> bool:
    """Whether a frame is runward's, or belongs to what runward starts the user's code with."""
    return file.startswith(_PACKAGE) or bool(_LAUNCHERS.search(file))


def without_ours(stack: Stack) -> Stack:
    start = 1 if stack and stack[0].file == "<string>" else 0  # The `-c` that started the process.
    return tuple(frame for frame in stack[start:] if not is_ours(frame.file))


def is_whole(dump: bytes) -> bool:
    """Whether the main thread's outermost frame has come, or the mark of a stack cut short."""
    return dump.endswith((b'  File "<string>", line 1 in <module>\n', b"  ...\n"))


def parse(dump: str, *, crashed: bool = False) -> Stack:
    """The stack of the thread that crashed, or else of the main one, outermost frame first."""
    threads = _THREAD.split(dump)[1:]  # The main thread comes last.
    if crashed:
        threads = [thread for thread in threads if thread.startswith("Current")] or threads
    return tuple(
        Frame(_SNAPSHOT.sub("", file), int(line), function, _line_of(file, int(line)))
        for file, line, function in reversed(_FRAME.findall(threads[-1] if threads else ""))
    )


def quote_from(mirror: str | None) -> None:
    """Take lines from the snapshot that this agent's workers run, where it has the file."""
    global _mirror
    _mirror = mirror


def _line_of(file: str, line: int) -> str:
    own = _SNAPSHOT.sub("", file)
    copies = [_mirror + path for path in (own, os.path.realpath(own))] if _mirror else []
    return linecache.getline(next(filter(os.path.isfile, copies), file), line).strip()


def show(stack: Stack, title: str = "Python stack (most recent call last):") -> str:
    lines = [title]
    for frame in stack:
        lines.append(f'  File "{frame.file}", line {frame.line}, in {frame.function}')
        lines += [f"    {frame.source}"] if frame.source else []
    return "\n".join(lines)


def compare(dumps: Mapping[int, str]) -> str:
    """One line on where the ranks are, then each distinct stack. The odd one out comes last."""
    groups: dict[Stack, list[int]] = {}
    for rank, dump in sorted(dumps.items()):
        groups.setdefault(parse(dump), []).append(rank)
    ordered = sorted(groups.items(), key=lambda group: (not _waits_in(group[0]), -len(group[1])))
    places: dict[tuple[str, str], list[int]] = {}
    for stack, ranks in ordered:
        places.setdefault(_place(stack), []).extend(ranks)
    summary = "; ".join(
        f"{name_ranks(ranks)} {many if len(ranks) > 1 else one}"
        for (one, many), ranks in places.items()
    )
    shown = [
        show(own, f"{name_ranks(ranks)}:")
        for stack, ranks in ordered[-MAX_SHOWN:]
        if (own := without_ours(stack))
    ]
    return "\n".join([summary or "no worker is running", *shown])


def _place(stack: Stack) -> tuple[str, str]:
    """Where a stack stands, said of one rank and of several."""
    if not stack:
        return "gave no stack", "gave no stack"
    if call := _waits_in(stack):
        return f"waits in {call}", f"wait in {call}"
    own = without_ours(stack)
    if not own:
        return "is starting or ending", "are starting or ending"
    written = [f for f in own if not f.file.startswith(_STDLIB) and "-packages/" not in f.file]
    frame = (written or own)[-1]
    place = f"{os.path.basename(frame.file)}:{frame.line}"
    return f"is at {place}", f"are at {place}"


def _waits_in(stack: Stack) -> str:
    """The collective, of torch or of ours, that the user's code has called."""
    for frame in stack:
        if _WAITS.search(frame.file) or frame.file.startswith(f"{_PACKAGE}train{os.sep}"):
            return frame.function
    return ""
