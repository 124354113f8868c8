"""The attempt machine: one set of worker processes, from their start until all are gone.

An attempt ends in two steps. First its fate is settled: the workers returned, a failure was
concluded, or a stop was ordered. Then, after any rescue of their `State`, they are stopped, and
only when every one is gone is the attempt over. Faults after the first step are of our own making.
"""

import math
from collections.abc import Callable, Iterable
from enum import IntEnum, auto
from functools import partial
from random import Random

from msgspec.structs import replace

from runward._core import events as e
from runward._core import instructions as i
from runward._core import retry
from runward._core.group import messages as m
from runward._core.group.autosave import Autosave
from runward._core.group.commits import CommitQueue
from runward._core.group.lockstep import Disagreement, Lockstep, decode_row
from runward._core.group.outbox import Outbox
from runward._core.group.questions import Question, Questions
from runward._core.group.rescue import Rescue
from runward._core.group.root_cause import RootCause, locate
from runward._core.group.timekeeper import Timekeeper
from runward._core.group.warning import TIME_LIMIT, PreemptionWarning
from runward._model import records as r
from runward._model.exit_codes import Exit
from runward._model.faults import OUT_OF_TIME, Failure, Fault, Kind
from runward._model.reasons import Reason, Text, Why
from runward._model.spec import Script, invocation_id

SILENCE_WARNING_S = 600.0
UNEVEN_WARNING_S = 20.0
PREEMPTION_NOTICE_S = 60.0
"""How long warned workers have to save. Once they have, only the grace period is left."""


class Timer(IntEnum):  # Each report hashes these, and a plain Enum does that in Python.
    ROOT_CAUSE = auto()
    SILENCE = auto()
    UNEVEN = auto()
    PREEMPTION = auto()
    RESIZE = auto()
    EXIT = auto()


