"""What a run produced. All of it is read from the run's folder. Only a return value is a pickle."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from runward._core.history import History
from runward._core.lineage import lineage
from runward._core.ranking import result_checkpoint
from runward._core.reports import that_count
from runward._core.training.retention import best, worst_first
from runward._model.checkpoints import CheckpointStatus, KeptCheckpoint
from runward._model.errors import RunwardError, UsageError
from runward._model.exit_codes import Exit, ExitCode
from runward._model.faults import Fault, Frame
from runward._model.reports import Metrics, Mode, Row
from runward._model.spec import Objective, TrialSpec
from runward._present.reasons import exit_code_of, say
from runward._store import returned
from runward._store.checkpoints.checkpoint import Checkpoint
from runward._store.finding import find_run
from runward._store.folder import Folder, StrPath
from runward._store.metrics import read_rows
from runward._store.ranking import Ranking
from runward._store.snapshot import Snapshot
from runward._values.arguments import one_of
from runward._values.keys import config_without_keys
from runward._values.metrics import flatten, kinds, thaw
from runward._values.unsupported import unsupported_members
from runward.runs import _html as html
from runward.runs._elsewhere import checkpoint_at, file_of

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class WorkerFailure:
    """How one worker or validation failed, as plain data.

    Attributes:
        type: The exception's type, or None if the process ended without one.
        message: The exception's message, or else what became of the process.
        traceback: From the user's first frame. For a crash, the Python stack at that moment.
        frames: The same, each with its `file`, `line`, `function` and `source`.
        exit_code: What the process exited with, if that was the failure.
        signal: The name of the signal that killed it, if one did.
        output: Its last lines of output, if it ended without an exception.
    """

    type: str | None
    message: str
    traceback: str = field(repr=False)
    frames: tuple[Frame, ...] = field(repr=False)
    exit_code: int | None
    signal: str | None
    output: str = field(repr=False)

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.type else self.message


def plain(fault: Fault) -> WorkerFailure:
    return WorkerFailure(
        fault.exception or None,
        say(fault.message),
        fault.traceback,
        fault.frames,
        fault.exit_code,
        fault.signal,
        fault.output,
    )


class TrainingFailedError(RunwardError):
    """A run ended ERRORED or ABORTED. The message is one line, as the rest has been printed.

    Attributes:
        exit_code: The run's `ExitCode`.
        worker_failures: By rank, the culprits. Ranks that only lost their peer are not in it.
    """

    __module__ = "runward.train"
    exit_code: ExitCode
    worker_failures: dict[int, WorkerFailure]

    def __init__(
        self, message: str, exit_code: ExitCode, worker_failures: dict[int, WorkerFailure]
    ) -> None:
        super().__init__(message)
        self.exit_code, self.worker_failures = exit_code, worker_failures

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.exit_code, self.worker_failures)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TrainingFailedError) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash(self.exit_code)


class JobFailedError(TrainingFailedError):
    """A batch job ended ERRORED or ABORTED. Its `exit_code` says why."""

    __module__ = "runward.jobs"


@dataclass(frozen=True)
class ReportedCheckpoint:
    """A checkpoint that is kept, with its metrics and those of its validation."""

    checkpoint: Checkpoint
    metrics: dict[str, Any]
    status: CheckpointStatus


def reported(folder: Folder, kept: KeptCheckpoint) -> ReportedCheckpoint:
    checkpoint = checkpoint_at(folder, kept.manifest.location)
    return ReportedCheckpoint(checkpoint, thaw(kept.metrics), kept.status)


@unsupported_members(filesystem="its path is always a local folder")
@dataclass(frozen=True)
class Result:
    """The result of a training run, or of one trial of a sweep.

    Attributes:
        status: The run's status, which is terminal unless it was read early.
        metrics: Rank 0's last report, in a training run with its validation's metrics. A trial
            also has those of the report that it is ranked on. If it is ranked on a validation
            metric, it has the report with its best validation.
        checkpoint: The latest. For such a trial, the one that earned its score.
        error: Why the run is ERRORED or ABORTED, or None.
        path: The run's folder.
        best_checkpoints: Every reported checkpoint kept, with its metrics. The best comes last.
        validation_failures: By checkpoint name, the validations that failed or timed out.
        config: The run's config. Outside a `Tuner`, what isn't plain data appears as text.
    """

    status: str
    metrics: dict[str, Any] | None
    checkpoint: Checkpoint | None
    error: TrainingFailedError | None
    path: str
    best_checkpoints: list[tuple[Checkpoint, dict[str, Any]]] = field(repr=False)
    validation_failures: dict[str, WorkerFailure] = field(repr=False)
    config: dict[str, Any] | None = field(repr=False)
    _value: Any = field(default=None, repr=False, compare=False)
    _value_file: str | None = field(default=None, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_run"}

    @cached_property
    def _run(self) -> History:
        """`result_of` sets this. Only a result that was unpickled reads its folder again."""
        return Snapshot.read(find_run(self.path, storage_path=".")).present()

    @property
    def _folder(self) -> Folder:
        path = Path(self.path)
        return Folder(path.parent, path.name) if Folder(path.parent).mirror else Folder(path)

    @classmethod
    def from_path(cls, path: StrPath, storage_filesystem: None = None) -> "Result":
        """What `fit()` gave for the run in this folder, in any process."""
        if storage_filesystem is not None:
            raise UsageError("from_path has no argument 'storage_filesystem': give a local folder")
        snapshot = Snapshot.read(find_run(path, storage_path="."))
        if snapshot.kind == "map":
            raise UsageError(f"{path} is a map: use runs.get(path).values()")
        if snapshot.kind == "sweep":
            raise UsageError(f"{path} is a sweep: use runs.get(path).result(), or a trial's path")
        return result_of(snapshot)

    @cached_property
    def return_value(self) -> Any:
        """What rank 0 returned. What isn't plain data is unpickled now, for its owner only."""
        file = self._value_file
        return returned.load(file_of(self._folder, file)) if file else thaw(self._value)

    @cached_property
    def metrics_dataframe(self) -> "pandas.DataFrame":
        """Rank 0's reports, without those that a restart went back over. Needs pandas."""
        rows = that_count(read_rows(Folder(Path(self.path)).metrics(0)), self._run)
        return dataframe([{"attempt": row.attempt, **thaw(row.trial_metrics)} for row in rows])

    @cached_property
    def lineage(self) -> list[dict[str, Any]]:
        """The stages that made a trial's weights, oldest first. Only a clone has several.

        Each has the `trial` that trained, its `first_report`, and the `config` that it had.
        """
        folder = find_run(self.path, storage_path=".")
        stages = lineage(Snapshot.read(folder).tree, folder.run)
        return [
            {
                "trial": folder.of(stage.trial).path.name,
                "first_report": stage.first_report,
                "config": thaw(stage.config),
            }
            for stage in stages
        ]

    def get_best_checkpoint(self, metric: str, mode: Mode) -> Checkpoint:
        """The kept checkpoint that is best by this metric. NaN is never best."""
        one_of("mode", mode, "max", "min")
        is_trial = isinstance(self._run.spec, TrialSpec)
        listed = [_counted(kept) if is_trial else kept for kept in self._run.reported]
        if (top := best(listed, Objective(metric, mode))) is None:
            known = {k: v for _, metrics in self.best_checkpoints for k, v in metrics.items()}
            have = f"they have {kinds(known)}" if known else "none has any metric"
            raise RunwardError(f"no checkpoint has a number for {metric!r}; {have}")
        return reported(self._folder, top).checkpoint

    def _repr_html_(self) -> str:
        kept, failures = self.best_checkpoints[::-1], self.validation_failures
        shown = [(Path(c.path).name, flatten(metrics)) for c, metrics in kept[: html.MAX_ROWS]]
        names = html.columns(metrics for _, metrics in shown)
        checkpoints = ([name, *html.cells(metrics, names)] for name, metrics in shown)
        latest = self.checkpoint and self.checkpoint.path
        return html.page(
            f"{Path(self.path).name} {self.status}",
            html.facts({"error": self.error, "path": self.path, "checkpoint": latest}),
            html.values("metric", self.metrics),
            html.values("config", config_without_keys(flatten(self.config or {}))),
            html.table(["checkpoint, best first", *names], checkpoints, len(kept)),
            html.table(["failed validation", "cause"], failures.items(), len(failures)),
        )


