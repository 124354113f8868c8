"""Which of a project's files go to a cluster, and which stay behind."""

import hashlib
import os
import stat
import subprocess
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from runward._model.errors import UsageError
from runward._store.code.frozen.kinds import is_secret
from runward._store.code.selection import WHOLE, is_not_source
from runward._store.folder import is_run

LARGE_BYTES = 10 * 2**20
"""A larger file is data. So is a folder that has more than this and no code."""
MANY_FILES = 2_000
_MAX_DATA_FOLDERS = 20
_CODE_SUFFIXES = (".py", ".sh")


class _Found(NamedTuple):
    files: dict[str, os.stat_result]
    large: list[str]
    has_code: bool


class Project:
    """Data stays behind whole or goes whole, since part of a dataset would pass for all of it."""

    def __init__(self, root: str, inputs: Sequence[str]) -> None:
        """`inputs` are full paths inside the root. They go, whatever they are."""
        if Path.home().resolve().is_relative_to(root):
            raise UsageError(
                f"{root} would be sent to the cluster whole: give the project a folder of its own"
            )
        self.root, self._ignored = root, set[str]()
        self.key = f"{os.path.basename(root)[:60]}-{_hash(os.fsencode(root))[:8]}"
        ups = [up for up in (Path(root), *Path(root).parents) if not Path.home().is_relative_to(up)]
        if any((up / ".git").exists() for up in ups):
            self._ask_git(root)
        found, large, _ = self._walk(root, is_root=True)
        self._check_size(found)
        for path in inputs:
            found |= _all_files(path)
        self.files = {os.path.relpath(path, root): status for path, status in found.items()}
        self.large = [
            os.path.relpath(path, root)
            for path in large
            if not any(Path(path).is_relative_to(each) for each in inputs)
        ]

    def digest(self, name: str) -> str | None:
        """None for a file that isn't there. A large one is known by its size and its time."""
        with suppress(OSError):
            status = self.files.get(name) or os.stat(f"{self.root}/{name}")
            if status.st_size > LARGE_BYTES:
                return f"{status.st_size}-{status.st_mtime_ns}"
            with open(f"{self.root}/{name}", "rb") as file:
                return _hash(file.read())[:16] + "x" * is_executable(status)
        return None

    def _ask_git(self, folder: str) -> None:
        command = ["git", "ls-files", "-z", "--others", "--ignored", "--exclude-standard"]
        try:
            done = subprocess.run([*command, "--directory"], cwd=folder, capture_output=True)
        except FileNotFoundError:
            raise UsageError(
                "git is needed to tell which of the project's files it ignores"
            ) from None
        if done.returncode:
            raise UsageError(f"git can't list {folder}: {done.stderr.decode(errors='replace')}")
        names = os.fsdecode(done.stdout).split("\0")
        self._ignored |= {os.path.normpath(f"{folder}/{name}") for name in names if name}

    def _walk(self, folder: str, *, is_root: bool = False) -> _Found:
        entries = []
        with suppress(PermissionError), os.scandir(folder) as listing:
            entries = list(listing)
        names = {entry.name for entry in entries}
        if not is_root and (is_not_source(folder, names) or is_run(Path(folder))):
            return _Found({}, [], False)
        if not is_root and ".git" in names:
            self._ask_git(folder)
        entries = [entry for entry in entries if entry.path not in self._ignored]
        has_code = is_root or any(entry.name.endswith(_CODE_SUFFIXES) for entry in entries)
        own = [each for each in entries if each.is_file() and not _is_private(each.name)]
        if len(own) > MANY_FILES and not has_code:
            return _Found({}, [folder], False)
        found = {entry.path: entry.stat() for entry in own}
        kinds = {Path(path).suffix for path in found if found[path].st_size > LARGE_BYTES}
        large = sorted(path for path in found if Path(path).suffix in kinds - {*_CODE_SUFFIXES})
        for path in large:
            del found[path]
        for entry in entries:
            if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                below = self._walk(entry.path)
                found |= below.files
                large += below.large
                has_code |= below.has_code
            if not has_code and len(large) > _MAX_DATA_FOLDERS:
                break
        size = sum(status.st_size for status in found.values())
        if not has_code and (large or size > LARGE_BYTES or len(found) > MANY_FILES):
            return _Found({}, [folder], False)
        return _Found(found, large, has_code)

    def _check_size(self, found: dict[str, os.stat_result]) -> None:
        weights: Counter[str] = Counter()
        for path, status in found.items():
            weights[os.path.dirname(path)] += 1 if len(found) > WHOLE.files else status.st_size
        if len(found) > WHOLE.files or weights.total() > WHOLE.size:
            raise UsageError(
                f"the project is over {WHOLE.size // 2**20} MiB or {WHOLE.files:,} files, with the "
                f"most in {weights.most_common(1)[0][0]}. Have git ignore what the cluster doesn't "
                "need, and name as inputs what it does"
            )


def is_executable(status: os.stat_result) -> bool:
    return bool(status.st_mode & stat.S_IXUSR)


def _is_private(name: str) -> bool:
    return is_secret(name) or name in (".git", ".DS_Store", ".netrc") or name.endswith(".pem")


def _all_files(path: str) -> dict[str, os.stat_result]:
    below = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    return {each: os.stat(each) for each in (path, *below) if os.path.isfile(each)}


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
