"""Describing a function or a script as an experiment, which a run's name then stands for."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

from msgspec.structs import replace

from runward._core.experiment import INPUTS, NAMED, Experiment, Part, described, of_arguments
from runward._model.spec import TrainSpec
from runward._store import files
from runward._store.code.frozen import copies
from runward._store.code.frozen.kinds import is_secret, says_config, says_data
from runward._store.code.source import Source
from runward._store.folder import Folder
from runward._values.fingerprint import digest, fields, fingerprint, is_installed
from runward._worker.session import enclosing_trial
from runward.train._captured import of_captured

MAX_CONFIG_FILE_BYTES = 1024 * 1024
MAX_CONFIG_FILES = 1000

_THIS_PROCESS = os.urandom(4).hex()
_CODE_SUFFIXES = (".py", ".sh", ".bash", ".R", ".jl", ".pl", ".rb", ".js", ".lua", ".m")
_PACKAGING = ("pyproject.toml", "setup.cfg")
_READS_VARIABLE = re.compile(r"""(?:environ(?:\.get)?|getenv)[(\[]\s*["'](\w+)""")
_QUOTED_NAME = re.compile(r"""["']([A-Z][A-Z0-9_]+)["']""")
_INCIDENTAL = re.compile(
    r"^(SLURM|PBS|LSB|SGE|JOB|MASTER|CUDA|NCCL|OMP|XDG|SSH|RUNWARD)_|^(TMP|TEMP|HOST)"
    r"|^(LD_\w*|PYTHON)?PATH$|^PWD$|KEY|TOKEN|SECRET|PASSWORD"
)
"""Variables that differ from job to job, and those whose digests should not be stored."""


def of_function(function: Callable[..., Any], config: Any, sources: Sequence[Source]) -> Experiment:
    experiment = described(Part.CONFIG, config)
    bound: dict[str, Any] = {}
    function = inspect.unwrap(function, stop=lambda each: isinstance(each, partial))
    while isinstance(function, partial):
        positional = {f"argument {at}": value for at, value in enumerate(function.args, 1)}
        bound = positional | function.keywords | bound
        function = inspect.unwrap(function.func, stop=lambda each: isinstance(each, partial))
    owner = getattr(function, "__self__", None if inspect.isroutine(function) else function)
    body = getattr(function, "__func__", function if owner is None else type(owner).__call__)
    name = getattr(function, "__qualname__", type(function).__qualname__)
    if isinstance(body, FunctionType):
        if body.__name__ == "<lambda>":
            name += f" that uses {', '.join(body.__code__.co_names) or 'no name'}"
        experiment |= _of_file(body.__globals__.get("__file__"))
    trial, texts = enclosing_trial(), _loaded_sources()
    configs = [path for source in sources for path in source.configs if says_config(path)]
    mentioned = [p for p in configs if any(os.path.basename(p) in text for text in texts)]
    named = [file for file in _files_in(sys.argv[1:]) if not says_data(os.path.basename(file))]
    return {
        **described(Part.CONFIG, bound),
        **experiment,
        Part.CODE.key("function"): name.rpartition("<locals>.")[2],
        **of_captured(body, owner, bound | dict(fields(config) or {})),
        **_of_contents([*named, *mentioned], sources),
        **_of_environment(texts),
        Part.CONTEXT.key("command"): digest(repr([sys.argv[1:], trial])),
        Part.CONTEXT.key("process"): f"{_THIS_PROCESS}-{os.getpid()}",
        **({Part.CONTEXT.key("trial"): trial} if trial else {}),
    }


def of_script(
    script: str, file: str | None, arguments: Sequence[str], sources: Sequence[Source]
) -> Experiment:
    """`file` is the script's or the module's own. It is None for a program."""
    named = _files_in(arguments)
    # As in `bash job.sh`, the first file of code that a program is given is what it runs.
    code = [path for path in named if file is None and path.endswith(_CODE_SUFFIXES)][:1]
    contents = _of_contents(named, sources, set(map(os.path.realpath, [script, *code])))
    experiment = {Part.CODE.key("script"): fingerprint(os.path.basename(script))}
    return experiment | contents | _of_file(file) | of_arguments(arguments)


def with_inputs(spec: TrainSpec, folder: Folder) -> TrainSpec:
    """List the files whose change makes another experiment, by what the run has done with them.

    A file that Python did not open may be another program's input or its output. If a script's
    arguments name it, it is an input once it has changed while the run was not live.
    """
    uses = set(os.fsdecode(copies.read(f"{folder.code}/{copies.USES}") or b"").splitlines())
    journal = [f"{folder.journal}/{name}" for name in files.names_in(folder.journal)]
    live_until, prefix = max(map(_modified_at, journal), default=0.0), Part.CONTENT.key("")

    def was(verb: str, name: str) -> bool:
        return f"{verb} {os.path.realpath(name)}" in uses

    def is_input(name: str) -> bool:
        is_named = spec.is_script and name in named and (journal or not says_data(name))
        return was("read", name) or bool(is_named and _modified_at(name) > live_until)

    known = [key.removeprefix(prefix) for key in spec.experiment if key.startswith(prefix)]
    unwritten = [name for name in known if not was("wrote", name)]
    named = [name for name in spec.experiment.get(NAMED, "").split("\n") if name in unwritten]
    lists = {NAMED: "\n".join(named), INPUTS: "\n".join(filter(is_input, unwritten))}
    return replace(spec, experiment=spec.experiment | lists)


def _modified_at(path: str) -> float:
    with suppress(OSError):
        return os.path.getmtime(path)
    return 0.0


def _files_in(arguments: Sequence[str]) -> list[str]:
    words = (word for each in arguments for word in (each, *re.split("[=,@]", each)))
    return [word for word in words if os.path.isfile(word) and not is_secret(word)]


def _of_contents(
    named: Sequence[str], sources: Sequence[Source], left_out: Container[str] = ()
) -> Experiment:
    """The digests of the files that are named, and of the configs that the run may open."""
    configs = [path for source in sources for path in source.configs[:MAX_CONFIG_FILES]]
    experiment = {NAMED: "\n".join(map(_short_name, named))}
    for path in dict.fromkeys([*named, *configs]):
        is_setting = not path.endswith(_PACKAGING) and os.path.realpath(path) not in left_out
        if is_setting and (text := _digest_of(path)):
            experiment[Part.CONTENT.key(_short_name(path))] = text
    return experiment


def _short_name(path: str) -> str:
    """Relative to the working directory if it is inside that, so that a project can be moved."""
    name = os.path.abspath(path).removeprefix(os.path.join(os.getcwd(), ""))
    return name.encode(errors="backslashreplace").decode()


def _loaded_sources() -> list[str]:
    """The texts of the user's modules that this process has imported."""
    found = (getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values()))
    own = (f for f in found if isinstance(f, str) and f.endswith(".py") and not is_installed(f))
    return [(copies.read(file) or b"").decode(errors="replace") for file in own]


def _of_environment(texts: Sequence[str]) -> Experiment:
    """The environment variables that the code reads, but for those that each job or shell sets."""
    names = {name for text in texts for name in _READS_VARIABLE.findall(text)}
    quoted = (text for text in texts if "environ" in text or "getenv" in text)
    names.update(name for text in quoted for name in _QUOTED_NAME.findall(text))
    return {
        Part.CONTEXT.key(f"${name}"): digest(os.environ[name]) if name in os.environ else "unset"
        for name in sorted(names)
        if not _INCIDENTAL.search(name)
    }


def _of_file(file: str | None) -> Experiment:
    """Code that has no file, as in a notebook, is known by the folder that it runs in."""
    path = os.path.realpath(file if file and os.path.exists(file) else ".")
    return {
        Part.CODE.key("file"): path.encode(errors="backslashreplace").decode(),
        Part.CONTEXT.key("source"): _digest_of(path) or digest(path),
    }


def _digest_of(path: str) -> str | None:
    with suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) <= MAX_CONFIG_FILE_BYTES:
            text = Path(path).read_text(encoding="utf-8-sig", errors="backslashreplace")
            return digest(text.strip())
    return None
