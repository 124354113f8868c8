"""Checking the parts of a job: its cluster, its script, its inputs and its outputs."""

import codecs
import difflib
import glob
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from runward._core.arguments import texts
from runward._core.errors import UsageError
from runward._launch.cluster.launcher import scheduler_for
from runward._store.folder import StrPath
from runward.backends import Cluster, Local
from runward.backends._cluster import cluster_spec
from runward.backends._named import named_clusters

MAX_SCRIPT_BYTES = 4 * 1024 * 1024

_DIRECTIVE = re.compile(rb"^(#SBATCH|#PBS|#BSUB|#\$)[ \t]+-", re.MULTILINE)
_OPENS = re.compile(r"(?:^|[;&|])\s*(?:if|for|while|until|case)\s|\{$|<<-? *['\"]?\w", re.MULTILINE)
_CLOSES = re.compile(r"(?:^|;)\s*(?:(?:fi|done|esac)\b|\})", re.MULTILINE)


def find_cluster(backend: Cluster | Local | str) -> Cluster:
    if isinstance(backend, Cluster):
        return backend
    if not isinstance(backend, str | Local):
        raise UsageError(f"backend must be a Cluster or a name, not {type(backend).__name__}")
    name, named = backend if isinstance(backend, str) else "local", named_clusters()
    cluster = named.get(name) or Cluster("direct" if name == "local" else name)
    try:
        scheduler_for(cluster_spec(cluster))
    except UsageError as error:
        if name in named:
            is_unset = str(error).startswith(f"there is no scheduler {name!r}")
            advice = '. Set one, as in scheduler = "slurm"' if is_unset else ""
            raise UsageError(f"runward.toml, [clusters.{name}]: {error}{advice}") from None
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
    # Where lines end in a line feed, a carriage return elsewhere is the script's own.
    newline = rb"\r*\n|\r$" if b"\n" in data else rb"\r"
    script = re.sub(newline, b"\n", data.removeprefix(codecs.BOM_UTF8)).lstrip()
    script = script.removesuffix(b"\n") + b"\n"
    if not script.strip():
        raise UsageError(f"the script {path} is empty")
    if Path(path).suffix == ".py" and not script.startswith(b"#!"):
        raise UsageError(f"{path} has no #! line: add one, or give the command `python {path}`")
    return script


def directive_prefixes(script: bytes) -> list[str]:
    return sorted({prefix.decode() for prefix in _DIRECTIVE.findall(script)})


def check_command(words: tuple[str, ...]) -> None:
    """The program may exist only on the cluster, so only the usual slips are caught."""
    if not words or not words[0].strip():
        raise UsageError("the command is empty")
    program = words[0]
    if "/" in program.split()[0] or shutil.which(program):
        return
    if os.path.isfile(program):
        raise UsageError(
            f"{program!r} is a file here, and not on the PATH. To submit it as a script, give it "
            f"with no `--` (in Python, with no list). To run it as a program, write ./{program}"
        )
    if len(program.split()) > 1:
        raise UsageError(
            f"{program!r} would be taken for a program's name: give its words one by one or, "
            "if it needs a shell, put `bash -c` before it"
        )


def lines_of(name: str, value: str | Sequence[str]) -> tuple[str, ...]:
    """One string is taken line by line. The items of a list stay whole."""
    items = value.split("\n") if isinstance(value, str) else value
    lines = (line.replace("\r\n", "\n").strip() for line in texts(name, items))
    return tuple(line for line in lines if line)


def setup_lines(value: str | Sequence[str]) -> tuple[str, ...]:
    """Each is run and checked by itself, so a command that spans lines has to stay together."""
    if not isinstance(value, str):
        return lines_of("setup", value)
    commands = [""]
    for line in value.replace("\r\n", "\n").split("\n"):
        command = commands[-1] = f"{commands[-1]}{line}\n"
        is_open = len(_OPENS.findall(command)) > len(_CLOSES.findall(command))
        if not (is_open or line.rstrip().endswith(("\\", "&&", "|"))):
            commands.append("")
    return lines_of("setup", commands)


def find_inputs(inputs: Sequence[StrPath], storage: Path) -> dict[str, str]:
    """By its name in the job's folder, where each is now. One from below here keeps its path."""
    found: dict[str, str] = {}
    for given in map(os.path.expanduser, texts("inputs", inputs)):
        if not (matches := [given] if os.path.exists(given) else sorted(glob.glob(given))):
            raise UsageError(f"the input {given!r} does not exist")
        for path in (Path(os.path.abspath(match)) for match in matches):
            if not ((path.is_file() or path.is_dir()) and os.access(path, os.R_OK)):
                raise UsageError(f"the input {given!r} is not a file or folder that can be read")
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
        if re.search(r"%[AJajx](?![a-z])", pattern):
            raise UsageError(
                f"an output is a file to copy back, so the % in {pattern!r} is not filled in: "
                "write * for it. The job's log is kept anyway, and a directive can move it"
            )
    return patterns
