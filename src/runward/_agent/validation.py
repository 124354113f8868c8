"""One validation: a process, its time limit, and what came of it."""

from functools import partial

from msgspec.structs import replace

from runward._agent.alarm import Alarm
from runward._agent.child import Child
from runward._agent.environment import device_of, gpu_environment
from runward._agent.node import Node
from runward._agent.output import Output
from runward._agent.protocol import Launch
from runward._core.events import ValidationGone
from runward._core.exit_codes import Exit
from runward._core.faults import Fault, Kind
from runward._core.group import messages as m
from runward._core.instructions import StartValidation
from runward._core.placement import Grant
from runward._core.words import duration
from runward._store.folder import Folder


class Validation:
    def __init__(self, node: Node, folder: Folder, order: StartValidation, grant: Grant) -> None:
        spec, manifest = order.spec, order.manifest
        assert spec.validation is not None
        assert manifest.validation is not None
        self._tell = partial(node.tell, folder)
        self._grace_s = spec.backend.grace_period_s
        self._timeout_s = manifest.validation.timeout_s or spec.validation.timeout_s or 0.0
        self._cancelled = ValidationGone(manifest.index)
        self._result: ValidationGone | None = None
        self._alarm = Alarm(self._run_out)
        launch = Launch(
            str(folder.root),
            folder.run,
            spec,
            gpu_environment(grant),
            manifest,
            validates=True,
            device=device_of(0, grant),
        )
        log, source = folder.validation_log(manifest.name), f"validation {manifest.index}"
        self._child = Child(launch, Output(log, "again", source, self._tell), self._hear)
        self._child.start(node.servers, grant.threads)

    def cancel(self, grace_s: float) -> None:
        self._result = self._result or self._cancelled
        self._child.stop(grace_s)

    def _hear(self, events: list[m.GroupEvent]) -> None:
        for event in events:
            match event:
                case m.Spawned() if self._timeout_s > 0:
                    self._alarm.ring_within(self._timeout_s)
                case m.Returned(value=metrics):
                    self._settle(replace(self._cancelled, metrics=metrics))
                case m.Raised(fault=fault) | m.Exited(fault=Fault() as fault):
                    self._settle(replace(self._cancelled, fault=fault))
                case m.CannotStart(reason):
                    fault = Fault(Kind.LOST, Exit.WORKER_LOST, f"could not start: {reason}")
                    self._settle(replace(self._cancelled, fault=fault))
                case m.Gone():
                    self._alarm.cancel()
                    self._tell(self._result or self._cancelled)

    def _settle(self, result: ValidationGone) -> None:
        if self._result is None:
            self._result = result
            self._alarm.cancel()
            self._alarm.ring_within(self._grace_s)  # In case it lingers.

    def _run_out(self) -> None:
        if self._result is None:
            message = f"timed out after {duration(self._timeout_s)}"
            fault = Fault(Kind.USER, Exit.WORKER_HUNG, message)
            self._result = replace(self._cancelled, fault=fault, timed_out=True)
        self._child.stop(self._grace_s)
