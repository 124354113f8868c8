"""Which of a project's files go to a cluster, and which stay behind."""

import hashlib
import os
import stat
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from runward._model.errors import UsageError
from runward._protocol import remote as p
from runward._store.code.frozen.kinds import (
    SOURCE_SUFFIXES,
    is_named_like_key,
    is_vault,
    says_config,
)
from runward._store.code.selection import WHOLE, is_not_source
from runward._store.folder import is_run

LARGE_BYTES = 10 * 2**20
"""A larger file is data. So is a folder that has more than this and no code."""
MANY_FILES = 2_000
_MAX_DATA_FOLDERS = 20
_CODE_SUFFIXES = (".py", ".sh")
_NEVER = (".git", ".DS_Store")


class _Found(NamedTuple):
    files: dict[str, os.stat_result]
    data: list[str]
    has_code: bool


class Project:
    """Data stays behind whole or goes whole, since part of a dataset would pass for all of it."""

    def __init__(self, root: str, inputs: Sequence[str]) -> None:
        """`inputs` are full paths inside the root. They go, whatever they are."""
        if Path.home().resolve().is_relative_to(root):
            raise UsageError(
                f"{root} would be sent to the cluster whole: give the project a folder of its own"
            )
        self.root, self._inputs, self._ignored = root, inputs, set[str]()
        self.key = f"{os.path.basename(root)[:60]}-{_hash(os.fsencode(root))[:8]}"
        self._secrets, self._empty = list[str](), list[str]()
        ups = [up for up in (Path(root), *Path(root).parents) if not Path.home().is_relative_to(up)]
        if any((up / ".git").exists() for up in ups) and _git(root, "check-ignore", ".") is None:
            self._ask_git(root)
        found, data, _ = self._walk(root, is_root=True)
        self._check_size(found)
        below = [each for path in inputs for each in _files_below(path)]
        self._shared = {each for each in below if not each.endswith((*SOURCE_SUFFIXES, ".sh"))}
        sent = (*found, *below, *filter(os.path.isfile, inputs))
        self.files = {os.path.relpath(path, root) for path in sent}
        if odd := next((name for name in self.files if not _is_text(name)), None):
            raise UsageError(f"the name {odd!r} is not UTF-8: rename it, or have git ignore it")
        self.data = self._left(data)
        self.secrets = self._left(self._secrets)
        self.empty_folders = self._left(self._empty, data)

    def described(self) -> dict[str, p.Sent]:
        """The files as they are now. One that has just been deleted is left out."""
        found = {}
        for name in self.files:
            with suppress(FileNotFoundError):
                is_executable = bool(os.stat(path := f"{self.root}/{name}").st_mode & stat.S_IXUSR)
                found[name] = p.Sent(self.digest(name), is_executable, path in self._shared)
        return found

    def digest(self, name: str) -> str:
        """A large file is not read: it is known by its place and its times."""
        status = os.stat(path := f"{self.root}/{name}")
        if status.st_size > LARGE_BYTES:
            known_by = repr((path, status.st_ino, status.st_mtime_ns, status.st_ctime_ns))
            return f"{_hash(known_by.encode())}-{status.st_size}"
        return digest_of(Path(path).read_bytes())

    def _left(self, paths: Iterable[str], also_in: Iterable[str] = ()) -> list[str]:
        """The names of those paths that are in no input."""
        folders = (*self._inputs, *also_in)
        apart = (x for x in paths if not any(Path(x).is_relative_to(each) for each in folders))
        return sorted(os.path.relpath(path, self.root) for path in apart)

    def _ask_git(self, folder: str) -> None:
        ignored = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        names = (_git(folder, *ignored) or "").split("\0")
        self._ignored |= {os.path.normpath(f"{folder}/{name}") for name in names if name}

    def _walk(self, folder: str, *, is_root: bool = False) -> _Found:
        try:
            with os.scandir(folder) as listing:
                entries = list(listing)
        except PermissionError:
            return _Found({}, [folder], False)
        names = {entry.name for entry in entries}
        if not is_root and (is_not_source(folder, names) or is_run(Path(folder))):
            return _Found({}, [], False)
        if not is_root and ".git" in names:
            self._ask_git(folder)
        self._empty += [folder] * (not is_root and not names)
        entries = [x for x in entries if x.path not in self._ignored and x.name not in _NEVER]
        has_code = is_root or any(entry.name.endswith(_CODE_SUFFIXES) for entry in entries)
        if len(entries) > MANY_FILES and not has_code:
            return _Found({}, [folder], False)
        secrets = {entry.path for entry in entries if _is_secret(entry)}
        self._secrets += secrets
        entries = [entry for entry in entries if entry.path not in secrets]
        found = {entry.path: entry.stat() for entry in entries if entry.is_file()}
        data = _large_with_their_like(found)
        for path in data:
            del found[path]
        for entry in entries:
            if entry.is_dir() and not entry.name.startswith("."):
                below = (
                    _Found({}, [entry.path], False)
                    if entry.is_symlink()
                    else self._walk(entry.path)
                )
                found |= below.files
                data += below.data
                has_code |= below.has_code
            if not has_code and len(data) > _MAX_DATA_FOLDERS:
                break
        size = sum(status.st_size for status in found.values())
        if not has_code and (data or size > LARGE_BYTES or len(found) > MANY_FILES):
            return _Found({}, [folder], False)
        return _Found(found, data, has_code)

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


def digest_of(data: bytes) -> str:
    return f"{_hash(data)}-{len(data)}"


def _git(folder: str, *arguments: str) -> str | None:
    """None where git answers no."""
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True)
    except FileNotFoundError:
        raise UsageError("git is needed to tell which of the project's files it ignores") from None
    if done.returncode > 1:
        raise UsageError(f"git can't list {folder}: {done.stderr.decode(errors='replace')}")
    return None if done.returncode else os.fsdecode(done.stdout)


def _is_secret(entry: os.DirEntry[str]) -> bool:
    """`password_0001.png` is a sample of a dataset, and `secrets.py` is code."""
    if entry.is_dir():
        return is_vault(entry.name) and not _has_python(entry.path)
    return is_named_like_key(entry.name)


def _has_python(folder: str) -> bool:
    return any(Path(folder).glob("*.py"))


def _large_with_their_like(found: dict[str, os.stat_result]) -> list[str]:
    """The shards of a dataset have one suffix, and the last may be small. A config is no shard."""
    large = {path for path in found if found[path].st_size > LARGE_BYTES}
    kinds = {Path(path).suffix for path in large}
    alike = (x for x in found if Path(x).suffix in kinds - {""} and not _is_small_source(x))
    return sorted(x for x in {*large, *alike} if not x.endswith(_CODE_SUFFIXES))


def _is_small_source(path: str) -> bool:
    name = os.path.basename(path)
    return says_config(name) or name.startswith("requirements")


def _files_below(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Links are followed, as a dataset may be made of them, but not back to a folder above."""
    if os.path.isdir(folder) and (real := os.path.realpath(folder)) not in above:
        for path in (os.path.join(folder, name) for name in os.listdir(folder)):
            yield from [path] if os.path.isfile(path) else _files_below(path, (*above, real))


def _is_text(name: str) -> bool:
    return name.encode(errors="replace").decode() == name


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
