"""One snapshot on disk, and the choice between a file's copy and the file as it is.

index.json     what was copied, and when
<full path>    a copy, such as home/me/project/model.py
.written/      a mark for each of those files that the program itself has written
.told/         a mark for each change that a person has been told of
.commands      when the program ran other programs, whose writes Python can't see
.inhabited     a worker ran inside the snapshot, which may hold what the worker wrote
"""

import io
import json
import os
import sys
import time
from contextlib import suppress
from functools import cached_property
from typing import TypedDict

from runward._model.errors import RunwardError
from runward._store.code.frozen.kinds import (
    SOURCE_SUFFIXES,
    is_config_folder,
    is_in_site_packages,
    is_secret,
    says_config,
)

INDEX, INHABITED = "index.json", ".inhabited"
USES = ".uses"
"""A file beside a run's snapshots that lists the configs that it has read and written."""
MAX_ADOPTED_BYTES = 32 * 1024 * 1024

_NOT_THE_USERS = (os.path.dirname(os.__file__) + os.sep, __file__.rsplit(os.sep, 4)[0] + os.sep)
_CLOCK_TICK_S = 0.01
"""A file's times come from a coarser clock than `time.time()`."""


class Index(TypedDict):
    """What a snapshot holds."""

    taken_at: float
    roots: list[str]
    """The projects' folders."""
    sizes: dict[str, int]
    """The sizes of the files that were copied, by their full paths."""
    named: list[str]
    """The files that the run's arguments or its config name."""
    unlisted: list[str]
    """Folders that were left out, in whole or in part, to keep the start quick."""
    editable: list[str]
    """Folders with packages that are found by a table, and not by `sys.path`."""


def read_index(mirror: str) -> Index | None:
    text = read(os.path.join(mirror, INDEX))
    return json.loads(text) if text else None


def read(path: str) -> bytes | None:
    """The file as it is: `open` may give its copy."""
    with suppress(OSError), io.FileIO(path) as file:
        return file.readall()
    return None


def spellings(path: str) -> list[str]:
    """The full paths under which a file may have been copied, since links may lead to it."""
    folder, name = os.path.split(path)
    beside = os.path.join(os.path.realpath(folder), name)
    typed = beside if ".." in path else os.path.abspath(path)
    return [typed, beside, os.path.realpath(beside) if os.path.islink(beside) else beside]


def _is_below(path: str, folders: list[str]) -> bool:
    return any(path.startswith(folder.rstrip(os.sep) + os.sep) for folder in folders)


def _create(path: str, data: bytes = b"", flags: int = os.O_APPEND) -> None:
    missing, folder = [], os.path.dirname(path)
    while not os.access(folder, os.F_OK):  # `os.makedirs` gives parents the umask's mode.
        missing.append(folder)
        folder = os.path.dirname(folder)
    for folder in reversed(missing):
        with suppress(FileExistsError):
            os.mkdir(folder, 0o700)
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o600)
    with io.BufferedWriter(io.FileIO(fd, "w")) as file:
        file.write(data)


