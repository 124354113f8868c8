"""Describing a function or a script as an experiment, which a run's name then stands for."""

import inspect
import os
import re
import shutil
import sys
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

from runward._core.experiment import NAMED, Experiment, Part, described, of_arguments
from runward._model.spec import TrainSpec
from runward._store.code.contents import CODE_SUFFIXES, digest_of, of_files, of_programs
from runward._store.code.frozen import copies
from runward._store.code.frozen.kinds import is_secret, says_config, says_data
from runward._store.code.source import Source
from runward._values.fingerprint import digest, fields, fingerprint, is_installed
from runward._worker.session import enclosing_trial
from runward.train._captured import of_captured

MAX_CONFIG_FILES = 1000

_THIS_PROCESS = os.urandom(4).hex()
_PACKAGING = ("pyproject.toml", "setup.cfg")
_READS_VARIABLE = re.compile(r"""(?:environ(?:\.get)?|getenv)[(\[]\s*["'](\w+)""")
_QUOTED_NAME = re.compile(r"""["']([A-Z][A-Z0-9_]+)["']""")
_INCIDENTAL = re.compile(
    r"^(SLURM|PBS|LSB|SGE|JOB|MASTER|CUDA|NCCL|OMP|XDG|SSH|RUNWARD)_|^(TMP|TEMP|HOST)"
    r"|^(LD_\w*|PYTHON)?PATH$|^PWD$|KEY|TOKEN|SECRET|PASSWORD"
)
"""Variables that differ from job to job, and those whose digests should not be stored."""


def of_function(
    function: Callable[..., Any],
    config: Any,
    candidates: Any,
    sources: Sequence[Source],
    is_mapped: bool = False,
) -> Experiment:
    """`candidates` are the values that a sweep's space may put into the config, by name.

    A map keeps its values for good, so the data and the environment that it reads count too.
    """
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
    named += [path for source in sources for path in source.named]
    variables = _of_environment(texts)
    if is_mapped:
        variables |= {Part.CLOSURE.key(key.partition(":")[2]): x for key, x in variables.items()}
    return {
        **described(Part.CONFIG, bound),
        **experiment,
        Part.CODE.key("function"): name.rpartition("<locals>.")[2],
        **of_captured(
            body, owner, bound | dict(fields(config) or {}) | candidates, with_data=is_mapped
        ),
        **_of_contents([*named, *mentioned], sources),
        **variables,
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
    code = [path for path in named if file is None and path.endswith(CODE_SUFFIXES)][:1]
    contents = _of_contents(named, sources, set(map(os.path.realpath, [script, *code])))
    experiment = {Part.CODE.key("script"): fingerprint(os.path.basename(script))}
    if file is None:
        programs = [*_script_behind(script), *code]
        experiment |= of_programs(map(_short_name, programs), os.getcwd())
    return experiment | contents | _of_file(file) | of_arguments(arguments)


def of_start(spec: TrainSpec) -> Experiment:
    start = spec.start_from
    meant = start and ", ".join(filter(None, [start.asked, start.superseded_by]))
    return described(Part.CONFIG, {"start_from": meant} if meant else {})


def _script_behind(program: str) -> list[str]:
    with suppress(OSError), open(path := shutil.which(program) or "", "rb") as file:
        return [path] if file.read(2) == b"#!" else []
    return []


def _files_in(arguments: Sequence[str]) -> list[str]:
    words = (word for each in arguments for word in (each, *re.split("[=,@]", each)))
    return [word for word in words if os.path.isfile(word) and not is_secret(word)]


def _of_contents(
    named: Sequence[str], sources: Sequence[Source], left_out: Container[str] = ()
) -> Experiment:
    """The digests of the files that are named, and of the configs that the run may open."""
    configs = [path for source in sources for path in source.configs[:MAX_CONFIG_FILES]]
    paths = (path for path in (*named, *configs) if not path.endswith(_PACKAGING))
    names = (_short_name(path) for path in paths if os.path.realpath(path) not in left_out)
    return {NAMED: "\n".join(map(_short_name, named)), **of_files(names, os.getcwd())}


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
    return {Part.CONTEXT.key(f"${name}"): x for name, x in digests_of_variables(names).items()}


def digests_of_variables(names: Iterable[str]) -> dict[str, str]:
    return {
        name: digest(os.environ[name]) if name in os.environ else "unset"
        for name in sorted(names)
        if not _INCIDENTAL.search(name)
    }


def _of_file(file: str | None) -> Experiment:
    """Code that has no file, as in a notebook, is known by the folder that it runs in."""
    path = os.path.realpath(file if file and os.path.exists(file) else ".")
    return {
        Part.CODE.key("file"): path.encode(errors="backslashreplace").decode(),
        Part.CONTEXT.key("source"): digest_of(path) or digest(path),
    }
