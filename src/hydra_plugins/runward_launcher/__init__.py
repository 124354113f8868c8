"""`hydra/launcher=runward`. Every Hydra app imports this as it starts, so it imports little."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher


@dataclass
class RunwardConf:
    """The launcher's settings. `docs/reference/cli.md` explains them."""

    _target_: str = f"{__name__}.RunwardLauncher"
    name: str | None = None
    backend: str = "local"
    detach: bool = False
    fresh: bool = False
    allow_changes: Any = False
    after: Any = None
    tags: Any = None
    max_concurrent: int | None = None
    max_restarts: int = 3
    hang_timeout: float | None = None
    cpus: float = 1
    gpus: float = 0
    memory: str | None = None
    time: str | None = None
    queue: str | None = None
    account: str | None = None
    qos: str | None = None
    max_jobs: int | None = None
    directives: list[str] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)


class RunwardLauncher(Launcher):
    """Runs a multirun as one sweep, with a trial for each job."""

    def __init__(self, **settings: Any) -> None:
        self._settings = RunwardConf(**settings)

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        from runward._hydra.multirun import Multirun

        self._multirun = Multirun(self._settings, hydra_context, task_function, config)

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        return self._multirun.launch(job_overrides, initial_job_idx)


ConfigStore.instance().store("runward", RunwardConf, group="hydra/launcher", provider="runward")
