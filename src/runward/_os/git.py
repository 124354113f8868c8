"""Asking git what a project's files are, within limits, and without writing to its repository."""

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
        found = replace(found, remote=_remote(git))
        changed, untracked = _status(git, os.path.relpath(main, root))
        secret = [name for name in changed if is_secret(name)]
        found = replace(
            found,
            changed_count=len(changed),
            changed=_first(changed),
            untracked_count=len(untracked),
            untracked=_first(untracked),
            withheld=_first(secret),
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


def _remote(git: "_Git") -> str:
    """`git remote` would apply `insteadOf`, in which tokens are often kept."""
    listed = git.ask("config", "-z", "--get-regexp", r"^remote\..*\.url$", may_fail=True)
    urls = dict(each.partition("\n")[::2] for each in os.fsdecode(listed).split("\0"))
    return printable(
        without_credentials(urls.get("remote.origin.url") or next(iter(urls.values())))
    )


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

    def ask(self, *arguments: str, may_fail: bool = False, limit: float = float("inf")) -> bytes:
        """Git is ended once it has printed more than `limit`, with any filter that it runs."""
        try:
            process = subprocess.Popen(
                ["git", "-C", self.root, *arguments],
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
