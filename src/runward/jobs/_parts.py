"""Checking the parts of a job: its cluster, its script, its inputs and its outputs."""

import codecs
import difflib
import glob
import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from runward import schedulers
from runward._core.arguments import texts
from runward._core.errors import UsageError
from runward._store.folder import StrPath
from runward.backends import Cluster, Local
from runward.backends._named import named_clusters

MAX_SCRIPT_BYTES = 4 * 1024 * 1024


def find_cluster(backend: Cluster | Local | str) -> Cluster:
    if isinstance(backend, Cluster):
        return backend
    if not isinstance(backend, str | Local):
        raise UsageError(f"backend must be a Cluster or a name, not {type(backend).__name__}")
    name, named = backend if isinstance(backend, str) else "local", named_clusters()
    cluster = named.get(name) or Cluster("direct" if name == "local" else name)
    try:
        schedulers.get(cluster.scheduler)
    except UsageError as error:
        if name in named:
            raise UsageError(f"the cluster {name!r} needs a valid `scheduler`: {error}") from None
        close = difflib.get_close_matches(name, named, n=1)
        hint = f"did you mean {close[0]!r}?" if close else ", ".join(named) or "there are none"
        raise UsageError(f"{name!r} is no cluster in runward.toml ({hint}), and {error}") from None
    return cluster


def read_script(path: StrPath) -> bytes:
    """As it would be if it had been saved on Linux."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_SCRIPT_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"can't read the script {os.fspath(path)!r}: {error.strerror}. "
            "A command goes after `--`, or in Python in a list"
        ) from None
    if len(data) > MAX_SCRIPT_BYTES:
        raise UsageError(f"{path} is larger than 4 MiB. To run a program, give it as a command")
    if b"\0" in data:
        raise UsageError(f"{path} is a program or UTF-16 text: give a command, or save it as UTF-8")
    script = b"\n".join(data.removeprefix(codecs.BOM_UTF8).splitlines()).lstrip() + b"\n"
    if not script.strip():
        raise UsageError(f"the script {path} is empty")
    if Path(path).suffix == ".py" and not script.startswith(b"#!"):
        raise UsageError(f"{path} has no #! line: add one, or give the command `python {path}`")
    return script


def shell_lines(name: str, value: str | Sequence[str]) -> tuple[str, ...]:
    """One string is taken line by line. The items of a list stay whole."""
    items = value.splitlines() if isinstance(value, str) else value
    lines = (line.replace("\r\n", "\n").strip() for line in texts(name, items))
    return tuple(line for line in lines if line)


def find_inputs(inputs: Sequence[StrPath], storage: Path) -> dict[str, str]:
    """By its name in the job's folder, where each is now. One from below here keeps its path."""
    found: dict[str, str] = {}
    for given in map(os.path.expanduser, texts("inputs", inputs)):
        if not (matches := [given] if os.path.exists(given) else sorted(glob.glob(given))):
            raise UsageError(f"the input {given!r} does not exist")
        for path in (Path(os.path.abspath(match)) for match in matches):
            if storage.is_relative_to(path):
                raise UsageError(f"the input {given!r} holds the run itself: name what is in it")
            name = str(
                path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path.name
            )
            if found.setdefault(name, str(path)) != str(path):
                raise UsageError(f"the inputs {found[name]} and {path} would both be {name!r}")
    return found


def check_outputs(outputs: Sequence[StrPath]) -> tuple[str, ...]:
    patterns = texts("outputs", outputs)
    for pattern in patterns:
        path = PurePosixPath(pattern)
        if not pattern or path.is_absolute() or ".." in path.parts or pattern.startswith("~"):
            raise UsageError(f"an output must be below the job's directory, unlike {pattern!r}")
    return patterns
