"""A run as a reader sees it at one moment."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property

from msgspec.structs import replace

from runward._core.history import History
from runward._core.reports import that_count
from runward._core.tree import Runs, RunTree
from runward._model.errors import RunNotFoundError
from runward._model.jobs import Phase, Submission
from runward._model.records import ROOT, Role
from runward._model.reports import Metrics, Row
from runward._model.spec import JobSpec, RetentionPolicy, TrainSpec
from runward._model.states import UNATTENDED, State
from runward._store.checkpoints.presence import DeletionFinder
from runward._store.folder import Folder
from runward._store.journal.lease import is_held
from runward._store.journal.segments import Journal, has_grown, is_replaced, read_journal
from runward._store.metrics import last_row, read_rows


class Snapshot:
    """One run of a journal that has been read, with whether a controller holds it."""

    def __init__(
        self, folder: Folder, journal: Journal, *, held: bool, source: "Snapshot | None" = None
    ) -> None:
        if folder.run not in journal.tree:
            raise RunNotFoundError(f"there is no run at {folder.path}")
        self.folder, self.journal, self.held = folder, journal, held
        self.tree = journal.tree
        self.run: History = self.tree[folder.run]
        self.successor: Submission | None = source.successor if source else None
        """With no controller, the job that will bring one. `_batch/successor.py` finds it."""
        if folder.mirror and not source and (seen := folder.mirror_now):
            self.successor = seen.successor
        self._deletions: DeletionFinder = source._deletions if source else DeletionFinder()
        self.is_validated: Callable[[str], bool] = self.tree.is_validated
        if journal.length:  # The tree is no controller's, so it stays as it is.
            self.is_validated = source.is_validated if source else cache(self.tree.is_validated)

    @classmethod
    def read(cls, folder: Folder) -> "Snapshot":
        while True:
            journal = read_journal(folder.journal)
            held = is_held(folder, journal)
            # A controller that is gone now may have ended the run since the journal was read.
            if held or not journal.segments or not has_grown(folder.journal, journal):
                return cls(folder, journal, held=held)

    @classmethod
    def of_tree(cls, folder: Folder, tree: RunTree) -> "Snapshot":
        """For the controller that holds the tree."""
        return cls(folder, Journal(tree), held=True)

    def refreshed(self) -> "Snapshot":
        """Cheaper than `read` when nothing has changed."""
        held = is_held(self.folder, self.journal)
        path = self.folder.journal
        if is_replaced(path, self.journal) or has_grown(path, self.journal):
            return Snapshot.read(self.folder)
        return Snapshot(self.folder, self.journal, held=held)

    def awaiting(self, job: Submission) -> "Snapshot":
        snapshot = self.of(self.folder.run)
        snapshot.successor = job
        return snapshot

    def of(self, run: str) -> "Snapshot":
        return Snapshot(self.folder.of(run), self.journal, held=self.held, source=self)

    def with_trials(self) -> Iterator["Snapshot"]:
        """This run and then, if it is a sweep, each of its trials."""
        yield self
        yield from map(self.of, self.trials)

    def present(self) -> History:
        """`run`, without the checkpoints that a person has deleted. It looks at the storage."""
        if not (kept := dict(self.run.checkpoints)):
            return self.run
        gone = self._deletions.gone(self.folder, self.training.storage_url, kept.values())
        return replace(self.run, checkpoints={at: kept[at] for at in kept if at not in gone})

    @property
    def attended(self) -> bool:
        return self.held and not self.run.is_terminal

    @property
    def goes_on(self) -> bool:
        """Whether the run gets any further with no person's help."""
        return bool(self.held or self.successor) and not self.run.is_terminal

    @property
    def status(self) -> str:
        is_paused = self.run.state is State.PAUSED and not self.run.is_between_turns
        if self.held or self.run.is_terminal or is_paused:
            return self.run.status.value
        if self.successor is None:
            return UNATTENDED
        is_queued = self.successor.phase is Phase.WAITING and self.run.status is State.RUNNING
        return (State.SCHEDULING if is_queued and not self.run.outcome else self.run.status).value

    @property
    def has_live_job(self) -> bool:
        """Whether its workers may be in a batch job, which needs no controller."""
        if self.run.is_terminal or self.run.role is Role.ALLOCATION:
            return False
        return bool(self.tree.live_allocations)

    @property
    def kind(self) -> str:
        """A map's worker is stored with a trial's spec."""
        return "worker" if self.run.role is Role.WORKER else self.run.spec.kind

    @property
    def training(self) -> TrainSpec:
        """The settings of a training run, or those that a sweep's trials share."""
        training = self.tree.root.spec.training
        assert training is not None
        return training

    @property
    def settings(self) -> TrainSpec | JobSpec:
        return self.run.spec if isinstance(self.run.spec, JobSpec) else self.training

    @property
    def retention(self) -> RetentionPolicy:
        return getattr(self.settings, "retention", RetentionPolicy())

    @property
    def config(self) -> Metrics | None:
        return self.run.spec.config

    @property
    def polled_at(self) -> float | None:
        """When a batch job's scheduler last told of it."""
        attempt = self.run.open_attempt
        if not (attempt and attempt.job and attempt.job.submitted_at):
            return None
        with suppress(FileNotFoundError):
            return max(attempt.job.submitted_at, self.folder.polled.stat().st_mtime)
        return attempt.job.submitted_at

    @property
    def trials(self) -> Runs:
        return self.tree.children(self.folder.run, Role.TRIAL)

    @property
    def allocations(self) -> Runs:
        return self.tree.children(self.folder.run, Role.ALLOCATION)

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
