"""Modules get their text from the snapshot, and keep the project's paths."""

import importlib.machinery as machinery
import importlib.util
import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType

from runward._store.code.frozen.copies import Copies, active, read

_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)
_pythons_get_code = SourceFileLoader.get_code


def serve(copies: Copies) -> None:
    _hook()
    active.append(copies)
    for entry in list(sys.path_importer_cache):
        if isinstance(entry, str) and _has_copies(entry):
            sys.path_importer_cache.pop(entry, None)


@contextmanager
def serving(copies: Copies | None) -> Iterator[None]:
    """For a controller, whose process may be the user's own."""
    if copies:
        serve(copies)
    try:
        yield
    finally:
        if copies:
            active.remove(copies)


@cache
def _hook() -> None:
    """The class is changed, since editable installs and `spec_from_file_location` make loaders."""
    SourceFileLoader.get_code = _get_code  # type: ignore[assignment,method-assign]
    sys.path_hooks.insert(0, _finder_for)


def quote_as(file: str, lines: list[str]) -> None:
    """From now on, tracebacks quote these lines and not the file as it may have become."""
    linecache.cache[file] = (0, None, lines, file)


def quote(file: str, text: bytes) -> None:
    with suppress(SyntaxError, ValueError):  # Compiling it will say more.
        lines = importlib.util.decode_source(text).removesuffix("\n").split("\n")
        quote_as(file, [f"{line}\n" for line in lines])


def frozen_text(path: str) -> bytes | None:
    """The text of a Python file as it was, or None if the file itself is to be read."""
    for copies in active[-1:]:
        before = read(path) if copies.may_hold(path) else None  # An edit may come at any moment.
        if edited := copies.to_read(path):
            return read(edited)
        if copies.has_copy(path):
            return before
    return None


def _get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
    path = os.fspath(loader.path)
    if (text := frozen_text(path)) is None:
        return _pythons_get_code(loader, name)
    if any(copies.attempt for copies in active):  # A controller's process outlives the run.
        quote(path, text)
    if text == read(path) and not _has_doubtful_bytecode(path):
        code = _pythons_get_code(loader, name)
        if text == read(path):
            return code
    return loader.source_to_code(text, path)


def _has_doubtful_bytecode(path: str) -> bool:
    """Python misses an edit that keeps a file's size and the second of its last change."""
    with suppress(OSError):
        compiled_at = os.stat(importlib.util.cache_from_source(path)).st_mtime
        return 0 <= os.stat(path).st_mtime - compiled_at < 1
    return False


def _places(entry: str) -> set[str]:
    return {os.path.abspath(entry), os.path.realpath(entry)}


def _has_copies(entry: str) -> bool:
    """The quick test comes first, as each new worker asks this of every folder that it knows."""
    return any(c.may_hold(f"{entry}/any.py") and _places(entry) & c.folders for c in active[-1:])


def _finder_for(entry: str) -> FileFinder:
    if not _has_copies(entry):
        raise ImportError("the snapshot has no such folder", path=entry)
    return _Finder(entry, *_LOADERS)


class _Finder(FileFinder):
    """Also finds modules that have been moved or deleted, as by a checkout of another branch."""

    @cached_property
    def _folders(self) -> set[str]:
        return _places(self.path)

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        spec, name = super().find_spec(fullname, target), fullname.rpartition(".")[2]
        if spec and isinstance(spec.loader, machinery.ExtensionFileLoader):
            return spec
        for copies in active[-1:]:
            for file in (os.path.join(name, "__init__.py"), f"{name}.py"):
                if any(copies.lists(os.path.join(folder, file)) for folder in self._folders):
                    path = os.path.join(self.path, file)
                    return importlib.util.spec_from_file_location(fullname, path)
            if not spec and any(os.path.join(f, name) in copies.folders for f in self._folders):
                spec = ModuleSpec(fullname, None)
                spec.submodule_search_locations = [os.path.join(self.path, name)]
        return spec
