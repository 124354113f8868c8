"""Checking the parts of a job: its script, its inputs and its outputs."""

import codecs
import glob
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from runward._model.errors import UsageError
from runward._model.spec import JobSpec
from runward._store import files
from runward._store.code.contents import CODE_SUFFIXES, digest_of
from runward._store.folder import StrPath
from runward._values.arguments import texts
from runward._values.fingerprint import digest
from runward.schedulers import Scheduler

MAX_SCRIPT_BYTES = 4 * 1024 * 1024
MAX_SUSPECTS = 200

_DIRECTIVE = re.compile(r"[ \t\xa0]*(#SBATCH|#PBS|#BSUB|#\$)[ \t\xa0]+-", re.IGNORECASE)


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
    _check_interpreter(path, os.fsdecode(script.partition(b"\n")[0]))
    return script


def _check_interpreter(path: StrPath, first_line: str) -> None:
    """It may exist only on the cluster, but the kernel takes this line exactly as it is."""
    if re.match(r"#!([ \t]*[^/ \t]|.*[\xa0\u200b])", first_line):
        raise UsageError(
            f"the first line of {path}, {first_line!a:.80}, must give a program's full path in "
            "plain characters, as in #!/bin/bash"
        )


def ignored_directives(scheduler: Scheduler, script: bytes) -> Iterator[tuple[str, str]]:
    """The lines that look like directives and are not, each with the reason."""
    lines = os.fsdecode(script).partition("<<")[0].split("\n")  # A heredoc may hold another job.
    suspects = [(at, found) for at, line in enumerate(lines) if (found := _DIRECTIVE.match(line))]
    for at, found in suspects[:MAX_SUSPECTS]:
        line, proper = lines[at], f"{found[1].upper()} {lines[at][found.end() - 1 :]}"
        code = next((text for text in lines[:at] if text.strip()[:1] not in ("", "#")), "")
        if not scheduler.read_request(proper).directives:
            yield line, f"{found[1]} is another scheduler's"
        elif not scheduler.read_request(line).directives:
            yield line, f"{found[1].upper()} must begin its line, in capitals"
        elif not scheduler.read_request(f"{code}\n{line}").directives:
            yield line, "directives must come before the first command"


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


def contents_of(spec: JobSpec) -> dict[str, str]:
    """Any other file that the arguments name may be an output. Large inputs go by size and time."""
    code = [word for word in spec.argv if word.endswith(CODE_SUFFIXES) and os.path.isfile(word)]

    def describe(path: str) -> str:
        with suppress(OSError):
            return digest_of(path) or f"{os.path.getsize(path)} {os.path.getmtime(path)}"
        return ""

    def describe_all(path: str) -> str:
        names = sorted(files.names_below(path)) if os.path.isdir(path) else None
        below = (f"{name} {describe(f'{path}/{name}')}" for name in names or () if name[-1] != "/")
        return describe(path) if names is None else digest("\n".join(below))

    return {path: describe_all(path) for path in (*code, *spec.inputs.values())}
