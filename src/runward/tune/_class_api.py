"""Trainables that are classes, and the loop that steps one in a trial's worker."""

import math
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runward._core.children.search import Config
from runward._core.group import messages as m
from runward._model.checkpoints import SaveKind, StateSave
from runward._model.errors import UsageError
from runward._store import files
from runward._store.code.pickling import dumps
from runward._values.metrics import freeze
from runward._worker.session import Session, current
from runward._worker.staging import Upload
from runward.train import get_checkpoint, get_context

_RETURNED = "returned.pickle"
"""The file of a dict that `save_checkpoint` returned."""


class Trainable:
    """Derive from this, and give the class to a `Tuner`. Only `step` must be written.

    A trial calls `step` until it is stopped, or until a result has `"done": True`. With
    `save_checkpoint` and `load_checkpoint` it is saved now and then, when it is paused and at its
    end, and so goes on after a fault.
    """

    def __init__(self, config: Config | None = None, **parameters: Any) -> None:
        self.config, self._iteration = {} if config is None else config, 0
        self.setup(self.config, **parameters)

    def setup(self, config: Config) -> None:
        """Make what the steps need. It also gets the keywords of `with_parameters`."""

    def step(self) -> dict[str, Any]:
        """Train a while, and return metrics. `"should_checkpoint": True` asks for a save."""
        raise NotImplementedError(f"{type(self).__name__} needs a method step()")

    def save_checkpoint(self, checkpoint_dir: str) -> dict[str, Any] | str | None:
        """Write files into this folder, or return a dict."""
        raise NotImplementedError

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Restore from the dict that was returned, or else from the folder at this path."""
        raise NotImplementedError(f"{type(self).__name__} needs a method load_checkpoint()")

    def cleanup(self) -> None:
        """Called when the trial's process ends in an orderly way."""

    def get_config(self) -> Config:
        return self.config

    @property
    def iteration(self) -> int:
        """The number of completed steps."""
        return self._iteration

    @property
    def training_iteration(self) -> int:
        return self._iteration

    @property
    def trial_id(self) -> str:
        return get_context().get_trial_id()

    @property
    def trial_name(self) -> str:
        return get_context().get_trial_name()

    @property
    def logdir(self) -> str:
        return get_context().get_trial_dir()


def can_save(cls: type[Trainable]) -> bool:
    return cls.save_checkpoint is not Trainable.save_checkpoint


def run_trainable(config: Config, *, trainable: type[Trainable], **parameters: Any) -> None:
    instance = trainable(config, **parameters)
    try:
        _Loop(instance, current("a Trainable")).run()
    finally:
        instance.cleanup()


class _Loop:
    """Between steps it asks the lead agent whether to save, as a `State` does."""

    def __init__(self, trainable: Trainable, session: Session) -> None:
        self._trainable, self._session, self._spec = trainable, session, session.launch.spec
        self._can_save = can_save(type(trainable))
        self._metrics: Mapping[str, Any] = {}

    def run(self) -> None:
        trainable, session = self._trainable, self._session
        if checkpoint := get_checkpoint():
            with checkpoint.as_directory() as folder:
                returned = Path(folder, _RETURNED)
                saved = pickle.loads(returned.read_bytes()) if returned.exists() else folder
                trainable.load_checkpoint(saved)
        trainable._iteration = self._saved_step = session.reports
        first = session.launch.checkpoint
        is_done = first is not None and first.row.metrics.get("done") is True
        while not is_done:
            self._between_steps(is_last=False)
            is_done = self._step()
        self._between_steps(is_last=True)

    def _step(self) -> bool:
        """Returns whether it was the last."""
        trainable, every = self._trainable, self._spec.retention.frequency
        result = trainable.step()
        if not isinstance(result, Mapping):
            name = type(trainable).__name__
            raise UsageError(f"{name}.step() must return a dict of metrics, not {result!r:.80}")
        trainable._iteration += 1
        self._metrics, upload = freeze(result), None
        is_due = bool(every) and trainable.iteration % every == 0
        if self._can_save and (is_due or result.get("should_checkpoint")):
            folder = self._session.staging_folder()
            upload = Upload(
                str(folder), None, True, False, False, self._write(folder, SaveKind.REPORTED)
            )
        self._session.report(result, upload, None)
        return self._metrics.get("done") is True

    def _between_steps(self, *, is_last: bool) -> None:
        if not self._can_save:
            return
        session, step, is_automatic = (
            self._session,
            self._trainable.iteration,
            self._spec.saves_on_stop,
        )
        wants_save = is_last and is_automatic and step > self._saved_step
        period_s = None if is_automatic else math.inf
        stepped = m.Stepped(session.rank, step, 0, period_s, wants_save, has_left=is_last)
        following = session.ask(*session.warnings.news, stepped).next_step
        assert following is not None
        if following.saves:
            row = session.row(session.reports, dict(self._metrics))
            session.save(row, lambda folder: self._write(folder, SaveKind.AUTOMATIC))
            session.join(m.Op.SAVED)
        if following.stops:
            session.ask()

    def _write(self, folder: Path, kind: SaveKind) -> StateSave:
        returned = self._trainable.save_checkpoint(str(files.make_folder(folder)))
        if isinstance(returned, Mapping):
            (folder / _RETURNED).write_bytes(dumps(returned))
        self._saved_step = self._trainable.iteration
        return StateSave(kind, self._saved_step)
