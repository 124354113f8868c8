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
from runward._core.group.elastic import EXPECT_S, GATHER_S, Elasticity
from runward._core.group.outbox import Outbox
from runward._model import records as r
from runward._model.faults import Fault
from runward._model.reasons import Text, Why


class Stage(Enum):
    SURVEYING = auto()
    GATHERING = auto()
    """An elastic group waits for its nodes."""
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
        self._elasticity = Elasticity(self._outbox) if order.spec.resources.fewest else None
        self._restart_at = self._gathering_since = math.inf
        self._is_held = self._is_stopped = self._is_vacating = self._has_told_of_outage = False
        self._early: list[i.WarnGroup | m.Vacate] = []
        """Warnings that came during a survey, and are for the attempt that follows it."""

    @property
    def ended(self) -> bool:
        return self._stage is Stage.ENDED

    @property
    def deadline(self) -> float:
        if self._stage is Stage.RUNNING and self._attempt:
            review_at = self._elasticity.deadline if self._elasticity else math.inf
            return min(self._attempt.deadline, review_at)
        if self._stage is Stage.GATHERING:
            has_expected = self._outbox.now >= self._gathering_since + EXPECT_S
            return self._gathering_since + (GATHER_S if has_expected else EXPECT_S)
        return self._restart_at if self._stage is Stage.BACKING_OFF else math.inf

    def start(self) -> list[m.GroupInstruction]:
        return [m.Survey(self._log.next.latest, is_first=True, after_loss=bool(self._outbox.sent))]

    def handle(self, event: m.GroupEvent, now: float) -> list[m.GroupInstruction]:
        self._outbox.now = now
        match event:
            case i.HoldRestarts(hold):
                self._is_held = hold
                if self._elasticity:
                    self._elasticity.deadline = now
            case i.StopGroup() | i.SaveAndStop():
                self._is_stopped = True
            case m.Vacate():
                self._is_vacating = True
            case _ if self._elasticity and isinstance(event, m.NodeEvent | i.Resize):
                self._elasticity.take(event)
        if self._stage is Stage.SURVEYING:
            self._survey(event)
        elif self._stage is Stage.RUNNING and self._attempt:
            if self._elasticity:
                self._elasticity.review(is_held=self._is_held or self._is_stopped)
            self._attempt.handle(event)
            if self._attempt.is_over:
                self._end_attempt(self._attempt)
        if self._stage is Stage.GATHERING:
            self._start_if_gathered()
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
                self._stage, self._gathering_since = Stage.GATHERING, self._outbox.now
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
            if latest.index not in stored.cleaned:
                self._outbox.send(r.Noted(Why.GONE_FROM_STORAGE(checkpoint=latest.name)))
            self._log.next = replace(self._log.next, latest=left[max(left)] if left else None)

    def _give_up(self, fault: Fault) -> None:
        """The storage can't be used, so no worker is started. A failure needs an attempt."""
        self._recover(e.StoredState(), fault)
        if self._log.goes_on:
            self._outbox.tell(r.AttemptStarted(self._log.next.attempt))
            self._recover(e.StoredState(), fault)
        self._end()

    def _start_if_gathered(self) -> None:
        elasticity, now, since = self._elasticity, self._outbox.now, self._gathering_since
        is_called_off = self._is_stopped or self._is_vacating or self._is_held
        if not self._log.goes_on or (elasticity and is_called_off):
            self._end()
        elif elasticity is None:
            self._start_attempt(AttemptMachine(self._outbox, self._size, self._random))
        elif elasticity.may_start(is_overdue=now >= since + EXPECT_S):
            self._start_attempt(elasticity.begin_attempt(self._random))
        elif now >= since + GATHER_S:
            fewest = self._log.next.spec.resources.fewest
            self._end(Why.TOO_FEW_JOINED(fewest=fewest, waited_s=GATHER_S))

    def _start_attempt(self, attempt: AttemptMachine) -> None:
        self._stage, self._attempt = Stage.RUNNING, attempt
        early, self._early = self._early, []
        for warning in early:
            attempt.handle(warning)

    def _end_attempt(self, attempt: AttemptMachine) -> None:
        self._attempt = None
        if self._elasticity:
            self._elasticity.end_attempt()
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
        elif self._elasticity and not self._elasticity.can_go_on_here:
            self._end()
        elif self._outbox.now >= self._restart_at:
            self._stage = Stage.SURVEYING
            self._outbox.do(m.Survey(self._log.next.latest, is_first=False, after_loss=False))

    def _end(self, start_error: Text | None = None) -> None:
        self._stage = Stage.ENDED
        self._outbox.send(e.GroupEnded(start_error))

    def _suspend(self) -> None:
        self._stage = Stage.ENDED
        self._outbox.do(m.Suspend())
