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
    """Adapt each framework when it is imported. `tests/frameworks/test_scripts.py` needs this.

    Without the hook, each worker on CPUs trains alone, and SIGTERM can hang Lightning. Acting any
    earlier would load torch before a script has set the variables that it reads.
    """
    sys.meta_path.insert(0, _ImportHook(session))


def is_interruption(exit_: SystemExit) -> bool:
    """Lightning leaves at SIGTERM with the exit code 0, which would pass for finished."""
    return type(exit_).__name__ == "SIGTERMException"


class _ImportHook:
    """An import finder that sets a framework's defaults, and patches Lightning, as they load."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        if name != _ACCELERATE and name not in _SIGNALS | _CPUS:
            return None
        keep_off_dns()
        launch, is_group = self._session.launch, self._session.size > 1
        # Without GPUs, both would let each worker train alone, and say nothing.
        if is_group and _has_only_cpus():
            if name == _ACCELERATE:
                os.environ.setdefault("ACCELERATE_USE_CPU", "true")
            elif launch.spec.is_script:
                os.environ.setdefault("PL_TRAINER_DEVICES", str(launch.local_size))
        if name not in _SIGNALS and not (name in _CPUS and is_group and launch.spec.is_script):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _PatchingLoader(name, spec.loader.path)
        return spec


class _PatchingLoader(SourceFileLoader):
    """Loads Lightning's CPU accelerator or its signal connector, and then patches it."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        connector: Any = getattr(module, "_SignalConnector", None)
        if self.name in _CPUS:  # Lightning takes `devices="auto"` for 1 on CPUs.
            workers = int(os.environ["LOCAL_WORLD_SIZE"])
            module.CPUAccelerator.auto_device_count = staticmethod(lambda: workers)
        elif hasattr(connector, "_sigterm_notifier_fn"):
            connector._sigterm_notifier_fn = _note_sigterm


def _note_sigterm(connector: Any, *_: object) -> None:
    """Replace Lightning 2.6's handler, whose collective hangs ranks signalled at different points.

    Noting the signal is enough for Lightning to stop after the step.
    """
    connector.received_sigterm = True


def _has_only_cpus() -> bool:
    """Counting devices, unlike asking whether they are available, doesn't start CUDA."""
    import torch

    if any(map(importlib.util.find_spec, _DEVICE_PLUGINS)):
        return False
    return not torch.cuda.device_count() and not torch.xpu.device_count()
