"""What Accelerate and Lightning need in order to behave in a group, with no change to the code."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from runward._worker.rendezvous import keep_off_dns
from runward._worker.session import Session

_ACCELERATE = "accelerate.state"
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_SIGNALS = {f"{package}.trainer.connectors.signal_connector" for package in _PACKAGES}
_CPUS = {
    f"{package}.accelerators.cpu"
    for package in (*_PACKAGES, "lightning.fabric", "lightning_fabric")
}
_DEVICE_PLUGINS = ("torch_xla", "habana_frameworks", "torch_npu", "torch_mlu", "torch_musa")


def watch_imports(session: Session) -> None:
    """Acting any earlier would load torch before a script has set the variables that it reads."""
    sys.meta_path.insert(0, _Watcher(session))


def is_interruption(exit_: SystemExit) -> bool:
    """Lightning leaves at SIGTERM with the exit code 0, which would pass for finished."""
    return type(exit_).__name__ == "SIGTERMException"


class _Watcher:
    def __init__(self, session: Session) -> None:
        self._session = session

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _ACCELERATE and name not in _SIGNALS | _CPUS:
            return None
        keep_off_dns()
        launch = self._session.launch
        # Without GPUs, both would let each worker train alone, and say nothing.
        if self._session.size > 1 and _has_only_cpus():
            if name == _ACCELERATE:
                os.environ.setdefault("ACCELERATE_USE_CPU", "true")
            elif launch.spec.is_script:
                os.environ.setdefault("PL_TRAINER_DEVICES", str(launch.local_size))
        in_group = self._session.size > 1 and launch.spec.is_script
        if name == _ACCELERATE or (name in _CPUS and not in_group):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            loader = _SignalsLoader if name in _SIGNALS else _CpuLoader
            spec.loader = loader(name, spec.loader.path)
        return spec


class _CpuLoader(SourceFileLoader):
    """On CPUs, Lightning takes `devices="auto"` for 1, with which each worker would train alone."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        workers = int(os.environ["LOCAL_WORLD_SIZE"])
        module.CPUAccelerator.auto_device_count = staticmethod(lambda: workers)


class _SignalsLoader(SourceFileLoader):
    """Lightning 2.6 starts a collective inside its handler of SIGTERM.

    Unless all ranks are signalled at one point of a step, they then hang, before runward's own
    handler has had its turn. Noting the signal is enough for Lightning to stop after the step.
    """

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        connector: Any = getattr(module, "_SignalConnector", None)
        if hasattr(connector, "_sigterm_notifier_fn"):
            connector._sigterm_notifier_fn = _note_sigterm


def _note_sigterm(connector: Any, *_: object) -> None:
    connector.received_sigterm = True


def _has_only_cpus() -> bool:
    """Counting devices, unlike asking whether they are available, doesn't start CUDA."""
    import torch

    if any(map(importlib.util.find_spec, _DEVICE_PLUGINS)):
        return False
    return not torch.cuda.device_count() and not torch.xpu.device_count()
