"""The group machine: one group of workers, from its first attempt until it stops restarting.

An attempt ends in two steps. First its fate is settled: the workers returned, a failure was
concluded, or a stop was ordered. Then they are stopped, and only when every one is gone does the
attempt end, and the next begin. Faults that come after the first step are of our own making.
"""

import math
from collections.abc import Iterable
from enum import Enum, auto
from random import Random

from runward._core import events as e
from runward._core import instructions as i
from runward._core import retry
from runward._core.group import messages as m
from runward._core.group.attempt import LiveAttempt
from runward._core.group.lockstep import Disagreement, Round, decode_row
from runward._core.group.warning import TIME_LIMIT
from runward._model import records as r
from runward._model.exit_codes import Exit
from runward._model.faults import OUT_OF_TIME, Failure, Fault, Kind
from runward._model.spec import Script
from runward._values.words import duration, name_ranks

SILENCE_WARNING_S = 600.0
UNEVEN_WARNING_S = 20.0
PREEMPTION_NOTICE_S = 60.0
"""How long warned workers have to save. Once they have, only the grace period is left."""


class Timer(Enum):
    INQUIRY = auto()
    SILENCE = auto()
    UNEVEN = auto()
    PREEMPTION = auto()
    RELEASE = auto()
    BACKOFF = auto()


