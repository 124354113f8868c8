"""Giving a Hydra app one output folder for its run or trial, whichever Python starts it.

Hydra's own is named after the second in which it starts. Trials would share one, and a restart
would lose it. Like the rest of this package, this needs only the standard library.
"""

import copy
import os
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_FOLDER, _IS_TRIAL = "_RUNWARD_OUTPUTS", "_RUNWARD_IS_TRIAL"
_MODULE, _KEY = "hydra.core.utils", "hydra.run.dir"


def keep_in(folder: str, *, is_trial: bool) -> None:
    """This holds for this process, and for each Python that it starts."""
    os.environ.update({_FOLDER: folder, _IS_TRIAL: "1" * is_trial})
    watch()


def watch() -> None:
    if _FOLDER in os.environ:
        sys.meta_path.insert(0, _ImportHook())


def depends_on_time(config: Any, key: str) -> bool:
    """Whether the value at this key calls Hydra's `now`, directly or through other values."""
    from omegaconf import OmegaConf

    trial = copy.deepcopy(config)
    OmegaConf.clear_cache(trial)
    OmegaConf.select(trial, key, throw_on_resolution_failure=False)
    return bool(OmegaConf.get_cache(trial).get("now"))


def set_folder(config: Any, key: str, folder: str) -> None:
    from omegaconf import OmegaConf, read_write

    with read_write(config.hydra):
        OmegaConf.update(config, key, folder.replace("${", "\\${"))


class _ImportHook:
    """An import finder that has Hydra's `run_job` wrapped as its module loads."""

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["run_job"] = _in_own_folder(module.run_job)


def _in_own_folder(run_job: Callable[..., Any]) -> Callable[..., Any]:
    """A folder on the command line stands. Except for trials, so does a config's fixed one."""

    @wraps(run_job)
    def run(*arguments: Any, **keywords: Any) -> Any:
        if keywords.get("job_dir_key") == _KEY:
            config = keywords["config"]
            typed = (each.lstrip("+").partition("=")[0] for each in config.hydra.overrides.hydra)
            if _KEY not in typed and (os.environ[_IS_TRIAL] or depends_on_time(config, _KEY)):
                set_folder(config, _KEY, os.environ[_FOLDER])
        return run_job(*arguments, **keywords)

    return run
