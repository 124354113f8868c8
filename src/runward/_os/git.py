"""Asking git what a project's files are, within limits.

Nothing is written to the repository, and none of its programs is run: a filter such as Git LFS's
would store each changed file, and a file system monitor may start a daemon.
"""

import itertools
import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from runward._model.provenance import Checkout, GitProblem
from runward._os.processes import send_signal

LIMIT_S = 10.0
"""For all of git's answers together."""
MAX_DIFF_BYTES, MAX_FILE_BYTES, MAX_FILES = 4 * 2**20, 2**20, 500
MAX_NAMES = 50

_ELSEWHERE = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
"""A hook that starts a run has these set, for a repository that may be another."""
_SETTINGS = {"GIT_OPTIONAL_LOCKS": "0", "GIT_LITERAL_PATHSPECS": "1"}
_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+]*://)?(?:(?P<user>[^?#]*)@)?(?P<place>[^@?#\s]+)([?#][^@]*)?"
)


class _NoAnswerError(Exception):
    """Its argument is the `GitProblem`."""


def repository_of(path: str) -> str | None:
    """The nearest above a real path. A home folder may be one of settings, and is no project."""
    home = os.path.join(os.path.realpath(os.path.expanduser("~")), "")
    while not home.startswith(os.path.join(path, "")):
        if os.path.exists(f"{path}/.git"):
            return path
        path = os.path.dirname(path)
    return None


def describe(root: str, main: str, is_secret: Callable[[str], bool]) -> tuple[Checkout, bytes]:
    """Return the checkout and its diff. `main` is the path of the program, or of its folder."""
    git, found = _Git(root), Checkout(printable(root))
    try:
        head = git.ask("rev-parse", "HEAD", "--abbrev-ref", "HEAD", may_fail=True).split()
        if len(head) == 2:  # Not so before the first commit.
            branch = "" if head[1] == b"HEAD" else printable(os.fsdecode(head[1]))
            found = replace(found, commit=head[0].decode(), branch=branch)
        config = _config(git)
        found = replace(found, remote=_remote(config))
        filters = git.turn_off_filters(config)
        differing, untracked = _status(git, os.path.relpath(main, root))
        filtered = {*_filtered(git, differing, filters)}
        changed = [name for name in differing if name not in filtered]
        secret = [name for name in changed if is_secret(name)]
        found = replace(
            found,
            changed_count=len(changed),
            changed=_first(changed),
            untracked_count=len(untracked),
            untracked=_first(untracked),
            withheld=_first(secret),
            filtered=_first(sorted(filtered)),
        )
        wanted = sorted({*changed} - {*secret}) if found.commit else []
        diff, is_cut = _diff(git, found.commit, wanted)
    except _NoAnswerError as error:
        return replace(found, problem=error.args[0]), b""
    return replace(found, is_cut=is_cut), diff


def without_credentials(url: str) -> str:
    """Leave out a URL's user, password and query. One of no known form is left out whole."""
    if not (found := _URL.fullmatch(url)) or "::" in url:
        return ""
    return (found["scheme"] or "") + "git@" * (found["user"] == "git") + found["place"]


def printable(text: str) -> str:
    """A name that is not UTF-8 can't be stored as JSON."""
    return os.fsencode(text).decode(errors="backslashreplace")


def _first(names: list[str]) -> tuple[str, ...]:
    return tuple(map(printable, names[:MAX_NAMES]))


def _config(git: "_Git") -> dict[str, str]:
    """The remotes and the filters. `git remote` would apply `insteadOf`, which may add a token."""
    keys = r"^(remote\..*\.url|filter\..*\.(clean|process))$"
    listed = git.ask("config", "-z", "--get-regexp", keys, may_fail=True)
    return dict(each.partition("\n")[::2] for each in os.fsdecode(listed).split("\0"))


def _remote(config: dict[str, str]) -> str:
    first = next((url for key, url in config.items() if key.startswith("remote.")), "")
    return printable(without_credentials(config.get("remote.origin.url") or first))


