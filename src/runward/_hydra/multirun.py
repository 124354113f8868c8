"""One multirun: the batches of jobs that a sweeper launches, as the trials of one sweep."""

import atexit
import dataclasses
import os
import queue
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, setup_globals
from hydra.experimental.callback import Callback
from omegaconf import OmegaConf

from runward._controller import main
from runward._controller.hosting import ControllerExit
from runward._hydra import app, jobs, planning
from runward._model.errors import RunwardError, UsageError
from runward._model.states import State
from runward._store.snapshot import Snapshot
from runward._values.metrics import thaw, view
from runward.runs import _steering
from runward.runs._reading import watch
from runward.runs._result import error_of, result_of


class Multirun(Callback):
    """With one batch, the controller runs inside `launch`. With more, it runs on a thread until
    Hydra says that the multirun has ended, so that a cluster's jobs last from batch to batch. On
    another host, each batch extends the sweep anew.
    """

    def __init__(
        self, settings: Any, context: Any, function: Callable[..., Any], config: Any
    ) -> None:
        self._settings, self._context, self._function, self._config = (
            settings,
            context,
            function,
            config,
        )
        self._asked, self._earlier = jobs.Identities(), list[jobs.Job]()
        self._batches: queue.SimpleQueue[list[jobs.Job] | None] = queue.SimpleQueue()
        self._controller: Future[ControllerExit] | None = None
        sweeper = config.hydra.sweeper
        self._is_one_batch = (
            sweeper._target_.endswith(".BasicSweeper") and not sweeper.max_batch_size
        )
        with _told_plainly():
            if settings.detach and not self._is_one_batch:
                raise UsageError(
                    "hydra.launcher.detach needs the basic sweeper, with no max_batch_size: any "
                    "other has to stay, to choose each batch from the results of the last"
                )

    def launch(self, overrides: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        with _told_plainly():
            batch = planning.jobs_of(overrides, self._context)
            wanted = [self._asked.of(view(job)) for job in batch]
            if self._controller:
                self._batches.put(batch)
            else:
                self._start(self._earlier + batch)
                self._earlier += batch
            if self._settings.detach:
                print(self._folder.name)
                return []
            snapshot, names = self._await(wanted)
        returned = [
            self._returned(snapshot.of(name), job, number)
            for number, (name, job) in enumerate(zip(names, batch, strict=True), first)
        ]
        if self._is_one_batch and any(each.status is JobStatus.FAILED for each in returned):
            sys.exit(1)  # The sweeper would raise the first failure, which has been told.
        return returned

    def on_multirun_end(self, config: Any, **_: Any) -> None:
        """Hydra 1.4 calls this even if the sweeper has raised. Hydra 1.3 then only exits."""
        self._end(is_done=sys.exception() is None)

    def _end(self, *, is_done: bool = False) -> None:
        atexit.unregister(self._end)
        if self._controller and not (is_done or self._controller.done()):
            with suppress(RunwardError):
                _steering.abort(self._folder)
        self._batches.put(None)
        if controller := self._controller:
            self._controller = None
            controller.result()

    def _start(self, batch: list[jobs.Job]) -> None:
        setup_globals()
        Path(self._config.hydra.sweep.dir).mkdir(
            parents=True, exist_ok=True
        )  # Sweepers write there.
        own_folders = app.has_own_folders(self._config)
        self._app = app.App(
            self._function, self._context, self._config, Singleton.get_state(), own_folders
        )
        is_fed = not (self._is_one_batch or planning.is_on_host(self._settings))
        token = os.urandom(8).hex() if is_fed else None
        intent, code = planning.planned(
            self._app, batch, token, self._settings, is_extension=bool(self._earlier)
        )
        self._folder = intent.folder
        self._settings = dataclasses.replace(self._settings, name=self._folder.name, fresh=False)
        if self._settings.detach:
            main.detach(intent, code)
        elif token is None:
            if main.run_controller(intent, code).interrupted:
                raise KeyboardInterrupt
        else:
            jobs.later_batches[token] = self._batches
            self._controller = main.run_on_thread(intent, code)
            self._context.callbacks.callbacks.append(self)
            atexit.register(self._end)

    def _await(self, wanted: list[jobs.Identity]) -> tuple[Snapshot, list[str]]:
        """Wait for these jobs' trials to end, and return their names."""
        for snapshot in watch(self._folder):
            known, trials = jobs.Identities(), snapshot.trials
            names = {known.of(trial.spec.config or {}): name for name, trial in trials.items()}
            if snapshot.run.is_terminal and snapshot.run.state is not State.FINISHED:
                self._end()
                sys.exit(130 if snapshot.run.state is State.ABORTED else 1)  # It has been told.
            if all(each in names and trials[names[each]].is_terminal for each in wanted):
                break
            if not snapshot.goes_on:
                self._end()
                raise RunwardError(
                    f"{self._folder.name} is {snapshot.status}, with jobs left to do"
                )
        return snapshot, [names[each] for each in wanted]

    def _returned(self, trial: Snapshot, job: jobs.Job, number: int) -> JobReturn:
        returned = _Returned(self._app, trial, job.overrides)
        if error := error_of(trial):
            returned.status, returned.return_value = JobStatus.FAILED, error
        else:
            is_foreign = trial.folder.mirror and (trial.run.value_file or "").endswith(".pickle")
            value = _plain_value(trial) if is_foreign else result_of(trial).return_value
            returned.status, returned.return_value = JobStatus.COMPLETED, value
        if not (self._app.has_own_folders or trial.folder.mirror):
            with suppress(OSError):  # Where Hydra's users look for a job's files.
                Path(self._config.hydra.sweep.dir, str(number)).symlink_to(trial.folder.outputs)
        return returned


def _plain_value(trial: Snapshot) -> Any:
    """Nobody has asked for another host's pickle to be loaded. A tensor's numbers were reported."""
    value = thaw(trial.last.metrics).get(app.RETURNED) if trial.last else None
    return list(value.values()) if isinstance(value, dict) else value


class _Returned(JobReturn):
    """Composing a config is slow and few sweepers look at it, so it is done only on demand."""

    def __init__(self, of: app.App, trial: Snapshot, overrides: Sequence[str]) -> None:
        self._app, self._trial, self.overrides = of, trial, list(overrides)
        self.task_name = of.config.hydra.job.name

    @cached_property
    def _composed(self) -> Any:
        number, outputs = getattr(self._trial.run.spec, "index", 0), self._trial.folder.outputs
        return self._app.compose(self.overrides or (), number, str(outputs))

    @cached_property
    def cfg(self) -> Any:  # type: ignore[override]
        return OmegaConf.masked_copy(
            self._composed, [key for key in self._composed if key != "hydra"]
        )

    @cached_property
    def hydra_cfg(self) -> Any:  # type: ignore[override]
        return OmegaConf.masked_copy(self._composed, "hydra")

    @cached_property
    def working_dir(self) -> str:  # type: ignore[override]
        hydra = self._composed.hydra
        return (
            os.path.join(hydra.sweep.dir, str(hydra.sweep.subdir))
            if hydra.job.chdir
            else os.getcwd()
        )


@contextmanager
def _told_plainly() -> Iterator[None]:
    """Hydra would print a traceback through its own frames and ours."""
    try:
        yield
    except RunwardError as error:
        print(f"runward: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