class AttemptMachine:
    """Keeps an attempt's ranks in step, and decides whether it has succeeded or failed."""

    def __init__(
        self,
        outbox: Outbox,
        size: int,
        random: Random,
        layout: dict[int, int] | None = None,
        guests: dict[str, int] | None = None,
    ) -> None:
        """Starts the attempt that the outbox's log has next. An elastic one has a `layout`."""
        order = outbox.log.next
        self._outbox, self._size, self._random = outbox, size, random
        self._spec, self._number, self._started_at = order.spec, order.attempt, outbox.now
        self._lockstep = Lockstep(size, order.latest.row.report if order.latest else 0)
        self._commits = CommitQueue(outbox, self._lockstep)
        self._autosave = Autosave(outbox, self._commits, size)
        self._rescue = Rescue(outbox, self._autosave, self._commits)
        self._timekeeper = Timekeeper(outbox, size)
        self._is_lead_vacating = False
        self.start_s = 0.0
        """How long the workers took to reach their code or, with a `State`, their first step."""
        self._root_cause, self._warning = RootCause(size), PreemptionWarning()
        self._timers: dict[Timer, float] = {}
        self._workers: dict[int, r.Worker] = {}
        self._alive, self._exited = set(range(size)), set[int]()
        self._has_met = self._is_ready = self._has_reported = self._is_settled = False
        self._questions, self._first_manifest = Questions(outbox), order.latest
        self._printed: bytes | None = None
        self._is_stop_wanted = self._has_saved_to_stop = False
        self._noted: set[Why] = set()
        self._debugged: set[int] = set()
        self._unread, self._has_read = order.latest, False
        """The checkpoint to go on from, until the attempt reads it or makes one of its own."""
        self._vacate: m.Vacate | None = None
        self._was_late = self._has_succeeded = False
        self._returned = m.Returned(0)
        self.restart_in_s: float | None = None
        self.start_error: str | None = None
        self.is_left_open = False
        """The scheduler cut the attempt short. It is judged once the scheduler has said why."""
        started = r.AttemptStarted(self._number, size=size if layout else 0, guests=guests or {})
        outbox.tell(replace(started, invocation=invocation_id(order.spec)))
        outbox.do(m.SpawnWorkers(self._number, order.latest, layout or {}))

    @property
    def deadline(self) -> float:
        return min([self._rescue.deadline, *self._timers.values()])

    @property
    def is_over(self) -> bool:
        return self._is_settled and not (
            self._alive or self._commits.is_busy or self._rescue.is_pending
        )

    def handle(self, event: m.GroupEvent) -> None:
        try:
            self._react(event)
            self._keep_step()
        except Disagreement as disagreement:
            self._commits.close()
            warning = self._warning  # Ranks that hear a warning may leave at any step.
            fault = Fault(Kind.USER, Exit.RANKS_DISAGREE, disagreement.reason)
            self._fail_as_group(warning.fault(has_left=True) if warning.heard else fault)
        if not self._is_settled:
            self._review()
        self._rescue.advance()

    def end(self) -> None:
        """Tell the controller that the attempt is over."""
        if self._has_succeeded and (self._has_reported or not self._unread):
            self._note_unread()
        self._timekeeper.tell()
        returned = self._returned if self._has_succeeded else m.Returned(0)
        last = self._lockstep.last_row or (decode_row(self._printed) if self._printed else None)
        ended = r.AttemptEnded(last, self._has_succeeded, returned.value, value_file=returned.file)
        self._outbox.tell(replace(ended, saved_to_stop=self._has_saved_to_stop))

    def _react(self, event: m.GroupEvent) -> None:
        lockstep, is_settled = self._lockstep, self._is_settled
        match event:
            case m.Report():
                floor, self._has_reported = lockstep.floor, True
                lockstep.report(event)
                if event.shard:
                    self._warning.note_checkpoint()
                self._expect_life()
                if lockstep.floor > floor:
                    self._timers.pop(Timer.UNEVEN, None)
            case m.RowPrinted(row):
                self._printed = row
                if self._spec.judged and not is_settled:
                    self._outbox.tell(e.Reported(decode_row(row)))
            case m.Unscored(fault) if not (
                self._outbox.log.next.has_reported or self._warning.has_come
            ):
                self._note_end(0, fault)
            case m.Staged(rank, report):
                lockstep.staged(rank, report)
            case m.AwaitCommits(rank):
                lockstep.await_commits(rank)
            case m.Join(rank, op, value) if not is_settled:
                if (values := lockstep.join(rank, op, value)) is not None:
                    self._complete(op, values)
            case m.Stepped(rank):
                self._autosave.arrived[rank] = event
                if not is_settled and lockstep.join(rank, m.Op.STEP, None) is not None:
                    if not self._autosave.completed:
                        self.start_s = self._outbox.now - self._started_at
                    self._autosave.complete_step(self._warning)
                    marks = self._autosave.completed.values()
                    self._timekeeper.complete_step(marks, self._autosave.step_s)
                    self._expect_life()
            case m.GpusRead() if not is_settled:
                self._timekeeper.read_gpus(event)
            case m.Saved(is_rescue=is_rescue):
                (self._rescue if is_rescue else self._autosave).note_staged(event)
            case m.Offer(rank, steps):
                self._rescue.note_offer(rank, steps)
            case m.AskCheckpoints(rank, validated, timeout_s):
                self._ask_controller([rank], e.CheckpointsWanted(rank, validated, timeout_s))
            case m.AskTasks(count) if not is_settled:
                self._ask_controller([0], e.TasksWanted(count))
            case e.TasksDone():
                self._outbox.send(event)
            case i.Proceed(_, attempt) if self._is_stop_wanted or attempt not in (
                None,
                self._number,
            ):
                pass
            case i.ListCheckpoints() | i.Proceed() | i.GiveTasks() if self._questions.take(event):
                self._expect_life()
            case i.SaveAndStop():
                self._is_stop_wanted = True
            case m.Committed(manifest):
                self._note_unread()
                before = self._outbox.log.next.latest
                self._commits.finish(manifest)
                self._autosave.note_committed(manifest, before)
                if manifest.is_resumable:
                    self._timekeeper.note_saved()
                self._expect_life()
                is_heeded = self._warning.is_saved or not self._autosave.completed
                if Timer.PREEMPTION in self._timers and is_heeded:
                    soon = self._outbox.now + self._spec.grace_s
                    self._timers[Timer.PREEMPTION] = min(self._timers[Timer.PREEMPTION], soon)
                if manifest.is_resumable:
                    self._note_resumable()
            case m.WriteFailed(fault):
                self._commits.close(has_failed=True)
                self._fail_as_group(fault)
            case m.Held(problem):
                self._note(Why.STORAGE_DELAYED(problem))
                self._expect_life()
            case m.Spawned(rank, host, pid, gpus):
                self._workers[rank] = r.Worker(rank, host, pid, gpus)
                self._expect_life()
            case r.NodeDescribed():
                self._outbox.tell(event)
            case m.Printed() if self._spec.is_script and not self._has_reported:
                self._expect_life()  # A script that never reports has no other sign of life.
            case m.Returned(rank):
                lockstep.leave(rank)
                self._returned = event if rank == 0 else self._returned
            case m.Done() if not is_settled and not self._root_cause.faults:
                self._has_succeeded = True
                self._stop(self._spec.grace_s)
            case m.Raised(rank, fault):
                self._note_end(rank, fault)
            case m.Exited(rank, fault):
                self._exited.add(rank)
                self._rescue.note_offer(rank, ())
                self._note_end(rank, fault)
            case m.Debugging(rank, is_at_prompt):
                (self._debugged.add if is_at_prompt else self._debugged.discard)(rank)
                self._note(Why.AT_BREAKPOINT(rank=rank))
                self._expect_life()
            case m.Reads() if not self._has_read:
                self._outbox.tell(r.CheckpointRead(self._unread.name if self._unread else None))
                self._has_read, self._unread = True, None
            case m.Handles():
                self._note_handling()
            case m.Heard(signal) if not is_settled:
                self._warning.heard = signal
            case m.Gone(rank):
                self._alive.discard(rank)
            case m.CannotStart(reason) if not is_settled:
                self.start_error = reason
                self._settle(grace_s=0.0)
            case m.Warned(rank, signal) if not is_settled:
                self._take_warning(signal, [rank])
            case i.WarnGroup(signal) if not is_settled:
                self._take_warning(signal, range(self._size))
                self._outbox.do(m.SignalWorkers(signal))
            case m.Vacate() if not is_settled:
                self._is_lead_vacating = True
                self._begin_vacating(event)
            case i.StopGroup(grace_s):
                self._stop(grace_s)
            case m.StacksDumped(number, text) if number == self._number and not is_settled:
                self._judge_silence(text)
            case e.Tick():
                for timer in sorted(self._timers, key=self._timers.__getitem__):
                    if self._timers.get(timer, math.inf) <= self._outbox.now:
                        del self._timers[timer]
                        self._expire(timer)

    def _expire(self, timer: Timer) -> None:
        match timer:
            case Timer.ROOT_CAUSE:
                self._conclude_root_cause()
            case Timer.SILENCE:
                self._outbox.do(m.DumpStacks(self._number))
            case Timer.UNEVEN:
                counts = self._lockstep.counts
                self._note(Why.REPORTS_UNEVEN(counts=counts, waited_s=UNEVEN_WARNING_S))
            case Timer.PREEMPTION:
                self._preempt(self._warning.ranks, has_left=False)
            case Timer.EXIT:
                self._outbox.do(m.StopWorkers(self._spec.grace_s))

    def _note(self, warning: Reason) -> None:
        """Each kind of warning is given once in an attempt."""
        if warning.why not in self._noted:
            self._noted.add(warning.why)
            self._outbox.tell(r.Noted(warning))

    def _note_unread(self) -> None:
        if unread := self._unread:
            self._unread = None
            self._note(Why.CHECKPOINT_UNREAD(attempt=self._number, checkpoint=unread.name))
        elif (start := self._spec.start_from) and not (self._first_manifest or self._has_read):
            self._note(Why.START_UNREAD(start=start.asked))

    # Keeping the ranks in step.

    def _keep_step(self) -> None:
        self._commits.advance()
        if self._is_settled or self._root_cause.faults:
            return
        self._lockstep.check()
        self._autosave.release()
        if not self._lockstep.looks_uneven:
            self._timers.pop(Timer.UNEVEN, None)
        elif Timer.UNEVEN not in self._timers and Why.REPORTS_UNEVEN not in self._noted:
            self._timers[Timer.UNEVEN] = self._outbox.now + UNEVEN_WARNING_S

    def _complete(self, op: m.Op, values: tuple[bytes, ...]) -> None:
        self._has_met, everyone, preemption = True, range(self._size), None
        if op is m.Op.VERDICT:
            lockstep, row = self._lockstep, self._lockstep.last_row
            assert row is not None
            is_saved = lockstep.last_saved == row.report or bool(self._autosave.completed)
            validates = lockstep.last_validated == row.report
            self._ask_controller(everyone, e.Reported(row, is_saved, validates))
            return
        first = self._first_manifest
        if op is m.Op.START and self._spec.takes_turns and first and first.row.metrics:
            row, validates = replace(first.row, attempt=self._number), first.validation is not None
            self._ask_controller(everyone, e.Reported(row, True, validates, is_repeat=True))
            return
        if op is m.Op.SAVED:
            self._autosave.is_awaited = True
            return
        if op is m.Op.PREEMPTION:
            self._note_handling()
            left_s = self._timers.get(Timer.PREEMPTION, 0) - self._outbox.now
            preemption = self._warning.answer(left_s)
        self._outbox.do(m.Reply(tuple(everyone), m.Answer(values, preemption=preemption)))

    def _ask_controller(self, ranks: Iterable[int], question: Question) -> None:
        self._questions.ask(ranks, question)
        self._timers.pop(Timer.SILENCE, None)

    def _stop_once_saved(self) -> None:
        """Ranks in a loop are let go on to the end of their step, where they save."""
        autosave = self._autosave
        if autosave.is_in_loop and not autosave.is_stopping:
            autosave.is_stop_wanted = True
            if self._questions.give_verdict(m.Answer(is_last_step=True)):
                self._expect_life()
        elif not (autosave.is_saving or self._commits.is_busy or self._lockstep.has_paired_round):
            self._has_saved_to_stop = True
            self._stop(self._spec.grace_s)

    def _note_resumable(self) -> None:
        """A checkpoint to go on from has been committed. An elastic attempt may stop there."""

    def _make_way(self, *, is_at_save: bool) -> None:
        """An elastic attempt may stop here, for a group of another size."""

    # Silence and warnings.

    def _expect_life(self) -> None:
        if not (self._is_settled or self._questions.are_open or self._spec.tasks):
            wait_s = self._spec.hang_timeout_s or SILENCE_WARNING_S
            self._timers[Timer.SILENCE] = self._outbox.now + wait_s

    def _judge_silence(self, stacks: str) -> None:
        if Timer.SILENCE in self._timers or self._questions.are_open or self._debugged:
            return  # The workers woke while their stacks were taken, or wait for a person.
        if self._root_cause.faults or self._warning.signal:
            return  # The silence has a cause, which has a deadline of its own.
        if (timeout_s := self._spec.hang_timeout_s) is None:
            self._note(Why.SILENT(stacks, waited_s=SILENCE_WARNING_S))
        else:
            hung = Why.HUNG(waited_s=timeout_s)
            self._fail_as_group(Fault(Kind.LOST, Exit.WORKER_HUNG, hung, traceback=stacks))

    def _begin_vacating(self, vacate: m.Vacate) -> None:
        """A later notice corrects an earlier one, unless the workers have saved meanwhile."""
        is_first, self._vacate, now = self._vacate is None, vacate, self._outbox.now
        self._take_warning(vacate.signal or TIME_LIMIT, range(self._size))
        if is_first or not self._warning.is_saved:
            self._timers[Timer.PREEMPTION] = now + vacate.notice_s
        self._was_late = retry.is_late(now - self._started_at, vacate.held_s)
        if vacate.sends:
            self._outbox.do(m.SignalWorkers(vacate.sends))

    def _take_warning(self, signal: Text, ranks: Iterable[int]) -> None:
        if self._warning.signal is None:
            self._warning.signal = signal
            self._timers[Timer.PREEMPTION] = self._outbox.now + PREEMPTION_NOTICE_S
            if self._is_ready:
                self._outbox.tell(e.Preempting(signal))
        self._warning.ranks.update(ranks)

    def _note_handling(self) -> None:
        if self._spec.is_script and not self._outbox.log.next.can_resume:
            self._outbox.tell(r.WarningHandled())

    def _preempt(self, ranks: Iterable[int], *, has_left: bool) -> None:
        for rank in ranks:
            self._root_cause.add(rank, self._warning.fault(has_left=has_left), self._outbox.now)
        self._conclude_root_cause()

    # The attempt's fate.

    def _note_end(self, rank: int, fault: Fault | None) -> None:
        task, is_settled = self._spec.task, self._is_settled
        is_program = isinstance(task, Script) and task.form == "program"
        if is_program and not is_settled and self._warning.was_handled_by_program(fault):
            self._warning.heard = self._warning.signal
            self._note_handling()
        if fault is None:
            if rank not in self._root_cause.faults:
                self._lockstep.leave(rank)
        elif not is_settled and rank not in self._lockstep.returned:
            self._root_cause.add(rank, fault, self._outbox.now)
            self._timers[Timer.ROOT_CAUSE] = self._root_cause.deadline

    def _review(self) -> None:
        if not self._is_ready and self._has_met and len(self._workers) == self._size:
            self._is_ready, self.start_s = True, self._outbox.now - self._started_at
            self._outbox.tell(r.WorkersReady(tuple(w for _, w in sorted(self._workers.items()))))
            if self._warning.signal:
                self._outbox.tell(e.Preempting(self._warning.signal))
        is_at_save = self._autosave.is_stopping and not self._autosave.is_saving
        self._make_way(is_at_save=is_at_save)
        if self._is_settled:
            return
        if faults := self._root_cause.faults:
            if self._lockstep.is_at_rest(faults):
                self._conclude_root_cause()
        elif self._is_stop_wanted and len(self._lockstep.returned) < self._size:
            self._stop_once_saved()
        elif is_at_save:
            self._preempt(self._warning.ranks, has_left=False)
        elif len(self._lockstep.returned) == self._size and not self._commits.is_busy:
            if self._warning.heard:
                self._preempt(range(self._size), has_left=True)
            else:
                self._is_settled = self._has_succeeded = True
                self._timers = {Timer.EXIT: self._outbox.now + self._spec.grace_s}

    def _conclude_root_cause(self) -> None:
        self._fail(self._root_cause.conclude(warned=self._warning.has_come))

    def _fail_as_group(self, fault: Fault) -> None:
        if not self._is_settled:
            self._conclude_root_cause() if self._root_cause.faults else self._fail(
                Failure((fault,))
            )

    def _fail(self, failure: Failure) -> None:
        """The rescue comes first, as the retry policy must know of the progress that it saves."""
        is_suspect = any(fault.is_hardware for fault in failure.faults)
        self._rescue_before(partial(self._decide, failure), math.inf, is_suspect)

    def _stop(self, grace_s: float) -> None:
        self._rescue_before(partial(self._settle, grace_s), grace_s, is_suspect=False)

    def _rescue_before(self, end: Callable[[], None], limit_s: float, is_suspect: bool) -> None:
        self._is_settled, self._timers = True, {}
        self._rescue.begin(self._alive - self._exited, limit_s, is_suspect, then=end)

    def _decide(self, failure: Failure) -> None:
        if self._vacate and failure.cause.kind is Kind.PREEMPTED:
            if not self._vacate.signal:
                failure = Failure((OUT_OF_TIME,))
            elif self._is_lead_vacating:
                self.is_left_open = True
                self._settle(self._spec.grace_s)
                return
        failure = locate(failure, self._workers, is_local=self._spec.is_local)
        log, cause = self._outbox.log, failure.cause
        was_bad = cause.node in log.next.spent.bad_nodes
        failed = log.fail(failure, self._outbox.now, self._random, was_late=self._was_late)
        decision = failed.decision
        self.restart_in_s = decision.delay_s if decision.restarts else None
        self._outbox.tell(failed)
        if cause.node in decision.spent.bad_nodes and not was_bad:
            self._note(
                Why.BAD_NODE(node=cause.node, is_hardware=cause.is_hardware, moves=decision.moves)
            )
        # Survivors of a loss are stuck in a collective, and would only use the grace period up.
        is_loss = cause.kind in (Kind.LOST, Kind.TRANSPORT) or cause.signal is not None
        self._settle(grace_s=0.0 if is_loss else self._spec.grace_s)

    def _settle(self, grace_s: float) -> None:
        self._is_settled, self._timers = True, {}
        if self._alive:
            self._outbox.do(m.StopWorkers(grace_s))
