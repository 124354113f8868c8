"""Recording an invocation. Git is asked on a thread, while the run starts."""

import linecache
import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from runward._core.experiment import Part
from runward._model.provenance import Checkout, GitProblem, Invocation
from runward._model.spec import Function, JobSpec, RootSpec, invocation_of
from runward._os import git
from runward._os.threads import DaemonThread
from runward._store import provenance
from runward._store.code.frozen.kinds import may_be_secret
from runward._store.code.pickles import Code
from runward._store.code.selection import project_paths
from runward._store.code.source import Source
from runward._store.folder import Folder
from runward._store.intent import Intent
from runward._store.journal.segments import read_journal
from runward._values.keys import without_keys

MAX_WORD = 2000
_START_TIME_ERROR_S = 1.1
"""Linux rounds the time of its boot down to a second."""
_CELL = re.compile(r"<(i?python-input|stdin)-|.*/(ipykernel|xpython)_\d+/")
_DEFINES = re.compile(r"\b(def|class|lambda)\b")


class Recorder:
    """Gives `intent` an invocation, unless the run goes on with code that has one already."""

    def __init__(self, intent: Intent, code: Sequence[Code]) -> None:
        self.intent = intent
        self._found: Future[dict[str, bytes]] | None = None
        if intent.abort or intent.carries_on:
            return
        spec = intent.spec or read_journal(intent.folder.journal).tree.root.spec
        assert isinstance(spec, RootSpec)
        is_own = intent.spec is None or intent.is_resume or invocation_of(spec) is not None
        if _reads_project(spec, code):
            invocation = _resumed(invocation_of(spec)) if is_own else _new()
            is_pickled = spec.training and isinstance(spec.training.task, Function) and not is_own
            if is_pickled:
                invocation = replace(invocation, edited_main=_edited_main())
            self.intent = replace(intent, invocation=invocation)
            with DaemonThread() as thread:
                cells = _cells() if is_pickled else ""
                self._found = thread.submit(
                    _files_of, invocation.id, _places(spec, invocation), cells
                )

    def files(self) -> dict[str, bytes]:
        """By name, what belongs in the `provenance` folder. This waits for git."""
        return self._found.result() if self._found else {}

    def save(self) -> None:
        save(self.intent.folder, self.files())

    def __enter__(self) -> None:
        """Once the run is won, save the files as soon as git has answered."""
        with DaemonThread() as thread:
            self._saved = thread.submit(self.save)

    def __exit__(self, *_: object) -> None:
        self._saved.result()


def save(folder: Folder, found: Mapping[str, bytes]) -> None:
    """A run is worth more than its record, which readers then show as unknown."""
    with suppress(OSError):
        for name, data in found.items():
            provenance.write(folder, name, data)


def _reads_project(spec: RootSpec, code: Sequence[Code]) -> bool:
    """Whether the workers get this machine's files as they now are, and not an earlier copy."""
    if isinstance(spec, JobSpec):
        return True
    origin, is_new = spec.training.origin, any(isinstance(each, Source) for each in code)
    return not origin.is_copy and (is_new or not origin.source)


def _new() -> Invocation:
    words = without_keys(sys.orig_argv or sys.argv)
    command = tuple(git.printable(x[:MAX_WORD] + "..." * (len(x) > MAX_WORD)) for x in words)
    cwd = git.printable(os.getcwd())
    return Invocation(os.urandom(8).hex(), time.time(), command, os.uname().nodename, cwd)


def _edited_main() -> str:
    """Its functions are pickled as they were read, but git and the snapshot see the file."""
    import psutil

    with suppress(OSError, psutil.Error):
        path = getattr(sys.modules["__main__"], "__file__", None) or ""
        if os.stat(path).st_mtime > psutil.Process().create_time() + _START_TIME_ERROR_S:
            return git.printable(path)
    return ""


def _resumed(earlier: Invocation | None) -> Invocation:
    id_, now = os.urandom(8).hex(), time.time()
    if earlier is None:
        return Invocation(id_, now, resumes=id_)
    return replace(earlier, id=id_, at=now, resumes=earlier.resumes or earlier.id)


def _places(spec: RootSpec, invocation: Invocation) -> list[str]:
    """Where the program is, the likeliest first. A library's function is no part of a project."""
    if isinstance(spec, JobSpec):
        return [spec.cwd or invocation.cwd]
    training = spec.training
    main = training.experiment.get(Part.CODE.key("file"))
    return [*filter(None, [main]), *training.origin.sys_path[:1], training.origin.cwd]


def _cells() -> str:
    """Only a cell that defines something can run on a worker. The others may be setting keys."""
    found = (entry for file, entry in list(linecache.cache.items()) if _CELL.match(file))
    texts = ("".join(entry[2]).rstrip() for entry in found if len(entry) == 4)
    return "\n".join(f"# %%\n{text}\n" for text in texts if _DEFINES.search(text))


def _files_of(id_: str, places: list[str], cells: str) -> dict[str, bytes]:
    if not places[-1]:  # A job that an earlier version has stored doesn't say where it came from.
        return {}
    found = {f"{id_}.py": cells.encode(errors="backslashreplace")} if cells else {}
    checkout, diff = Checkout(problem=GitProblem.NO_REPOSITORY), b""
    for place in (*project_paths(places[:-1]), os.path.realpath(places[-1])):
        if root := git.repository_of(place):
            checkout, diff = git.describe(root, place, may_be_secret)
            break
    if diff:
        checkout = replace(checkout, diff=f"{provenance.name_for(diff)}.diff")
        found[checkout.diff] = diff
    return found | {f"{id_}.json": msgspec.json.encode(checkout)}
