"""Clusters that are named in `runward.toml`."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from runward._core.arguments import nearest
from runward._core.errors import UsageError
from runward.backends._cluster import Cluster

FILE_NAME = "runward.toml"
MAX_FILE_BYTES = 1024 * 1024


def config_files() -> list[Path]:
    """The user's, and then the project's: the nearest one, from the working directory up."""
    home = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser()
    nearby = (folder / FILE_NAME for folder in (Path.cwd(), *Path.cwd().parents))
    project = next((path for path in nearby if os.path.isfile(path) and _is_trusted(path)), None)
    found = (home / "runward" / FILE_NAME, project)
    return [path for path in dict.fromkeys(found) if path and os.path.isfile(path)]


def _is_trusted(path: Path) -> bool:
    """It holds commands, and anyone can leave a file in a folder such as /tmp."""
    return path.stat().st_uid in (0, os.getuid()) or not path.parent.stat().st_mode & 0o002


def named_clusters() -> dict[str, Cluster]:
    """Where both files set a key of one cluster, the project's wins."""
    tables: dict[str, dict[str, Any]] = {}
    sources: dict[str, list[str]] = {}
    for path in config_files():
        for name, table in _read(path).items():
            tables[name] = tables.get(name, {"scheduler": name}) | table
            sources.setdefault(name, []).append(str(path))
    clusters = {}
    for name, table in tables.items():
        try:
            clusters[name] = Cluster(**table)
        except UsageError as error:
            problem = str(error).replace("Cluster has no argument", "there is no key")
            raise UsageError(
                f"{' or '.join(sources[name])}, [clusters.{name}]: {problem}"
            ) from None
    return clusters


def _quoted(source: str, error: Exception) -> str:
    """The line at fault, with curly quotes and invisible characters spelled out."""
    if not (place := re.search(r"at line (\d+)", str(error))):
        return ""
    line = source.split("\n")[int(place[1]) - 1]
    return f': {line!a:.120}. Text goes in straight quotes, as in queue = "main"'


def _read(path: Path) -> dict[str, dict[str, Any]]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than 1 MiB")
    try:
        source = path.read_text(encoding="utf-8-sig")
        document = tomllib.loads(source)
    except UnicodeDecodeError:
        raise UsageError(f"{path} must be saved as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}{_quoted(source, error)}") from None
    form = "a cluster's keys go under a heading such as [clusters.NAME]"
    for key in document.keys() - {"clusters"}:
        raise UsageError(f"{path}: there is no key {key!r} ({nearest(key, ['clusters'])}); {form}")
    clusters = document.get("clusters", {})
    if not isinstance(clusters, dict) or not all(isinstance(t, dict) for t in clusters.values()):
        raise UsageError(f"{path}: {form}")
    return clusters