class Copies:
    """Redirects reads of edited files to their copies, and refuses writes that lose an edit."""

    def __init__(self, mirror: str, index: Index, attempt: str) -> None:
        """`attempt` is a name that the ranks of one attempt and their children share."""
        self.mirror, self.attempt = mirror, attempt
        self._index, self._sizes = index, index["sizes"]
        self._names = set(map(os.path.basename, self._sizes))
        self._run = os.path.dirname(os.path.dirname(mirror)) + os.sep
        self._began = time.time()
        self._served: set[str] = set()
        """Edited files of which this process has read the copy."""
        self._logged: set[str] = set()

    @property
    def _given(self) -> list[str]:
        return [*sys.argv[1:], *self._index["named"]]

    def may_hold(self, path: str) -> bool:
        """A quick test, which all but a few of the files that a program opens fail."""
        is_known = path.endswith(SOURCE_SUFFIXES) or path.rpartition(os.sep)[2] in self._names
        return is_known and not (
            is_in_site_packages(path) or path.startswith((*_NOT_THE_USERS, self._run))
        )

    @cached_property
    def folders(self) -> set[str]:
        """The folders that have a copy of a Python file, at any depth."""
        found: set[str] = set()
        for path in self._sizes:
            folder = os.path.dirname(path)
            while path.endswith(".py") and folder not in found:
                found.add(folder)
                folder = os.path.dirname(folder)
        return found

    def lists(self, path: str) -> bool:
        """Whether the file was copied under this very path, and the program has not written it."""
        return path in self._sizes and not self._is_marked([path])

    def has_copy(self, path: str) -> bool:
        return self.may_hold(path) and self._key(spellings(path)) is not None

    def to_read(self, path: str) -> str | None:
        """The copy to read in place of a file that was edited. None if the file itself will do."""
        self._log_use("read", path)
        if not self.may_hold(path):
            return None
        names = spellings(path)
        if (key := self._key(names)) is None:
            self._adopt(names)
            return None
        if not self._is_edited(key, names):
            return None
        if not key.endswith(".py") and os.access(names[-1], os.F_OK):
            self._served.add(names[-1])
        if not key.endswith(".py") or self._commands_at_change(names[-1], in_any_attempt=False):
            self._tell(key, "the run reads it as it was then")
        return self.mirror + key

    def before_write(self, path: str, *, reads_too: bool = False, follow: bool = True) -> None:
        """From here on the file is the program's own, unless that would lose or use an edit."""
        self._log_use("wrote", path)
        if not self.may_hold(path):
            return
        names = spellings(path)[: 3 if follow else 2]
        key = self._key(names)
        if not (key or self._is_adoptable(names[-1])) or self._is_marked(names):
            return
        is_config = key is not None and not key.endswith(".py") and self._is_surely_source(key)
        is_stale = names[-1] in self._served
        uses_edit = reads_too and is_config and self.to_read(path) is not None
        if not (is_config and (is_stale or uses_edit)):
            self._mark(names)
        if is_stale or uses_edit:
            raise RunwardError(
                f"{key} has changed since the run was started, and the program is about to write "
                "over that change. Start the run again to use the file as it is"
            )

    def before_moving(self, path: str) -> None:
        """A file or a whole folder is about to be renamed, replaced or removed."""
        self.before_write(path, follow=False)
        if os.path.isdir(self.mirror + (folder := spellings(path.rstrip(os.sep))[1])):
            for key in self._sizes:
                if _is_below(key, [folder]):
                    self._mark([key])

    def before_command(self, words: list[str]) -> None:
        """A program that is not Python would read the files that it is given as they are."""
        for word in filter(self.may_hold, words):
            names = spellings(word)
            if (key := self._key(names)) and self._is_edited(key, names):
                if not self._changed_in_command(names[-1], in_any_attempt=True):
                    raise RunwardError(
                        f"{key} has changed since the run was started, and only Python can be "
                        "given the file as it was. Undo the change, or start the run again"
                    )
                self._tell(key, "a command of the program may have written it, and reads it as is")

    def log_command(self, start: str, ended: float) -> None:
        """`start` is the time at which it began, and the names of the files it says it writes."""
        with suppress(OSError):
            _create(f"{self.mirror}/.commands", os.fsencode(f"{self.attempt} {ended} {start}\n"))

    def take_outputs(self, mirror: str | None, spans: list[tuple[float, float]]) -> None:
        """Read as they now are the files that a run has written which this one waited for.

        That run has this snapshot, if any, and ran in these spans of time.
        """
        for key in self._sizes:
            is_marked = mirror and os.access(f"{mirror}/.written{key}.own", os.F_OK)
            changed_at = _changed_at(key)
            is_timely = changed_at > self._index["taken_at"] and any(
                start - _CLOCK_TICK_S <= changed_at <= end for start, end in spans
            )
            if not key.endswith(".py") and (is_marked or (is_timely and not _says_source(key))):
                self._mark([key])

    def _log_use(self, verb: str, path: str) -> None:
        """Note a read or a write of a config. A later start compares those that were only read."""
        name = path.rpartition(os.sep)[2]
        is_config = name in self._names and not name.endswith(".py") and self.may_hold(path)
        if is_config or (name and any(word.endswith(name) for word in self._given)):
            line = f"{verb} {os.path.realpath(path)}\n"
            if (self.attempt or verb == "wrote") and line not in self._logged:
                self._logged.add(line)
                with suppress(OSError):
                    _create(f"{os.path.dirname(self.mirror)}/{USES}", os.fsencode(line))

    def _key(self, names: list[str]) -> str | None:
        for name in names:
            if name in self._sizes:
                return name
        is_adopted = self._is_adoptable(names[-1]) and os.access(self.mirror + names[-1], os.F_OK)
        return names[-1] if is_adopted else None

    def _checked(self, key: str) -> str:
        copy = self.mirror + key
        if key in self._sizes and not (
            os.access(copy, os.F_OK) and os.lstat(copy).st_size == self._sizes[key]
        ):
            raise RunwardError(f"the run's copy of {key} is damaged: start the run again")
        return copy

    def _is_surely_source(self, key: str) -> bool:
        """Whether a file is code or a config. JSON that only the code names may be an output."""
        return _says_source(key) or key in self._index["named"]

    def _is_edited(self, key: str, names: list[str]) -> bool:
        """Whether the file differs from its copy, by another's doing than the program's."""
        if self._is_marked(names):
            return False
        now = read(names[-1])
        if now == read(self._checked(key)):
            return False
        is_source = self._is_surely_source(key)
        if now is None:  # A folder that has gone whole held outputs, if it held no code.
            return key.endswith(".py") or (is_source and os.path.isdir(os.path.dirname(key)))
        is_fresh = _changed_at(names[-1]) >= self._began - _CLOCK_TICK_S
        if (is_fresh and not is_source) or (not _says_source(key) and self._is_others_output(key)):
            self._mark(names)
        elif not self._changed_in_command(names[-1], in_any_attempt=not is_source):
            return True
        self._log_use("wrote", key)
        self._tell(key, "it is taken for an output of the program, and is read as it is")
        return False

    def _changed_in_command(self, path: str, *, in_any_attempt: bool = False) -> bool:
        """Whether a command wrote the file. For code or a config, the timing alone is no proof."""
        commands = self._commands_at_change(path, in_any_attempt=in_any_attempt)
        if self._is_surely_source(path):
            return any(os.path.basename(path) in targets for targets in commands)
        return bool(commands)

    def _commands_at_change(self, path: str, *, in_any_attempt: bool) -> list[list[str]]:
        """For each command that ran when the file last changed, the files it says it writes."""
        changed, found = _changed_at(path), []
        for line in os.fsdecode(read(f"{self.mirror}/.commands") or b"").splitlines():
            with suppress(ValueError):  # Appends from two nodes can collide.
                attempt, ended, began, *targets = line.split(" ")
                counts = in_any_attempt or attempt == self.attempt
                if counts and float(began) - _CLOCK_TICK_S <= changed <= float(ended):
                    found.append(targets)
        return found

    def _is_others_output(self, key: str) -> bool:
        """Whether another run has written the file, as when several add their results to one."""
        import glob

        storage, mark = glob.escape(os.path.dirname(self._run[:-1])), glob.escape(key)
        return any(glob.iglob(f"{storage}/*/code/*.source/.written{mark}.own"))

    def _mark_of(self, name: str) -> str:
        """Code that an attempt generates is that attempt's: the others keep to the snapshot."""
        return f"{self.mirror}/.written{name}.{self.attempt if name.endswith('.py') else 'own'}"

    def _is_marked(self, names: list[str]) -> bool:
        return any(os.access(self._mark_of(name), os.F_OK) for name in set(names))

    def _mark(self, names: list[str]) -> None:
        for name in set(names):
            _create(self._mark_of(name))

    def _is_adoptable(self, path: str) -> bool:
        if not path.endswith(SOURCE_SUFFIXES) or path.startswith(self._run):
            return False
        if is_secret(path, self._index["roots"]):
            return False
        roots = (root for root in self._index["roots"] if path.startswith(root + os.sep))
        return any(f"{os.sep}." not in path[len(root) :] for root in roots)

    def _adopt(self, names: list[str]) -> None:
        """Copy a file of the project that the snapshot lacks, if it is still as it was."""
        path = names[-1]
        if not self._is_adoptable(path) or self._is_marked(names):
            return
        with suppress(OSError):
            if os.lstat(path).st_size > MAX_ADOPTED_BYTES or (text := read(path)) is None:
                return
            if os.lstat(path).st_mtime <= self._index["taken_at"]:
                draft = f"{self.mirror}{path}.{os.urandom(4).hex()}"
                _create(draft, text)
                os.rename(draft, self.mirror + path)
            elif (
                path.endswith(".py")
                and _is_below(path, self._index["unlisted"])
                and not self._changed_in_command(path)
            ):
                raise RunwardError(
                    f"{path} has changed since the run was started, in a folder that was too "
                    "large to copy. Start the run again to use the file as it is"
                )
            else:
                self._tell(path, "the run has no copy, and reads it as it is")

    def _tell(self, path: str, outcome: str) -> None:
        """Print what became of an edit, once in a run."""
        with suppress(OSError):
            _create(f"{self.mirror}/.told/{outcome}{path}", flags=os.O_EXCL)
            text = f"runward: {path} has changed since the run was started: {outcome}"
            print(text, file=sys.stderr, flush=True)


def _says_source(path: str) -> bool:
    folder, name = path.split(os.sep)[-2:]
    return name.endswith(".py") or says_config(name) or is_config_folder(folder)


def _changed_at(path: str) -> float:
    with suppress(OSError):
        return os.lstat(path).st_ctime
    return 0.0


def load(mirror: str, attempt: str) -> Copies | None:
    index = read_index(mirror)
    return Copies(mirror, index, attempt) if index else None


active: list[Copies] = []
"""The snapshots of this process. The last is read; a run inside a trial has its sweep's too."""
