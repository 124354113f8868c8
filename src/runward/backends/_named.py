"""Clusters that are named in `runward.toml`."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from runward._model.errors import UsageError
from runward._values.arguments import nearest
from runward._values.unsupported import UnknownArgumentError
from runward.backends._cluster import Cluster

FILE_NAME = "runward.toml"
MAX_FILE_BYTES = 1024 * 1024

_NAME_KEYS = {"scheduler", "host", "queue", "account", "qos"}
_SYNTAX_HINTS = (
    (r"[\xa0\u2000-\u200f\u202f\u2060\ufeff]", "It has an invisible character: type it again"),
    (r"^\s*[\w-]+\s*:", "A key and its value have = between them"),
    (r"=\s*(True|False|yes|no)\b", "Write true or false"),
    (r'=\s*"[^"]*\\', "Text with a backslash goes in single quotes"),
    (r"=\s*(true|false|[1-9][\d.]*)\s*$", ""),
    (r"=\s*[^\s\"'\[]|[\u2018-\u201f]", 'Text goes in straight quotes, as in queue = "main"'),
)


def config_files() -> list[Path]:
    """Return the user's file, then the project's: the nearest from the working directory up."""
    nearby = (folder / FILE_NAME for folder in (Path.cwd(), *Path.cwd().parents))
    project = next((path for path in nearby if os.path.isfile(path) and _is_trusted(path)), None)
    found = (_users_file(), project)
    return [path for path in dict.fromkeys(found) if path and os.path.isfile(path)]


def where_named() -> str:
    """Name the files that were read or, if there are none, where they were looked for."""
    if found := config_files():
        return " or ".join(map(str, found))
    return f"a {FILE_NAME} (you have none in {Path.cwd()} or above it, nor at {_users_file()})"


def _users_file() -> Path:
    home = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser()
    return home / "runward" / FILE_NAME


def _is_trusted(path: Path) -> bool:
    """The file holds commands, so another user's in a folder such as /tmp is passed over."""
    return path.stat().st_uid in (0, os.getuid()) or not path.parent.stat().st_mode & 0o002


def named_clusters() -> dict[str, Cluster]:
    """Read the clusters. Where both files set a key of one cluster, the project's wins."""
    tables: dict[str, dict[str, Any]] = {}
    sources: dict[str, list[str]] = {}
    for path in config_files():
        for name, table in _read(path).items():
            tables[name] = tables.get(name, {"scheduler": name}) | _trimmed(table)
            sources.setdefault(name, []).append(str(path))
    clusters = {}
    for name, table in tables.items():
        try:
            clusters[name] = Cluster(**table)
        except UsageError as error:
            where, problem = " or ".join(sources[name]), str(error)
            if isinstance(error, UnknownArgumentError):
                _, key, advice = error.args
                problem = f"there is no key {key!r}: {advice}"
            raise UsageError(f"{where}, [clusters.{name}]: {problem}") from None
    return clusters


def _trimmed(table: dict[str, Any]) -> dict[str, Any]:
    """Strip spaces from names, and take a number, such as an account's, as its text."""
    names = {key: table[key] for key in _NAME_KEYS & table.keys() if type(table[key]) in (str, int)}
    return table | {key: str(value).strip() for key, value in names.items()}


def _quoted(source: str, error: Exception) -> str:
    """Quote the line at fault, with curly quotes and invisible characters spelled out."""
    if not (place := re.search(r"at line (\d+)", str(error))):
        return ""
    line = source.split("\n")[int(place[1]) - 1]
    hint = next((hint for pattern, hint in _SYNTAX_HINTS if re.search(pattern, line)), "")
    return f": {line!a:.120}" + (hint and f". {hint}")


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
