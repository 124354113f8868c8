"""The part of the run machine that looks after checkpoints: their validation and retention."""

import re
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from runward._core import events as e
from runward._core import instructions as i
from runward._core import retry
from runward._core.history import History
from runward._core.machine import Machine
from runward._core.training.retention import surplus
from runward._model import records as r
from runward._model.checkpoints import CheckpointStatus
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.spec import TrainSpec
from runward._model.states import State
from runward._values.metrics import kinds, number
from runward._values.words import counted


class Asker(NamedTuple):
    question: int
    until: float


class Keeping(Machine):
    def __init__(self, history: History, spec: TrainSpec) -> None:
        super().__init__(history)
        self._spec = spec
        self._outage = ""
        """Why the checkpoints' storage is out of reach. Meanwhile nothing starts."""
        self._has_pruned = False
        self._is_checking = False
        """Retention waits to hear which checkpoints are still at the URL."""
        self._gone: set[int] = set()
        """Deleted by a person, and dropped as soon as no validation has them."""
        self._queued: deque[int] = deque()
        self._validating: set[int] = set()
        self._tries: Counter[int] = Counter()
        self._askers: dict[int, Asker] = {}
        """Ranks that wait for validations to settle."""

    def _take_stock(self, found: e.StoredState, validating: Sequence[int]) -> None:
        """Square the history with what an earlier controller has left."""
        history = self.history
        if self._spec.storage_url is None:
            on_disk = {manifest.index for manifest in found.manifests}
            for index in sorted(history.checkpoints.keys() - on_disk):
                self._drop_gone(index)
        pending = [manifest.index for manifest in history.pending]
        self._validating = {index for index in pending if index in validating}
        for index in sorted(self._validating):
            self._record(r.ValidationStarted(index))
        self._queued.extend(index for index in pending if index not in validating)

    def _adopt(self, found: e.StoredState) -> None:
        """Record the commits that a dead agent never told."""
        self._finish_deleting(found)
        for manifest in sorted(found.manifests, key=lambda manifest: manifest.index):
            if manifest.index >= self.history.next_index:
                self._keep(r.CheckpointCommitted(manifest))
        self._prune()

    def _finish_deleting(self, found: e.StoredState) -> None:
        history = self.history
        for manifest in found.manifests:
            if manifest.index < history.next_index and manifest.index not in history.checkpoints:
                self._do(i.DeleteCheckpoint(manifest))

    def _keep(self, committed: r.CheckpointCommitted) -> None:
        self._record(committed)
        if committed.manifest.validation is not None:
            self._queued.append(committed.manifest.index)

    def _drop_gone(self, index: int) -> None:
        manifest = self.history.checkpoints[index].manifest
        where = self._spec.storage_url and "storage"
        self._record(r.Noted(f"{manifest.name} is gone from the run's {where or 'folder'}"))
        self._record(r.CheckpointDropped(index))
        self._do(i.ForgetCheckpoint(manifest))
        if index in self._queued:
            self._queued.remove(index)

    def _take_check(self, gone: Sequence[int]) -> None:
        self._gone.update(gone)
        self._is_checking = False
        self._drop_surplus()

    def _prune(self) -> None:
        """A checkpoint that a person deleted must not keep its place among the best.

        The controller looks in a folder before each event that leads here. A URL has to be asked.
        """
        if self._spec.storage_url is None:
            self._drop_surplus()
        elif not self._is_checking and self._spec.retention.keep is not None:
            self._is_checking = True
            self._do(i.CheckCheckpoints())

    def _drop_surplus(self) -> None:
        for index in sorted(self._gone & self.history.checkpoints.keys() - self._validating):
            self._drop_gone(index)
        checkpoints, retention = self.history.checkpoints.values(), self._spec.retention
        for kept in surplus(checkpoints, retention):
            if retention.objective and not self._has_pruned:
                self._has_pruned = True
                self._check_scored(retention.objective.metric)
            self._record(r.CheckpointDropped(kept.manifest.index))
            self._do(i.DeleteCheckpoint(kept.manifest))

    def _check_scored(self, metric: str) -> None:
        """A mistyped name would otherwise show only after the best checkpoints were gone."""
        known = [kept.metrics for kept in self.history.checkpoints.values()]
        if not self.history.pending and all(number(found, metric) is None for found in known):
            has = kinds(known[-1]) or "none"
            warning = f"no checkpoint has a number for {metric!r}, so the newest are kept"
            self._record(r.Noted(f"{warning}; the last has {has}"))

    def _start_validations(self) -> None:
        if self.history.is_aborting or self.history.state is State.INITIALIZING or self._outage:
            return
        validation = self._spec.validation
        while self._queued and validation is None:  # The code was changed since they were asked.
            status, fault = CheckpointStatus.VALIDATION_FAILED, _NO_VALIDATION
            self._record(r.ValidationEnded(self._queued.popleft(), status, fault=fault))
            self._prune()
        while self._queued and validation and len(self._validating) < validation.max_in_flight:
            index = self._queued.popleft()
            self._validating.add(index)
            self._tries[index] += 1
            self._record(r.ValidationStarted(index))
            self._do(i.StartValidation(self._spec, self.history.checkpoints[index].manifest))

    def _end_validation(self, gone: e.ValidationGone) -> None:
        self._validating.remove(gone.index)
        if gone.metrics is not None:
            status = CheckpointStatus.VALIDATED
        elif gone.timed_out:
            status = CheckpointStatus.VALIDATION_TIMEOUT
        elif gone.fault and gone.fault.kind is Kind.OUTAGE:
            status, self._outage = CheckpointStatus.PENDING_VALIDATION, gone.fault.message
            self._queued.appendleft(gone.index)
        elif gone.fault and not retry.validates_again(gone.fault, self._tries[gone.index]):
            status = CheckpointStatus.VALIDATION_FAILED
        else:
            status = CheckpointStatus.PENDING_VALIDATION
            self._queued.appendleft(gone.index)
        self._record(r.ValidationEnded(gone.index, status, gone.metrics or {}, gone.fault))
        self._prune()

    def _sum_up(self) -> None:
        """A list of runs shows only this message, and FINISHED alone would look like all's well."""
        outcome, failed = self.history.outcome, sum(bool(v.fault) for v in self.history.validations)
        if outcome and outcome.status == Exit.SUCCESS:
            told = re.sub(r", but \d+ validations? failed$", "", outcome.message)
            told += f", but {counted(failed, 'validation')} failed" if failed else ""
            if told != outcome.message:
                self._record(r.Concluded(Exit.SUCCESS.because(told)))

    def _answer_askers(self) -> None:
        if self._is_checking:
            return
        settled = not self._validating and bool(self._outage or not self._queued)
        for rank, asker in list(self._askers.items()):
            if settled or self._now >= asker.until:
                del self._askers[rank]
                kept = tuple(self.history.checkpoints.values())
                self._do(i.ListCheckpoints(rank, kept, asker.question))


_NO_VALIDATION = Fault(Kind.USER, Exit.EXCEPTION, "can't run: the run has no validation_config now")
