"""Adapting the user's callbacks to the controller's listeners, and storing them for a resume."""

import dataclasses
import zlib
from contextlib import suppress
from pathlib import Path

from runward._controller.callbacks import news as n
from runward._model.checkpoints import Manifest
from runward._model.errors import UsageError
from runward._model.faults import Failure
from runward._model.records import ROOT
from runward._model.spec import Resources, TrainSpec, TrialSpec
from runward._store.checkpoints.checkpoint import Checkpoint
from runward._store.code.pickles import Pickled
from runward._store.code.pickling import dumps
from runward._values.metrics import thaw
from runward.runs._result import WorkerFailure, plain
from runward.train._config import ScalingConfig
from runward.train._run_config import RunConfig, RunContext, UserCallback


class WorkerError(Exception):
    """The error that a hook is given for a failed worker or validation. See its `failure`."""

    failure: WorkerFailure

    def __init__(self, failure: WorkerFailure) -> None:
        super().__init__(failure)
        self.failure = failure


class NewsCallback(UserCallback):
    """The base of a callback that has other hooks, and makes their calls from the news itself."""

    def _hear(self, news: n.News) -> None:
        raise NotImplementedError

    def _leave(self, root: Path) -> None:
        """The controller of the run in this folder has nothing more to tell."""


@dataclasses.dataclass(eq=False)
class CallbackListener:
    """Turns the controller's news into calls of one callback's hooks, each with fresh arguments."""

    callback: UserCallback
    run_config: RunConfig
    """The run's config without its callbacks, so that each can be pickled alone."""

    def __post_init__(self) -> None:
        self._root: Path | None = None
        self.name = type(self.callback).__name__
        hook = getattr(self.callback.after_report, "__func__", None)
        self.wants_reports = (
            isinstance(self.callback, NewsCallback) or hook is not UserCallback.after_report
        )

    def hear(self, news: n.News) -> None:
        callback, context = self.callback, self._context(news)
        if isinstance(callback, NewsCallback):
            callback._hear(news)
        match news.what:
            case n.Reported(rows, manifest):
                callback.after_report(
                    run_context=context,
                    metrics=[thaw(row.metrics) for row in rows],
                    checkpoint=_checkpoint(news, manifest) if manifest else None,
                )
            case n.Validated(manifest, metrics, fault):
                callback.after_validation(
                    run_context=context,
                    metrics=thaw(metrics),
                    checkpoint=_checkpoint(news, manifest),
                    error=WorkerError(plain(fault)) if fault else None,
                )
            case n.Failed(failure, size) if isinstance(news.spec, TrainSpec | TrialSpec):
                exceptions = _by_rank(failure, size or news.spec.resources.workers)
                callback.after_exception(run_context=context, worker_exceptions=exceptions)
            case n.StatusChanged(status, detail):
                callback.after_status_change(
                    run_context=context, status=status.value, detail=detail
                )

    def leave(self) -> None:
        if isinstance(self.callback, NewsCallback) and self._root:
            self.callback._leave(self._root)

    def _context(self, news: n.News) -> RunContext:
        folder = news.folder
        spec = news.spec if isinstance(news.spec, TrainSpec | TrialSpec) else None
        if folder.root != self._root:
            name, home = folder.root.name, str(folder.root.parent)
            self.run_config = dataclasses.replace(self.run_config, name=name, storage_path=home)
            self._root = folder.root
        return RunContext(
            name=folder.name,
            trial=None if folder.run == ROOT else folder.run,
            path=str(folder.path),
            attempt=news.attempt,
            report=news.report,
            time=news.time,
            run_id=run_id_of(news),
            _starts_over=news.starts_over,
            train_loop_config=thaw(spec.config) if spec else None,
            scaling_config=_scaling(spec.resources) if spec else None,
            run_config=self.run_config,
        )


def run_id_of(news: n.News) -> str:
    return f"{int(news.created_at * 1e6):x}{zlib.crc32(news.folder.run.encode()):08x}"


def _checkpoint(news: n.News, manifest: Manifest) -> Checkpoint:
    return Checkpoint(news.folder.locate(manifest.location))


def _by_rank(failure: Failure, workers: int) -> dict[int, Exception]:
    """A fault of the group as a whole, such as a hang, is every rank's."""
    faults = {rank: fault for fault in failure.faults for rank in fault.ranks or range(workers)}
    return {rank: WorkerError(plain(faults[rank])) for rank in sorted(faults)}


def _scaling(resources: Resources) -> ScalingConfig:
    asked = {"CPU": resources.cpus, "GPU": resources.gpus}
    each = {name: amount for name, amount in asked.items() if amount}
    workers = (resources.fewest, resources.workers) if resources.fewest else resources.workers
    return ScalingConfig(workers, bool(resources.gpus), each or None)


def listeners(run_config: RunConfig) -> list[CallbackListener]:
    alone = dataclasses.replace(run_config, callbacks=None)
    return [CallbackListener(callback, alone) for callback in run_config.callbacks or ()]


def callbacks_code(run_config: RunConfig) -> Pickled | None:
    """A callback that can't be pickled leaves only its name, for a later controller to warn of."""
    stored = [n.Stored(listener.name, _pickled(listener)) for listener in listeners(run_config)]
    return Pickled(stored) if stored else None


def _pickled(listener: CallbackListener) -> bytes | None:
    with suppress(Exception):
        return dumps(listener)
    return None


def check_detachable(run_config: RunConfig, who: str = "start()") -> None:
    for callback in run_config.callbacks or ():
        try:
            dumps(callback)
        except Exception as error:
            raise UsageError(
                f"{who} needs the callback {type(callback).__name__} in another process, but it "
                f"can't be pickled ({error}). Create that part in a hook"
                + (", or use fit()." if who == "start()" else ".")
            ) from None