class GroupMachine:
    def __init__(self, order: i.StartGroup, random: Random, told: int = 0) -> None:
        self._spec, self._random = order.spec, random
        self._size = order.spec.resources.workers
        self._grace_s = order.spec.backend.grace_period_s
        self._number, self._spent = order.attempt - 1, order.spent
        self._latest, self._next_index = order.latest, order.next_index
        self._can_resume = order.can_resume
        self._held = self._stopped = self.ended = False
        self._vacating: m.Vacate | None = None
        self._told = told
        self._timers: dict[Timer, float] = {}
        self._now = 0.0
        self._out: list[m.GroupInstruction] = []

    def start(self, now: float) -> list[m.GroupInstruction]:
        self._now, self._out = now, []
        self._start_attempt()
        return self._out

    def handle(self, event: m.GroupEvent, now: float) -> list[m.GroupInstruction]:
        self._now, self._out = now, []
        if self.ended:
            return self._out
        try:
            self._react(event)
            self._keep_step()
        except Disagreement as disagreement:
            self._attempt.can_commit = False
            notice = self._attempt.notice  # Ranks that hear a warning may leave at any step.
            fault = Fault(Kind.USER, Exit.RANKS_DISAGREE, str(disagreement))
            self._fail_as_group(notice.fault(has_left=True) if notice.heard else fault)
        self._review()
        return self._out

    @property
    def deadline(self) -> float:
        return min(self._timers.values(), default=math.inf)

    def _react(self, event: m.GroupEvent) -> None:
        attempt = self._attempt
        match event:
            case m.Report():
                floor = attempt.lockstep.floor
                attempt.lockstep.report(event)
                attempt.has_reported = True
                if event.shard:
                    attempt.notice.note_checkpoint()
                self._expect_life()
                if attempt.lockstep.floor > floor:
                    self._timers.pop(Timer.UNEVEN, None)
            case m.Staged(rank, report):
                attempt.lockstep.staged(rank, report)
            case m.AwaitCommits(rank):
                attempt.lockstep.await_commits(rank)
            case m.Join(rank, op, value) if not attempt.settled:
                if (values := attempt.lockstep.join(rank, op, value)) is not None:
                    self._complete(op, values)
            case m.AskCheckpoints(rank, validated, timeout_s):
                self._wait_for_controller({rank}, e.CheckpointsWanted(rank, validated, timeout_s))
            case i.ListCheckpoints(rank, checkpoints, asked) if attempt.asking.get(rank) == asked:
                self._answer({rank}, m.Answer(checkpoints=checkpoints))
            case i.Proceed(report) if attempt.wants_verdict and report == attempt.lockstep.floor:
                self._answer(set(attempt.asking), m.Answer())
            case m.Committed():
                self._note_commit(event)
            case m.WriteFailed(fault):
                attempt.committing = attempt.can_commit = False
                self._fail_as_group(fault)
            case m.Held(reason):
                self._note("storage", f"{reason}; trying again")
                self._expect_life()
            case m.Spawned(rank, host, pid, gpus):
                attempt.workers[rank] = r.Worker(rank, host, pid, gpus)
                self._expect_life()
            case m.Printed() if self._spec.is_script and not attempt.has_reported:
                self._expect_life()  # A script that never reports has no other sign of life.
            case m.Returned(rank):
                attempt.lockstep.leave(rank)
                attempt.returned = event if rank == 0 else attempt.returned
            case m.Done() if not attempt.settled and not attempt.inquiry.faults:
                attempt.succeeded = True
                self._settle(self._grace_s)
            case m.Raised(rank, fault) | m.Exited(rank, fault):
                self._note_end(rank, fault)
            case m.Reads() if not attempt.has_read:
                name = attempt.unread.name if attempt.unread else None
                attempt.has_read, attempt.unread, self._can_resume = True, None, True
                self._tell(r.CheckpointRead(name))
            case m.Handles():
                self._note_handling()
            case m.Heard(signal) if not attempt.settled:
                attempt.notice.heard = signal
            case m.Gone(rank):
                attempt.alive.discard(rank)
            case m.CannotStart(reason) if not attempt.settled:
                attempt.start_error = reason
                self._settle(grace_s=0.0)
            case m.Warned(rank, signal):
                self._take_warning(signal, {rank})
            case i.WarnGroup(signal) if not attempt.settled:
                self._take_warning(signal, set(range(self._size)))
                self._out.append(m.SignalWorkers(signal))
            case m.Vacate():
                self._vacate(event)
            case i.HoldRestarts(hold):
                self._held = hold
            case i.StopGroup(grace_s):
                self._stopped = True
                self._settle(grace_s)
            case m.StacksDumped(number, text) if number == self._number and not attempt.settled:
                self._judge_silence(text)
            case e.Tick():
                for timer in sorted(self._timers, key=self._timers.__getitem__):
                    if self._timers.get(timer, math.inf) <= self._now:
                        del self._timers[timer]
                        self._ring(timer)

    def _ring(self, timer: Timer) -> None:
        attempt = self._attempt
        match timer:
            case Timer.INQUIRY:
                self._conclude_inquiry()
            case Timer.SILENCE:
                self._out.append(m.DumpStacks(self._number))
            case Timer.UNEVEN:
                waited = duration(UNEVEN_WARNING_S)
                self._note(
                    "uneven",
                    f"{attempt.lockstep}, and those behind have made none for {waited}. "
                    "Every rank must call report() equally often.",
                )
            case Timer.PREEMPTION:
                self._preempt(attempt.notice.ranks, has_left=False)
            case Timer.RELEASE:
                self._out.append(m.StopWorkers(self._grace_s))
            case Timer.BACKOFF:
                self._start_attempt()

    def _tell(self, news: e.GroupNews) -> None:
        self._told += 1
        self._out.append(e.FromGroup(self._told, news))

    def _note(self, topic: str, warning: str) -> None:
        if topic not in self._attempt.noted:
            self._attempt.noted.add(topic)
            self._tell(r.Noted(warning))

    # Keeping the ranks in step.

    def _keep_step(self) -> None:
        attempt, lockstep = self._attempt, self._attempt.lockstep
        if attempt.can_commit and not attempt.committing and (round_ := lockstep.paired_round()):
            self._commit(round_)
        self._release()
        if attempt.settled or attempt.inquiry.faults:
            return
        lockstep.check()
        if not lockstep.looks_uneven:
            self._timers.pop(Timer.UNEVEN, None)
        elif Timer.UNEVEN not in self._timers and "uneven" not in attempt.noted:
            self._timers[Timer.UNEVEN] = self._now + UNEVEN_WARNING_S

    def _release(self) -> None:
        lockstep = self._attempt.lockstep
        if lockstep.awaiting and (ranks := lockstep.release()):
            location = self._latest.location if self._latest else None
            self._out.append(m.Reply(ranks, m.Answer(latest=location)))

    def _commit(self, round_: Round) -> None:
        attempt = self._attempt
        if round_.commit is None:
            shards = tuple(shard for _, shard in sorted(round_.shards.items()))
            row = decode_row(round_.row)
            round_.commit = m.Commit(self._next_index, shards, row, round_.validation)
            self._out += [m.Draft(round_.commit)] if round_.copying else []
        if round_.copying:
            return
        if attempt.contributors not in (None, round_.shards.keys()):
            now, before = name_ranks(round_.shards), name_ranks(attempt.contributors or ())
            self._note(
                "contributors",
                f"this checkpoint has files from {now}, but the last had them from {before}. "
                "If that isn't meant, some rank has made an extra report().",
            )
        attempt.committing, attempt.contributors = True, set(round_.shards)
        self._out.append(round_.commit)

    def _complete(self, op: m.Op, values: tuple[bytes, ...]) -> None:
        attempt, everyone = self._attempt, range(self._size)
        attempt.past_start = True
        if op is m.Op.VERDICT:
            row = attempt.lockstep.last_row
            assert row is not None
            self._wait_for_controller(set(everyone), e.Reported(row))
            return
        preemption = None
        if op is m.Op.PREEMPTION:
            self._note_handling()
            preemption = attempt.notice.answer(self._timers.get(Timer.PREEMPTION, 0) - self._now)
        self._out.append(m.Reply(tuple(everyone), m.Answer(values, preemption=preemption)))

    def _wait_for_controller(self, ranks: set[int], question: e.GroupNews) -> None:
        self._attempt.asking |= dict.fromkeys(ranks, self._told + 1)
        self._attempt.wants_verdict = isinstance(question, e.Reported)
        self._timers.pop(Timer.SILENCE, None)
        self._tell(question)

    def _answer(self, ranks: set[int], answer: m.Answer) -> None:
        if ranks := ranks & self._attempt.asking.keys():
            for rank in ranks:
                del self._attempt.asking[rank]
            self._out.append(m.Reply(tuple(sorted(ranks)), answer))
            self._expect_life()

    def _note_commit(self, committed: m.Committed) -> None:
        self._attempt.committing = False
        self._attempt.lockstep.close_round()
        self._note_unread()
        self._latest, self._next_index = committed.manifest, committed.manifest.index + 1
        self._spent = self._spent.after_progress()
        self._release()  # Before the news, or the controller may wake first and take their core.
        self._tell(r.CheckpointCommitted(committed.manifest))
        self._expect_life()
        if Timer.PREEMPTION in self._timers:
            soon = self._now + self._grace_s
            self._timers[Timer.PREEMPTION] = min(self._timers[Timer.PREEMPTION], soon)

    def _note_unread(self) -> None:
        if unread := self._attempt.unread:
            self._attempt.unread = None
            told = f"attempt {self._number} did not call get_checkpoint(), so it has not continued"
            self._note("unread", f"{told} from {unread.name}, which is kept")

    # Silence and warnings.

    def _expect_life(self) -> None:
        if not self._attempt.settled and not self._attempt.asking:
            wait_s = self._spec.hang_timeout_s or SILENCE_WARNING_S
            self._timers[Timer.SILENCE] = self._now + wait_s

    def _judge_silence(self, stacks: str) -> None:
        timeout_s = self._spec.hang_timeout_s
        if Timer.SILENCE in self._timers or self._attempt.asking:
            return  # They woke while their stacks were taken.
        if self._attempt.inquiry.faults or self._attempt.notice.signal:
            return  # The silence has a cause, which has a deadline of its own.
        silence = f"no report for {duration(timeout_s or SILENCE_WARNING_S)}"
        if timeout_s is None:
            self._note("silence", f"{silence}: {stacks}")
        else:
            message = f"the workers hung, with {silence}"
            self._fail_as_group(Fault(Kind.LOST, Exit.WORKER_HUNG, message, traceback=stacks))

    def _vacate(self, vacate: m.Vacate) -> None:
        if self._vacating is None and not self._attempt.settled:
            self._take_warning(vacate.signal or TIME_LIMIT, set(range(self._size)))
            self._timers[Timer.PREEMPTION] = self._now + vacate.notice_s
            lasted_s = self._now - self._attempt.started_at
            self._attempt.was_late = retry.is_late(lasted_s, vacate.held_s)
            if vacate.signal is None:  # The scheduler's own signal goes to every process.
                self._out.append(m.SignalWorkers("SIGUSR1"))
        self._vacating = self._vacating or vacate

    def _take_warning(self, signal: str, ranks: set[int]) -> None:
        attempt = self._attempt
        if attempt.settled:
            return
        if attempt.notice.signal is None:
            attempt.notice.signal = signal
            self._timers[Timer.PREEMPTION] = self._now + PREEMPTION_NOTICE_S
            if attempt.ready:
                self._tell(e.Preempting(signal))
        attempt.notice.ranks.update(ranks)

    def _note_handling(self) -> None:
        if self._spec.is_script and not self._can_resume:
            self._can_resume = True
            self._tell(r.WarningHandled())

    def _preempt(self, ranks: Iterable[int], *, has_left: bool) -> None:
        for rank in ranks:
            self._attempt.inquiry.add(
                rank, self._attempt.notice.fault(has_left=has_left), self._now
            )
        self._conclude_inquiry()

    # The beginning and the end of an attempt.

    def _start_attempt(self) -> None:
        self._number += 1
        latest = self._latest
        self._attempt = LiveAttempt(self._size, latest, self._now)
        self._tell(r.AttemptStarted(self._number))
        self._out.append(m.SpawnWorkers(self._number, latest))

    def _note_end(self, rank: int, fault: Fault | None) -> None:
        attempt, task = self._attempt, self._spec.task
        is_program = isinstance(task, Script) and task.form == "program"
        if is_program and not attempt.settled and attempt.notice.was_handled_by_program(fault):
            attempt.notice.heard = attempt.notice.signal
            self._note_handling()
        if fault is None:
            if rank not in attempt.inquiry.faults:
                attempt.lockstep.leave(rank)
        elif not attempt.settled and rank not in attempt.lockstep.returned:
            attempt.inquiry.add(rank, fault, self._now)
            self._timers[Timer.INQUIRY] = attempt.inquiry.deadline

    def _review(self) -> None:
        attempt = self._attempt
        if not attempt.settled:
            if not attempt.ready and attempt.has_assembled:
                attempt.ready = True
                self._tell(r.WorkersReady(tuple(w for _, w in sorted(attempt.workers.items()))))
                if attempt.notice.signal:
                    self._tell(e.Preempting(attempt.notice.signal))
            if attempt.inquiry.faults:
                if attempt.is_at_rest:
                    self._conclude_inquiry()
            elif attempt.is_done and attempt.notice.heard:
                self._preempt(range(self._size), has_left=True)
            elif attempt.is_done:
                attempt.settled = attempt.succeeded = True
                self._timers = {Timer.RELEASE: self._now + self._grace_s}
        if attempt.settled and not attempt.alive and not attempt.committing:
            self._move_on()

    def _conclude_inquiry(self) -> None:
        self._fail(self._attempt.inquiry.conclude(warned=self._attempt.notice.has_come))

    def _fail_as_group(self, fault: Fault) -> None:
        if self._attempt.settled:
            return
        if self._attempt.inquiry.faults:
            self._conclude_inquiry()
        else:
            self._fail(Failure((fault,)))

    def _fail(self, failure: Failure) -> None:
        attempt = self._attempt
        if self._vacating and failure.cause.kind is Kind.PREEMPTED:
            if self._vacating.signal:
                attempt.is_left_open = True
                self._settle(self._grace_s)
                return
            failure = Failure((OUT_OF_TIME,))
        cause = failure.cause
        decision = retry.decide_for_workers(
            self._spec.retry,
            self._spent,
            cause,
            self._random,
            unsaved_s=None if self._latest else self._now - attempt.started_at,
            is_script=self._spec.is_script,
            was_late=attempt.was_late,
            may_overwrite=attempt.past_start and not self._can_resume,
        )
        self._spent = decision.spent
        attempt.restart_in_s = decision.delay_s if decision.restarts else None
        self._tell(r.AttemptFailed(failure, decision))
        # Survivors of a loss are stuck in a collective, and would only use the grace period up.
        is_loss = cause.kind in (Kind.LOST, Kind.TRANSPORT) or cause.signal is not None
        self._settle(grace_s=0.0 if is_loss else self._grace_s)

    def _settle(self, grace_s: float) -> None:
        if self._attempt.alive:
            self._attempt.settled, self._timers = True, {}
            self._out.append(m.StopWorkers(grace_s))
        elif not self._attempt.settled:
            self._attempt.settled, self._timers = True, {}

    def _move_on(self) -> None:
        attempt = self._attempt
        if attempt.is_left_open and not self._stopped:
            self._suspend()
            return
        if Timer.BACKOFF not in self._timers:
            if attempt.succeeded and attempt.has_reported:
                self._note_unread()
            self._tell(attempt.ending())
            self._timers = {Timer.BACKOFF: self._now + (attempt.restart_in_s or 0.0)}
        if attempt.restart_in_s is None or self._held or self._stopped:
            self.ended, self._timers = True, {}
            self._tell(e.GroupEnded(attempt.start_error))
        elif self._vacating:
            self._suspend()
        elif attempt.restart_in_s == 0:
            self._timers = {}
            self._start_attempt()

    def _suspend(self) -> None:
        self.ended, self._timers = True, {}
        self._out.append(m.Suspend())