def _filtered(git: "_Git", names: list[str], filters: set[str]) -> Iterator[str]:
    """Only its filter can tell whether such a file has changed, and that may be an encryption."""
    for at in range(0, len(names) if filters else 0, MAX_FILES):
        listed = git.ask("check-attr", "-z", "filter", "--", *names[at : at + MAX_FILES])
        words = os.fsdecode(listed).split("\0")
        yield from (x for x, used in zip(words[::3], words[2::3], strict=False) if used in filters)


def _status(git: "_Git", main: str) -> tuple[list[str], list[str]]:
    """The changed files and the untracked ones. An ignored program counts as untracked."""
    options = (
        "--porcelain",
        "-z",
        "--no-renames",
        "--untracked-files=normal",
        "--ignored=matching",
    )
    changed, untracked = list[str](), list[str]()
    for entry in os.fsdecode(git.ask("status", *options)).split("\0")[:-1]:
        state, name = entry[:2], entry[3:]
        if state not in ("??", "!!"):
            changed.append(name)
        elif f"{main}/".startswith(os.path.join(name, "")):
            untracked.insert(0, name)
        elif state == "??":
            untracked.append(name)
    return changed, untracked


def _diff(git: "_Git", commit: str, names: list[str]) -> tuple[bytes, bool]:
    """A file is in it whole or not at all, so that it applies. No config changes `diff-index`."""
    small = list(_small(git.root, names))[:MAX_FILES]
    command = ("diff-index", "--patch", "--binary", commit, "--", *small)
    diff = git.ask(*command, limit=MAX_DIFF_BYTES) if small else b""
    if len(diff) > MAX_DIFF_BYTES:
        return diff[: diff.rfind(b"\ndiff --git ") + 1], True
    return diff, small != names


def _small(root: str, names: list[str]) -> Iterator[str]:
    """A name that has become a folder would stand for all that is in it, secrets too."""
    for name in names:
        path = f"{root}/{name}"
        with suppress(OSError):
            is_folder = os.path.isdir(path) and not os.path.exists(f"{path}/.git")
            if is_folder or os.lstat(path).st_size > MAX_FILE_BYTES:
                continue
        yield name


class _Git:
    def __init__(self, root: str) -> None:
        self.root, self._until = root, time.monotonic() + LIMIT_S
        self._env = {k: v for k, v in os.environ.items() if k not in _ELSEWHERE} | _SETTINGS
        self._options = ["-C", root, "-c", "core.fsmonitor="]

    def turn_off_filters(self, config: dict[str, str]) -> set[str]:
        """Returns their names."""
        names = {key[7:].rpartition(".")[0] for key in config if key.startswith("filter.")}
        for name, key in itertools.product(names, ("clean", "process", "required")):
            self._options += ["-c", f"filter.{name}.{key}="]
        return names

    def ask(self, *arguments: str, may_fail: bool = False, limit: float = float("inf")) -> bytes:
        """Git is ended once it has printed more than `limit`."""
        try:
            process = subprocess.Popen(
                ["git", *self._options, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=self._env,
                start_new_session=True,
            )
        except OSError:
            raise _NoAnswerError(GitProblem.NO_GIT) from None
        assert process.stdout is not None
        printed, output = bytearray(), select.poll()
        output.register(process.stdout)
        with process:
            while is_timely := output.poll(max(0.0, self._until - time.monotonic()) * 1000):
                printed += (data := os.read(process.stdout.fileno(), 1 << 16))
                if not data or len(printed) > limit:
                    break
            if not is_timely or len(printed) > limit:
                send_signal([-process.pid], signal.SIGKILL)
        if not is_timely:
            raise _NoAnswerError(GitProblem.TOO_SLOW)
        if process.returncode and not (may_fail or len(printed) > limit):
            raise _NoAnswerError(GitProblem.REFUSED)
        return bytes(printed)
