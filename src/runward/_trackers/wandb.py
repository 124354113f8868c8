"""Runs in W&B, which leave the process's own `wandb.run` and its output alone."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from runward._model.states import State
from runward._model.trackers import Place, Point, TrackerRun
from runward._trackers.base import Title

SERVICE = "WANDB_SERVICE"
"""Leads child processes to their parent's helper process, which would outlive their runs."""

AXIS = "runward/report"
"""W&B's own step can't go back, as that of a restart or of a late validation must."""

_EXIT_CODES = {State.FINISHED: 0, State.ABORTED: 255}
_PLACE = ("base_url", "entity", "project", "mode", "root_dir")
_MAX_TAG = 64
_HEADER_BYTES = 7
_UNOBTRUSIVE = {
    "console": "off",
    "silent": True,
    "save_code": False,
    "disable_git": True,
    "x_disable_stats": True,  # The controller's machine may not be the workers'.
    "x_disable_meta": True,
    "x_save_requirements": False,
}


class WandbConnection:
    """Opens a run again or, if it has no id yet or was deleted, makes it under its `title`."""

    def __init__(self, run: TrackerRun, title: Title | None = None) -> None:
        if run.file and title:  # A killed session's file can't say what it lacks: write it anew.
            Path(run.file).unlink(missing_ok=True)
        remove_if_empty(run.file)
        defaults = _start_service()
        settings = _UNOBTRUSIVE | run.place
        if defaults.mode in ("offline", "dryrun", "disabled"):  # A wish to send nothing stands.
            settings["mode"] = defaults.mode
        if title:
            tags = (*(defaults.run_tags or ()), *(tag[:_MAX_TAG] for tag in title.tags))
            settings["run_group"] = run.place.get("run_group") or defaults.run_group or title.sweep
            if not run.id or run.file:
                settings["run_name"] = (not title.sweep and defaults.run_name) or title.name
                settings["run_tags"] = tags or None
            run = replace(run, id=run.id or title.key)
        try:
            self._run = _resume(run.id, settings)
        except Exception as error:
            if not (title and was_deleted(error)):
                raise
            run = replace(run, id=new_id(), sent=0)
            self._run = _resume(run.id, settings | {"run_name": title.name})
        opened = run if self._run.disabled else described(self._run)
        if self._run.resumed:  # The client sends in the background, and loses the rest if killed.
            run = replace(run, sent=self._run.summary.get("_step", -1) + 1)
        self.run, self._logged = replace(opened, place=opened.place | run.place, sent=run.sent), 0
        if title:
            self._run.define_metric(AXIS, hidden=True)
            self._run.define_metric("*", step_metric=AXIS)

    def configure(self, config: Mapping[str, Any]) -> None:
        self._run.config.update(config, allow_val_change=True)

    def log(self, points: Sequence[Point], first: int) -> None:
        for index, point in enumerate(points, first):
            row = {name: float(value) for name, value in point.values.items()}
            self._run.log(row | {AXIS: point.step, "_timestamp": point.time}, index, commit=True)
        self._logged = 0 if self._run.disabled else first + len(points)

    def close(self, status: State, latest: Mapping[str, float]) -> None:
        self._run.summary.update(dict(latest))
        if status in (State.RUNNING, State.PAUSED):
            self._run.mark_preempting()
        self._run.finish(_EXIT_CODES.get(status, 1))
        self.run = replace(self.run, status=status, file="", sent=max(self.run.sent, self._logged))


def described(run: Any) -> TrackerRun:
    """What to store of a `wandb.Run` that has just been opened."""
    place: Place = {key: str(value) for key in _PLACE if (value := getattr(run.settings, key))}
    place["root_dir"] = os.path.abspath(place["root_dir"])
    if "@" in place["base_url"]:
        del place["base_url"]
    file = os.path.abspath(run.settings.sync_file) if run.offline else ""
    return TrackerRun("wandb", place, run.id, file=file)


def new_id() -> str:
    return os.urandom(6).hex()


def was_deleted(error: Exception) -> bool:
    """W&B never takes a deleted run's id again."""
    return "previously created and deleted" in str(error)


def remove_if_empty(file: str) -> None:
    """A session that was killed early leaves a bare header, at which `wandb sync` gives up."""
    with suppress(OSError):
        if os.path.getsize(file) <= _HEADER_BYTES:
            os.unlink(file)


def _resume(run_id: str, settings: dict[str, Any]) -> Any:
    import wandb

    return wandb.init(id=run_id, resume="allow", reinit="create_new", settings=settings)


def _start_service() -> Any:
    """Give this process a helper that is its alone, and return the user's settings."""
    import wandb

    inherited = os.environ.pop(SERVICE, None)
    try:
        return wandb.setup().settings
    finally:
        os.environ.pop(SERVICE, None)
        os.environ.update({SERVICE: inherited} if inherited else {})
