"""Scalars for TensorBoard.

Its readers forget the points from a step onwards when a session starts at that step, and its fast
reader also when a tag's step goes back. So each attempt starts a session, and validations, which
come late and out of order, have a log of their own.
"""

import importlib.util
import io
import itertools
import os
import re
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from runward._model.errors import UsageError
from runward._model.states import TERMINAL, State
from runward._store import files
from runward._store.checkpoints.checkpoint import Checkpoint
from runward._store.folder import StrPath, absolute
from runward._values.metrics import flatten, number
from runward._values.words import needs_extra
from runward.train._run_config import RunContext, UserCallback

_OURS = re.compile(r"events\.out\.tfevents\.\d{10}\.\d{6}\.([0-9a-f]+(?:-\d+)?)")


class TensorBoardCallback(UserCallback):
    """Writes the numbers of rank 0's reports, and of validations, with the report as the step.

    Args:
        log_dir: Each run or trial gets a folder of its name in it. By default the logs go to
            `tensorboard` in the folder of the run or trial.
    """

    def __init__(self, log_dir: StrPath | None = None) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise UsageError(needs_extra("TensorBoardCallback", "tensorboard"))
        self._log_dir = None if log_dir is None else Path(absolute(log_dir))
        self._runs: dict[str, _RunLogs] = {}

    def __getstate__(self) -> dict[str, Any]:
        added = {key: item for key, item in vars(self).items() if key not in ("_log_dir", "_runs")}
        return {"log_dir": self._log_dir, "subclass_attributes": added}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["subclass_attributes"], _log_dir=state["log_dir"], _runs={})

    def after_report(
        self, run_context: RunContext, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> None:
        self._logs(run_context).add_report(run_context.attempt, _point(run_context, metrics[0]))

    def after_validation(
        self,
        run_context: RunContext,
        metrics: dict[str, Any],
        checkpoint: Checkpoint,
        error: Exception | None,
    ) -> None:
        if error is None:
            self._logs(run_context).add_validation(_point(run_context, metrics))

    def after_status_change(self, run_context: RunContext, status: str, detail: str) -> None:
        if status == State.INITIALIZING or status in TERMINAL:
            self._runs.pop(run_context.path, None)

    def _logs(self, run: RunContext) -> "_RunLogs":
        key = run.run_id + f"-{run._starts_over}" * bool(run._starts_over)
        if run.path not in self._runs or self._runs[run.path].key != key:
            folder = self._log_dir / run.name if self._log_dir else Path(run.path, "tensorboard")
            if aside := _move_others_aside(folder, key):
                print(f"runward: the earlier logs of {run.name} are in {aside}", file=sys.stderr)
            self._runs[run.path] = _RunLogs(folder, key)
        return self._runs[run.path]


class _Point(NamedTuple):
    step: int
    time: float
    scalars: dict[str, float]


def _point(run: RunContext, metrics: dict[str, Any]) -> _Point:
    assert run.report is not None
    flat = flatten(metrics)
    scalars = {tag: float(value) for tag in flat if (value := number(flat, tag)) is not None}
    return _Point(run.report, run.time, scalars)


class _RunLogs:
    """One run's two logs. No file is kept open, since a sweep may have thousands of trials."""

    def __init__(self, folder: Path, key: str) -> None:
        self.key = key
        name = f"events.out.tfevents.{time.time():017.6f}.{key}"  # They are read in name order.
        self._train, self._validation = folder / "train" / name, folder / "validation" / name
        self._attempt = 0
        self._validated = _read(sorted(self._validation.parent.glob(f"*.{key}")))

    def add_report(self, attempt: int, point: _Point) -> None:
        if is_new := attempt != self._attempt:  # A trial may be starting over.
            self._validated = _before(point.step, self._validated)
        _append(self._train, [point], new_session=is_new)
        self._attempt = attempt

    def add_validation(self, point: _Point) -> None:
        """Write a result, and then again the results of later steps that came before it."""
        later = [other for other in self._validated if other.step > point.step]
        self._validated.insert(len(self._validated) - len(later), point)
        _append(self._validation, [point, *later], new_session=True)


def _move_others_aside(folder: Path, key: str) -> Path | None:
    """TensorBoard would draw one curve from these logs and those of an earlier run or start."""
    logs = (*folder.glob("train/*"), *folder.glob("validation/*"))
    if not (others := [x for x in logs if (found := _OURS.fullmatch(x.name)) and found[1] != key]):
        return None
    names = (folder.with_name(f"{folder.name}.{number}") for number in itertools.count(1))
    aside = next(itertools.filterfalse(os.path.lexists, names))
    for path in others:
        path.rename(files.make_folder(aside / path.parent.name) / path.name)
    return aside


def _before(step: int, points: list[_Point]) -> list[_Point]:
    return [point for point in points if point.step < step]


def _read(paths: list[Path]) -> list[_Point]:
    """The points that TensorBoard shows of the logs that earlier controllers wrote."""
    if not paths:  # The import is slow where TensorFlow is installed.
        return []
    from tensorboard.backend.event_processing import event_file_loader  # type: ignore[import-untyped]

    points: list[_Point] = []
    for path in paths:
        for event in event_file_loader.LegacyEventFileLoader(str(path)).Load():
            if event.HasField("session_log"):
                points = _before(event.step, points)
            elif event.HasField("summary"):
                scalars = {value.tag: value.simple_value for value in event.summary.value}
                points.append(_Point(event.step, event.wall_time, scalars))
    return points


def _append(path: Path, points: list[_Point], *, new_session: bool) -> None:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
    from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

    first, events = points[0], []
    if not path.exists():
        events.append(Event(wall_time=first.time, file_version="brain.Event:2"))
    if new_session:
        start = SessionLog(status=SessionLog.START)
        events.append(Event(wall_time=first.time, step=first.step, session_log=start))
    for point in points:
        values = [{"tag": tag, "simple_value": value} for tag, value in point.scalars.items()]
        events.append(Event(wall_time=point.time, step=point.step, summary={"value": values}))
    data = io.BytesIO()
    for event in events:
        RecordWriter(data).write(event.SerializeToString())
    files.append(path, data.getvalue())
