"""A run of format 1 names the Python for its batch jobs, whose runward may be as old as the run."""

import subprocess
import sys
from contextlib import suppress

from msgspec.structs import replace

from runward import __version__
from runward._model.spec import RootSpec, SweepSpec, TrainSpec

_ASK_S = 30.0


def with_current_python(spec: RootSpec) -> RootSpec:
    """Have new jobs use this Python, if the stored one was only the default and wasn't upgraded."""
    if isinstance(spec, SweepSpec):
        return replace(spec, trial=_updated(spec.trial))
    return _updated(spec) if isinstance(spec, TrainSpec) else spec


def _updated(spec: TrainSpec) -> TrainSpec:
    python = spec.backend.get("python")
    is_default = python == spec.origin.executable != sys.executable
    if spec.experiment or not is_default or _is_upgraded(spec.origin.executable):
        return spec
    origin = replace(spec.origin, executable=sys.executable)
    return replace(spec, origin=origin, backend=spec.backend | {"python": sys.executable})


def _is_upgraded(python: str) -> bool:
    with suppress(OSError, subprocess.SubprocessError):
        command = [python, "-P", "-c", "import runward; print(runward.__version__)"]
        printed = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=_ASK_S)
        return printed.strip() == __version__.encode()
    return False
