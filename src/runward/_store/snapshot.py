"""A run as a reader sees it at one moment."""

import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from msgspec.structs import replace

from runward._core.history import Histories, History, has_results, live_jobs, trials_of
from runward._core.reports import that_count
from runward._model.errors import RunNotFoundError
from runward._model.records import ROOT
from runward._model.reports import Metrics, Row
from runward._model.spec import JobSpec, RetentionPolicy, Spec, TrainSpec, TrialSpec, training_of
from runward._model.states import UNATTENDED, State
from runward._store.checkpoints.presence import Stock
from runward._store.folder import Folder
from runward._store.journal.lease import is_held
from runward._store.journal.segments import Journal, has_grown, read_journal
from runward._store.metrics import last_row, read_rows
from runward._values.words import duration


def kind_of(spec: Spec) -> str:
    return str(spec.__struct_config__.tag)


class Snapshot:
    def __init__(
        self, folder: Folder, journal: Journal, *, held: bool, stock: Stock | None = None
    ) -> None:
        if folder.run not in journal.histories:
            raise RunNotFoundError(f"there is no run at {folder.path}")
        self.folder, self.journal, self.held = folder, journal, held
        self.run: History = journal.histories[folder.run]
        self._stock = stock or Stock()

    @classmethod
    def read(cls, folder: Folder) -> "Snapshot":
        while True:
            journal = read_journal(folder.journal)
            held = is_held(folder, journal)
            # A controller that is gone now may have ended the run since the journal was read.
            if held or not journal.segments or not has_grown(folder.journal, journal):
                return cls(folder, journal, held=held)

    def refreshed(self) -> "Snapshot":
        """Cheaper than `read` when nothing has changed."""
        held = is_held(self.folder, self.journal)
        if has_grown(self.folder.journal, self.journal):
            return Snapshot.read(self.folder)
        return Snapshot(self.folder, self.journal, held=held)

    def of(self, run: str) -> "Snapshot":
        return Snapshot(self.folder.of(run), self.journal, held=self.held, stock=self._stock)

    def with_trials(self) -> Iterator["Snapshot"]:
        """This run and then, if it is a sweep, each of its trials."""
        yield self
        yield from map(self.of, self.trials)

    def present(self) -> History:
        """`run`, without the checkpoints that a person has deleted. It looks at the storage."""
        if not (kept := dict(self.run.checkpoints)):
            return self.run
        gone = self._stock.gone(self.folder, self.training.storage_url, kept.values())
        return replace(self.run, checkpoints={at: kept[at] for at in kept if at not in gone})

    @property
    def attended(self) -> bool:
        return self.held and not self.run.is_terminal

    @property
    def status(self) -> str:
        if self.held or self.run.is_terminal or self.run.state is State.PAUSED:
            return self.run.status.value
        return UNATTENDED

    @property
    def detail(self) -> str:
        from runward._present import detail as details

        detail = details.detail(self.run, self.trials)
        if polled_at := self.polled_at:
            detail += f"; as of {duration(max(0.0, time.time() - polled_at))} ago"
        if self.status != UNATTENDED:
            return detail
        going_on = ", but its job may go on" if self.has_live_job else ""
        return f"no controller{going_on}; last seen: {detail}"

    @property
    def has_live_job(self) -> bool:
        """Whether its workers may be in a batch job, which needs no controller."""
        if self.run.is_terminal or isinstance(self.run.spec, JobSpec):
            return False
        return bool(live_jobs(self.journal.histories))

    @property
    def has_results(self) -> bool:
        return has_results(self.journal.histories)

    @property
    def kind(self) -> str:
        return kind_of(self.run.spec)

    @property
    def training(self) -> TrainSpec:
        return training_of(self.journal.histories[ROOT].spec)

    @property
    def settings(self) -> TrainSpec | JobSpec:
        return self.run.spec if isinstance(self.run.spec, JobSpec) else self.training

    @property
    def retention(self) -> RetentionPolicy:
        return RetentionPolicy() if isinstance(self.run.spec, JobSpec) else self.training.retention

    @property
    def config(self) -> Metrics | None:
        return self.run.spec.config if isinstance(self.run.spec, TrainSpec | TrialSpec) else None

    @property
    def polled_at(self) -> float | None:
        """When a batch job's scheduler last told of it."""
        attempt = self.run.open_attempt
        if not (attempt and attempt.job and attempt.job.submitted_at):
            return None
        with suppress(FileNotFoundError):
            return max(attempt.job.submitted_at, self.folder.polled.stat().st_mtime)
        return attempt.job.submitted_at

    @cached_property
    def trials(self) -> Histories:
        return trials_of(self.journal.histories) if self.folder.run == ROOT else {}

    @cached_property
    def last(self) -> Row | None:
        """Rank 0's last report. The journal learns it only when an attempt ends."""
        attempt = self.run.open_attempt
        if attempt or (self.folder.run == ROOT and not self.held and self.has_live_job):
            row = last_row(self.folder.metrics(0))
            if row and row.attempt >= (attempt.number if attempt else self.run.next_attempt):
                return row
        return self.run.last

    def rows(self) -> list[Row]:
        """Rank 0's reports, without those that a restart went back over."""
        return that_count(read_rows(self.folder.metrics(0)), self.run)