def result_of(
    snapshot: Snapshot, ranking: Ranking | None = None, config: dict[str, Any] | None = None
) -> Result:
    run, folder, ranking = snapshot.present(), snapshot.folder, ranking or Ranking(snapshot)
    row = ranking.row(folder.run)
    is_trial = isinstance(run.spec, TrialSpec)
    metrics = row and (row.trial_metrics if is_trial else _with_validation(run, row))
    kept = result_checkpoint(run, row if ranking.objectives else None)
    ranked = worst_first(run.reported, snapshot.retention.objective)
    result = Result(
        status=snapshot.status,
        metrics=thaw(metrics or {} if is_trial else metrics),
        checkpoint=reported(folder, kept).checkpoint if kept else None,
        error=error_of(snapshot),
        path=str(folder.path),
        best_checkpoints=[
            (reported(folder, k).checkpoint, thaw((_counted(k) if is_trial else k).metrics))
            for k in ranked
        ],
        validation_failures={v.checkpoint: plain(v.fault) for v in run.validations if v.fault},
        config=thaw(snapshot.config) if config is None else config,
        _value=run.value,
        _value_file=run.value_file,
    )
    vars(result)["_run"] = run
    return result


def _with_validation(run: History, row: Row) -> Metrics:
    """Not for a trial, whose metrics must be those that it was ranked on."""
    joined = (validation.row for validation in reversed(run.validations))
    same = (each for each in joined if (each.attempt, each.report) == (row.attempt, row.report))
    return next(same, row).metrics


def _counted(kept: KeptCheckpoint) -> KeptCheckpoint:
    """With the counters that a trial's reports get."""
    row = kept.manifest.row
    manifest = replace(kept.manifest, row=replace(row, metrics=row.trial_metrics))
    return replace(kept, manifest=manifest)


def error_of(snapshot: Snapshot) -> TrainingFailedError | None:
    code, failure = exit_code_of(snapshot.run.final_outcome), snapshot.run.fatal
    if code is None or code.status == Exit.SUCCESS:
        return None
    failures = {rank: plain(f) for f in (failure.faults if failure else ()) for rank in f.ranks}
    message = f"{snapshot.folder.name} {snapshot.status}: {code.message}"
    error = JobFailedError if snapshot.kind == "job" else TrainingFailedError
    return error(message, code, dict(sorted(failures.items())))


def dataframe(rows: list[dict[str, Any]]) -> "pandas.DataFrame":
    try:
        import pandas
    except ImportError:
        raise ImportError("a DataFrame needs pandas: pip install pandas") from None
    return pandas.DataFrame([flatten(row) for row in rows])
