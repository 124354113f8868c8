"""One validation: a process, its time limit, and what came of it."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from runward._agent.node_workers import Spawner
from runward._core.events import ValidationGone
from runward._core.group import messages as m
from runward._core.instructions import StartValidation
from runward._model.exit_codes import Exit
from runward._model.faults import OUT_OF_TIME, Fault, Kind
from runward._model.reasons import Why
from runward._os.alarm import Alarm
from runward._protocol.controller import ToAgent
from runward._protocol.nodes import StartWorkers, WorkersEvent


class ValidationRunner:
    """Starts a validation on one of the nodes, and reports once its process is gone."""

    def __init__(
        self, spawners: Sequence[Spawner], order: ToAgent, report: Callable[[ValidationGone], None]
    ) -> None:
        assert isinstance(order.order, StartValidation)
        spec, manifest = order.order.spec, order.order.manifest
        assert spec.validation is not None
        assert manifest.validation is not None
        self._report = report
        self._grace_s = spec.grace_s
        self._timeout_s = manifest.validation.timeout_s or spec.validation.timeout_s or 0.0
        self._cancelled = ValidationGone(manifest.index)
        self._result: ValidationGone | None = None
        self._alarm, self._notice = Alarm(self._run_out), Alarm(self._leave)
        [(node, grant)] = order.grants.items()
        request = StartWorkers(order.ticket, order.run, spec, grant, manifest, validates=True)
        self._send = spawners[node](request, self._on_events)

    def cancel(self, grace_s: float) -> None:
        self._result = self._result or self._cancelled
        self._send(m.StopWorkers(grace_s))

    def vacate(self, notice_s: float) -> None:
        self._notice.fire_within(notice_s)

    def _on_events(self, events: list[WorkersEvent]) -> None:
        for event in events:
            match event:
                case m.Spawned() if self._timeout_s > 0:
                    self._alarm.fire_within(self._timeout_s)
                case m.Returned(value=metrics):
                    self._settle(replace(self._cancelled, metrics=metrics))
                case m.Raised(fault=fault) | m.Exited(fault=Fault() as fault):
                    self._settle(replace(self._cancelled, fault=fault))
                case m.CannotStart(reason):
                    fault = Fault(Kind.LOST, Exit.WORKER_LOST, Why.VALIDATION_NOT_STARTED(reason))
                    self._settle(replace(self._cancelled, fault=fault))
                case m.Gone():
                    self._alarm.cancel()
                    self._notice.cancel()
                    self._report(self._result or self._cancelled)

    def _settle(self, result: ValidationGone) -> None:
        if self._result is None:
            self._result = result
            self._alarm.cancel()
            self._alarm.fire_within(self._grace_s)  # In case it lingers.

    def _run_out(self) -> None:
        if self._result is None:
            message = Why.VALIDATION_TIMED_OUT(timeout_s=self._timeout_s)
            fault = Fault(Kind.USER, Exit.WORKER_HUNG, message)
            self._result = replace(self._cancelled, fault=fault, timed_out=True)
        self._send(m.StopWorkers(self._grace_s))

    def _leave(self) -> None:
        fault = replace(OUT_OF_TIME, message=Why.VALIDATION_OUT_OF_TIME())
        self._result = self._result or replace(self._cancelled, fault=fault)
        self._send(m.StopWorkers(self._grace_s))
