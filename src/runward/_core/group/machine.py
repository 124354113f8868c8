"""The group machine: one group of workers, from its first attempt until it stops restarting."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from random import Random

from msgspec.structs import replace

from runward._core import events as e
from runward._core import instructions as i
from runward._core.attempts import AttemptLog
from runward._core.group import messages as m
from runward._core.group.attempt import AttemptMachine
from runward._core.group.outbox import Outbox
from runward._model import records as r
from runward._model.faults import Fault
from runward._model.reasons import Why


class Stage(Enum):
    SURVEYING = auto()
    RUNNING = auto()
    BACKING_OFF = auto()
    ENDED = auto()


class GroupMachine:
    """Starts attempts one after another. An `AttemptMachine` decides all that is within one."""

    def __init__(
        self,
        order: i.StartGroup,
        size: int,
        random: Random,
        sent: Sequence[e.FromGroup] = (),
        loss: Fault | None = None,
    ) -> None:
        """In a requeued job, `sent` is the group's news so far, and `loss` what ended its agent."""
        self._size, self._random, self._loss = size, random, loss
        self._log = AttemptLog(order)
        for item in sent:
            self._log.apply(item.news, item.at or 0.0)
        self._outbox = Outbox(self._log, sent[-1].number if sent else 0)
        self._stage = Stage.SURVEYING
        self._attempt: AttemptMachine | None = None
        self._restart_at = math.inf
        self._is_held = self._is_stopped = self._is_vacating = self._has_told_of_outage = False
        self._early: list[i.WarnGroup | m.Vacate] = []
        """Warnings that came during a survey, and are for the attempt that follows it."""

    @property
    def ended(self) -> bool:
        return self._stage is Stage.ENDED

    @property
    def deadline(self) -> float:
        if self._stage is Stage.RUNNING and self._attempt:
            return self._attempt.deadline
        return self._restart_at if self._stage is Stage.BACKING_OFF else math.inf

    def start(self) -> list[m.GroupInstruction]:
        return [m.Survey(self._log.next.latest, is_first=True, after_loss=bool(self._outbox.sent))]

    def handle(self, event: m.GroupEvent, now: float) -> list[m.GroupInstruction]:
        self._outbox.now = now
        match event:
            case i.HoldRestarts(hold):
                self._is_held = hold
            case i.StopGroup() | i.SaveAndStop():
                self._is_stopped = True
            case m.Vacate():
                self._is_vacating = True
        if self._stage is Stage.SURVEYING:
            self._survey(event)
        elif self._stage is Stage.RUNNING and self._attempt:
            self._attempt.handle(event)
            if self._attempt.is_over:
                self._end_attempt(self._attempt)
        if self._stage is Stage.BACKING_OFF:
            self._restart_if_due()
        return self._outbox.take()

    def _survey(self, event: m.GroupEvent) -> None:
        match event:
            case m.Surveyed(found) if self._is_stopped:
                self._recover(found if isinstance(found, e.StoredState) else e.StoredState(), None)
                self._end()
            case i.WarnGroup() | m.Vacate():
                self._early.append(event)
            case m.Held(problem) if not self._has_told_of_outage:
                self._has_told_of_outage = True
                self._outbox.send(r.Noted(Why.STORAGE_DELAYED(problem)))
            case m.Surveyed(Fault() as fault):
                self._give_up(fault)
            case m.Surveyed(e.StoredState() | None as stored):
                if stored is not None:
                    self._recover(stored, self._loss)
                    self._pass_over_deleted(stored)
                self._start_attempt() if self._log.goes_on else self._end()
        # A stop waits only to learn what a lost agent has saved, and not through a storage outage.
        is_worth_waiting = self._log.is_open and not self._has_told_of_outage
        if self._is_stopped and self._stage is Stage.SURVEYING and not is_worth_waiting:
            self._recover(e.StoredState(), None)
            self._end()

    def _recover(self, stored: e.StoredState, cause: Fault | None) -> None:
        for record in self._log.recover(stored, cause, self._random):
            if isinstance(record, r.AttemptFailed):  # The queue has been backoff enough.
                record = replace(
                    record, decision=replace(record.decision, delay_s=0.0, moves=False)
                )
            self._outbox.send(record)

    def _pass_over_deleted(self, stored: e.StoredState) -> None:
        latest = self._log.next.latest
        left = {each.index: each for each in stored.manifests if each.is_resumable}
        if latest and latest.index not in left:
            self._outbox.send(r.Noted(Why.GONE_FROM_STORAGE(checkpoint=latest.name)))
            self._log.next = replace(self._log.next, latest=left[max(left)] if left else None)

    def _give_up(self, fault: Fault) -> None:
        """The storage can't be used, so no worker is started. A failure needs an attempt."""
        self._recover(e.StoredState(), fault)
        if self._log.goes_on:
            self._outbox.tell(r.AttemptStarted(self._log.next.attempt))
            self._recover(e.StoredState(), fault)
        self._end()

    def _start_attempt(self) -> None:
        self._stage = Stage.RUNNING
        self._attempt = AttemptMachine(self._outbox, self._size, self._random)
        early, self._early = self._early, []
        for warning in early:
            self._attempt.handle(warning)

    def _end_attempt(self, attempt: AttemptMachine) -> None:
        if attempt.is_left_open and not self._is_stopped:
            self._suspend()
            return
        attempt.end()
        if attempt.restart_in_s is None:
            self._end(attempt.start_error)
        else:
            self._stage, self._restart_at = (
                Stage.BACKING_OFF,
                self._outbox.now + attempt.restart_in_s,
            )

    def _restart_if_due(self) -> None:
        if self._is_held or self._is_stopped:
            self._end()
        elif self._is_vacating:
            self._suspend()
        elif self._outbox.now >= self._restart_at:
            self._stage = Stage.SURVEYING
            self._outbox.do(m.Survey(self._log.next.latest, is_first=False, after_loss=False))

    def _end(self, start_error: str | None = None) -> None:
        self._stage = Stage.ENDED
        self._outbox.send(e.GroupEnded(start_error))

    def _suspend(self) -> None:
        self._stage = Stage.ENDED
        self._outbox.do(m.Suspend())
