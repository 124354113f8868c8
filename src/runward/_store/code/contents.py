"""The files that are part of an experiment: their digests, and which of them the run reads."""

import io
import os
import re
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from runward._core.experiment import INPUTS, NAMED, PROGRAM, SOURCE, Experiment, Part
from runward._model.spec import TrainSpec
from runward._store import files
from runward._store.code.frozen.kinds import MAX_CONFIG_BYTES, says_data
from runward._store.code.uses import Uses
from runward._store.folder import Folder
from runward._values.fingerprint import digest

CODE_SUFFIXES = (".py", ".sh", ".bash", ".R", ".jl", ".pl", ".rb", ".js", ".lua", ".m")
_INSTALLED = re.compile(r"(/.*)?/s?bin/[^/]+")


def digest_of(path: str, *, as_it_is: bool = False) -> str | None:
    """None for what is too large to be a config, or is no file.

    A worker gets the digest of the snapshot's copy, unless it asks for the file `as_it_is`.
    """
    with suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) <= MAX_CONFIG_BYTES:
            with io.FileIO(path) if as_it_is else open(path, "rb") as file:
                text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace").read()
            return digest(text.strip())
    return None


def of_files(names: Iterable[str], cwd: str) -> Experiment:
    digests = {name: digest_of(os.path.join(cwd, name)) for name in names}
    return {Part.CONTENT.key(name): text for name, text in digests.items() if text}


def of_programs(names: Iterable[str], cwd: str) -> Experiment:
    digests = {name: digest_of(os.path.join(cwd, name), as_it_is=True) for name in names}
    return {PROGRAM + name: text for name, text in digests.items() if text}


def with_programs_now(spec: TrainSpec) -> Experiment:
    """The experiment, with the scripts that every attempt runs as they are at that time."""
    names = (key.removeprefix(PROGRAM) for key in spec.experiment if key.startswith(PROGRAM))
    return spec.experiment | of_programs(names, spec.origin.cwd)


def edited_program(spec: TrainSpec) -> str | None:
    """The name of such a script, if it is no longer the one that the run was started with.

    An installed one, such as `/usr/bin/gunzip`, may differ from host to host with no edit.
    """
    edited = with_programs_now(spec).items() - spec.experiment.items()
    names = sorted(key.removeprefix(PROGRAM) for key, _ in edited)
    return next((x for x in names if spec.is_local or not _INSTALLED.fullmatch(x)), None)


def with_files_now(spec: TrainSpec) -> Experiment:
    """The experiment that a new snapshot would give."""
    source = digest_of(spec.experiment.get(Part.CODE.key("file"), ""))
    now = of_files(files_in(spec.experiment), spec.origin.cwd)
    return with_programs_now(spec) | now | ({SOURCE: source} if source else {})


def files_in(experiment: Experiment) -> list[str]:
    prefix = Part.CONTENT.key("")
    return [key.removeprefix(prefix) for key in experiment if key.startswith(prefix)]


def with_inputs(spec: TrainSpec, folder: Folder) -> TrainSpec:
    """List the files whose change makes another experiment, by what the run has done with them.

    A file that Python did not open may be another program's input or its output. If a script's
    arguments name it, it is an input once it has changed while the run was not live.
    """
    uses = Uses(spec, folder)
    journal = [f"{folder.journal}/{name}" for name in files.names_in(folder.journal)]
    live_until = max(map(_modified_at, journal), default=0.0)

    def is_input(name: str) -> bool:
        is_named = bool(spec.command) and name in named and (journal or not says_data(name))
        was_edited = bool(is_named) and _modified_at(uses.path_of(name)) > live_until
        return was_edited or uses.has("read", name)

    unwritten = [name for name in files_in(spec.experiment) if not uses.has("wrote", name)]
    named = [name for name in spec.experiment.get(NAMED, "").split("\n") if name in unwritten]
    lists = {NAMED: "\n".join(named), INPUTS: "\n".join(filter(is_input, unwritten))}
    return replace(spec, experiment=spec.experiment | lists)


def _modified_at(path: str) -> float:
    with suppress(OSError):
        return os.path.getmtime(path)
    return 0.0
