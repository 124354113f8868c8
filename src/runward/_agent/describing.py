"""Finding out, on a node itself, with what software and GPUs its workers run."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from runward import __version__
from runward._model.provenance import Environment
from runward._model.spec import Script, TrainSpec
from runward._os import packages
from runward._store.code.source import search_path
from runward._store.folder import Folder

LIMIT_S = 5.0
"""The end of a shorter attempt waits so long for its description, at most."""

HARMLESS = (
    *("APPTAINER_CONTAINER", "CONDA_DEFAULT_ENV", "LOADEDMODULES"),
    *("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "OMP_NUM_THREADS", "PYTHONHASHSEED"),
)
"""The only variables whose values are stored. They name software, or change its arithmetic."""


class _Gpu(NamedTuple):
    id: str
    uuid: str
    driver: str
    model: str


def describe(spec: TrainSpec, folder: Folder, visible: str | None) -> tuple[bytes, tuple[str, ...]]:
    """Return the `Environment` as a line, and the models of the GPUs in `CUDA_VISIBLE_DEVICES`."""
    gpus = _gpus() if visible is None else _among(visible.split(",")) if visible else []
    system = os.uname()
    found = Environment(
        f"{system.sysname} {system.release} {system.machine}",
        {name: ascii(os.environ[name])[1:-1] for name in HARMLESS if name in os.environ},
        gpus[0].driver if gpus else "",
    )
    if not (isinstance(spec.task, Script) and spec.task.form == "program"):
        found = replace(
            found,
            python=sys.version.split()[0],
            executable=os.fsencode(sys.executable).decode(errors="backslashreplace"),
            runward=__version__,
            packages=packages.installed(search_path(spec.origin, folder, sys.path)),
        )
    return msgspec.json.encode(found) + b"\n", tuple(gpu.model for gpu in gpus)


def _among(ids: Sequence[str]) -> list[_Gpu]:
    return [gpu for id_ in ids for gpu in _gpus() if id_ == gpu.id or gpu.uuid.startswith(id_)]


@cache
def _gpus() -> list[_Gpu]:
    command = ["nvidia-smi", "--query-gpu=index,uuid,driver_version,name", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        printed = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=LIMIT_S - 1)
        rows = (line.split(", ", 3) for line in printed.decode(errors="replace").splitlines())
        return [_Gpu(*row) for row in rows if len(row) == 4]
    return []
