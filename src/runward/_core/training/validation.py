"""Which of a run's checkpoints is validated next, and what a validation's end means."""

from collections import Counter, deque
from collections.abc import Sequence

from runward._core import instructions as i
from runward._core import retry
from runward._core.events import ValidationGone
from runward._core.history import History
from runward._core.machine import Emit
from runward._model import records as r
from runward._model.checkpoints import CheckpointStatus, Manifest
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.reasons import Why
from runward._model.spec import TrainSpec

_NOT_CONFIGURED = Fault(Kind.USER, Exit.EXCEPTION, Why.VALIDATION_NOT_CONFIGURED())


class ValidationQueue:
    """The checkpoints that await validation, oldest first, and the validations in flight."""

    def __init__(self, history: History, spec: TrainSpec, emit: Emit) -> None:
        self._history, self._spec, self._emit = history, spec, emit
        self._queued: deque[int] = deque()
        self.in_flight: set[int] = set()
        self._tries: Counter[int] = Counter()

    @property
    def has_queued(self) -> bool:
        while self._queued and self._queued[0] not in self._history.checkpoints:
            self._queued.popleft()  # A person has deleted that checkpoint.
        return bool(self._queued)

    def adopt(self, alive: Sequence[int]) -> None:
        """Queue what an earlier controller left pending, but for validations that are `alive`."""
        for manifest in self._history.pending:
            if manifest.index in alive:
                self.in_flight.add(manifest.index)
                self._emit(r.ValidationStarted(manifest.index))
            else:
                self._queued.append(manifest.index)

    def add(self, manifest: Manifest) -> None:
        if manifest.validation is not None:
            self._queued.append(manifest.index)

    def start_next(self) -> bool:
        """Start as many as may run at once. Returns whether any has failed without starting."""
        settings, has_failed = self._spec.validation, False
        while self.has_queued and not (settings and len(self.in_flight) >= settings.max_in_flight):
            index = self._queued.popleft()
            if settings is None:  # The code was changed since the validation was asked for.
                status, has_failed = CheckpointStatus.VALIDATION_FAILED, True
                self._emit(r.ValidationEnded(index, status, fault=_NOT_CONFIGURED))
            else:
                self.in_flight.add(index)
                self._tries[index] += 1
                self._emit(r.ValidationStarted(index))
                self._emit(i.StartValidation(self._spec, self._history.checkpoints[index].manifest))
        return has_failed

    def end(self, gone: ValidationGone) -> None:
        self.in_flight.remove(gone.index)
        if gone.metrics is not None:
            status = CheckpointStatus.VALIDATED
        elif gone.timed_out:
            status = CheckpointStatus.VALIDATION_TIMEOUT
        elif gone.fault and not retry.validates_again(gone.fault, self._tries[gone.index]):
            status = CheckpointStatus.VALIDATION_FAILED
        else:
            status = CheckpointStatus.PENDING_VALIDATION
            self._queued.appendleft(gone.index)
        self._emit(r.ValidationEnded(gone.index, status, gone.metrics or {}, gone.fault))
        if status is CheckpointStatus.VALIDATED and self._spec.judged:
            self._emit(i.Judge(self._history.validations[-1]))

    def cancel(self, grace_s: float) -> None:
        for index in sorted(self.in_flight):
            self._emit(i.CancelValidation(index, grace_s))
