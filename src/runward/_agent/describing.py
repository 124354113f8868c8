"""Finding out, on a node itself, with what software and GPUs its workers run."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

import msgspec
from msgspec.structs import replace

from runward import __version__
from runward._model.data import Data
from runward._model.provenance import Environment, Package
from runward._model.records import NodeDescribed
from runward._model.spec import Script, TrainSpec
from runward._os import packages
from runward._os.threads import in_thread
from runward._protocol.controller import Written
from runward._store import provenance
from runward._store.code.source import search_path
from runward._store.folder import Folder

LIMIT_S = 5.0
"""The end of a shorter attempt waits so long for its description, at most."""

HARMLESS = (
    *("APPTAINER_CONTAINER", "CONDA_DEFAULT_ENV", "LOADEDMODULES"),
    *("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "OMP_NUM_THREADS", "PYTHONHASHSEED"),
)
"""The only variables whose values are stored. They name software, or change its arithmetic."""


class _Gpu(Data, frozen=True):
    id: str
    uuid: str
    driver: str
    model: str


class Describer:
    """Describes the workers of one fork server. It looks again only after an installation."""

    def __init__(self, preloaded: Sequence[str]) -> None:
        self._preloaded: dict[str, Package | None] = dict.fromkeys(preloaded)
        """The workers have these as they were first found, whatever has been installed since."""
        self._folders: dict[tuple[str, ...], list[str]] = {}
        self._known: dict[tuple[packages.Stamps | None, str | None], NodeDescribed] = {}

    async def describe(
        self,
        spec: TrainSpec,
        folder: Folder,
        host: str,
        visible: str | None,
        relay: Callable[[Written], None] | None,
    ) -> NodeDescribed:
        """`visible` is `CUDA_VISIBLE_DEVICES`. A node that can't see the folder has a `relay`."""
        stamps = self._stamps(spec, folder)
        if (stamps, visible) not in self._known:
            line, gpus = await in_thread(self._look, stamps, visible)
            name = provenance.name_for(line)
            if relay:
                relay(Written(f"{folder.provenance.name}/{name}.json", line, False, ""))
            else:
                await in_thread(provenance.write, folder, f"{name}.json", line)
            self._known[stamps, visible] = NodeDescribed(host, name, gpus)
        return self._known[stamps, visible]

    def _stamps(self, spec: TrainSpec, folder: Folder) -> packages.Stamps | None:
        """None for another program. The working directory may be large, and changes often."""
        if isinstance(spec.task, Script) and spec.task.form == "program":
            return None
        if (origin := spec.origin).sys_path not in self._folders:
            found = search_path(origin, folder, sys.path)
            self._folders[origin.sys_path] = [each for each in found if each != origin.cwd]
        return packages.stamps_of(self._folders[origin.sys_path])

    def _look(
        self, stamps: packages.Stamps | None, visible: str | None
    ) -> tuple[bytes, tuple[str, ...]]:
        """Return the `Environment` as a line, and the GPUs' models."""
        gpus = _gpus() if visible is None else _among(visible.split(",")) if visible else []
        system = os.uname()
        found = Environment(
            f"{system.sysname} {system.release} {system.machine}",
            {name: ascii(os.environ[name])[1:-1] for name in HARMLESS if name in os.environ},
            gpus[0].driver if gpus else "",
        )
        if stamps is not None:
            found = replace(
                found,
                python=sys.version.split()[0],
                executable=os.fsencode(sys.executable).decode(errors="backslashreplace"),
                runward=__version__,
                packages=self._as_loaded(packages.installed(stamps)),
            )
        return msgspec.json.encode(found) + b"\n", tuple(gpu.model for gpu in gpus)

    def _as_loaded(self, installed: dict[str, Package]) -> dict[str, Package]:
        self._preloaded = {name: x or installed.get(name) for name, x in self._preloaded.items()}
        return installed | {name: package for name, package in self._preloaded.items() if package}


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
