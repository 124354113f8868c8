"""The installed packages, by their folders' names. `importlib.metadata` would parse each one."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

import msgspec

from runward._model.provenance import Package

Stamps = tuple[tuple[str, int], ...]
"""The folders of a `sys.path`, each with a time that an installation there changes."""


def stamps_of(sys_path: Iterable[str]) -> Stamps:
    found = []
    for folder in sys_path:
        with suppress(OSError):
            found.append((folder, os.stat(folder).st_mtime_ns))
    return tuple(found)


def installed(stamps: Stamps) -> dict[str, Package]:
    """By their names as PyPI spells them. Of two with one name, an import finds the first."""
    found: dict[str, Package] = {}
    for stamp in stamps:
        with suppress(OSError):
            found = _in_folder(*stamp) | found
    return dict(sorted(found.items()))


@lru_cache(maxsize=64)
def _in_folder(folder: str, _changed_at: int) -> dict[str, Package]:
    found = {}
    for entry in sorted(name for name in os.listdir(folder) if name.endswith("-info")):
        stem, _, kind = entry.rpartition(".")
        if kind in ("dist-info", "egg-info") and stem.isascii() and stem[:1].isalnum():
            name, version, *_rest = *stem.split("-"), ""
            package = _package(f"{folder}/{entry}", version)
            found[name.replace("_", "-").replace(".", "-").lower()] = package
    return found


def _package(path: str, version: str) -> Package:
    """Where it came from is never taken, as that URL may hold a password."""
    if not version:
        with suppress(OSError), open(f"{path}/PKG-INFO", errors="replace") as lines:
            version = next((x[8:].strip() for x in lines if x.startswith("Version:")), "")
    with (
        suppress(OSError, ValueError, AttributeError, msgspec.DecodeError),
        open(f"{path}/direct_url.json", "rb") as file,
    ):
        source = msgspec.json.decode(file.read())
        commit = str(source.get("vcs_info", {}).get("commit_id", ""))
        return Package(version, commit, bool(source.get("dir_info", {}).get("editable")))
    return Package(version)
