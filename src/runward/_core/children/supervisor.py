"""The sweep machine: which trial starts next, and when the whole ends.

Each trial has a run machine of its own. This one reads their histories and never writes to them.
A sweep's attempts are the spans of its controllers.
"""

import math

from runward._core import events as e
from runward._core.history import Histories, History, trials_of
from runward._core.instructions import CreateTrial, TellTrial
from runward._core.machine import Machine
from runward._model import records as r
from runward._model.exit_codes import Exit, ExitCode
from runward._model.spec import SweepSpec
from runward._model.states import State
from runward._values.words import counted, duration

_MANY = 1_000_000


def trial_name(index: int) -> str:
    return f"trial_{index:05d}"


class SweepMachine(Machine):
    def __init__(self, histories: Histories, spec: SweepSpec) -> None:
        super().__init__(histories[r.ROOT])
        self._histories, self._spec = histories, spec
        trials = trials_of(histories)
        self._created = len(trials)
        self._waiting = {name: None for name, trial in trials.items() if not trial.is_terminal}
        self._active: dict[str, None] = {}
        self._any_finished = any(trial.state is State.FINISHED for trial in trials.values())
        self._first: list[str] = []
        """The first trials that this controller admitted, to see if they all fail alike."""
        self._closed_because = ""
        """Why no more trials will be created."""
        self._is_stopped = False
        self._outage = ""
        """Why the backend can't be reached, once its backoff has run out."""

    @property
    def appetite(self) -> int:
        """How many trials could run at once from now on, if there were room."""
        planned = self._spec.planned
        to_come = 0 if not self._has_more else _MANY if planned is None else planned - self._created
        return min(
            len(self._active) + len(self._waiting) + to_come, self._spec.max_concurrent or _MANY
        )

    @property
    def wants_room(self) -> bool:
        """Whether `RoomFound` would start a trial."""
        if self.history.state is not State.RUNNING or self.history.pause_wanted:
            return False
        if len(self._active) >= (self._spec.max_concurrent or math.inf):
            return False
        stalled = any(t.state in (State.RESCHEDULING, State.PAUSED) for t in self._active_trials)
        return not stalled and bool(self._waiting or self._has_more)

    def _react(self, event: e.Event) -> None:
        match event:
            case e.Surveyed() if self.history.open_attempt:
                self._record(r.AttemptEnded())
            case e.Admitted() if self.history.state is State.INITIALIZING:
                self._record(r.AttemptStarted(self.history.next_attempt))
                if self.history.outcome is None:
                    self._run()
                else:
                    self._abandon(e.AbortRequested(self.history.outcome.message))
            case e.RoomFound() if self.wants_room:
                self._admit()
            case e.TrialAdopted(name) if name in self._waiting and self.history.outcome is None:
                self._admit_again(name)
            case e.Awaiting(reason, stalled):
                self._outage = reason if stalled else ""
            case e.SearchExhausted(name):
                self._active.pop(name, None)
                self._closed_because = self._closed_because or "the searcher has no more to try"
            case e.StopRequested(reason):
                self._stop_early(reason)
            case e.TrialSettled(name) if self._histories[name].is_terminal:
                self._active.pop(name, None)
                self._waiting.pop(name, None)
                self._weigh(name)
            case e.AbortRequested(reason):
                self._conclude(Exit.ABORTED.because(reason), overrule=True)
                self._abandon(event)
            case e.Signalled(signal, fatal=True):
                self._conclude(Exit.ABORTED.because(f"the controller got {signal}"), overrule=True)
                self._abandon(event)
            case e.Signalled():
                self._tell_trials(event)
            case e.PauseRequested() | e.ResumeRequested() if self.history.outcome is None:
                self._want_pause(isinstance(event, e.PauseRequested))
                self._tell_trials(event)
                if isinstance(event, e.ResumeRequested):
                    # The trials look paused until they have heard, so the review must wait.
                    self._do(TellTrial(r.ROOT, e.Tick()))
                    return
            case e.FailedOutright(fault):
                self._fail_outright(fault)
                self._abandon(e.AbortRequested("the sweep failed"))
        self._review()

    def _is_settled(self) -> bool:
        return not self._active and not self._waiting

    def _next_deadline(self) -> float:
        budget_s = self._spec.time_budget_s
        if budget_s is None or self._is_stopped or self.history.state is not State.RUNNING:
            return math.inf
        return self.history.updated_at + budget_s - self.history.attended_s

    @property
    def _active_trials(self) -> list[History]:
        return [self._histories[name] for name in self._active if name in self._histories]

    @property
    def _has_more(self) -> bool:
        planned = self._spec.planned
        return not self._closed_because and (planned is None or self._created < planned)

    def _run(self) -> None:
        self._move(State.SCHEDULING)
        self._move(State.RUNNING)

    def _admit(self) -> None:
        if self._waiting:
            self._admit_again(next(iter(self._waiting)))
        else:
            name = trial_name(self._created)
            self._do(CreateTrial(name, self._created))
            self._created += 1
            self._activate(name)

    def _admit_again(self, name: str) -> None:
        del self._waiting[name]
        self._do(TellTrial(name, e.Admitted()))
        self._activate(name)

    def _activate(self, name: str) -> None:
        self._active[name] = None
        if len(self._first) < (self._spec.give_up_after or 0):
            self._first.append(name)

    def _tell_trials(self, event: e.Event) -> None:
        for name in (*self._active, *self._waiting):
            self._do(TellTrial(name, event))

    def _stop_early(self, reason: str) -> None:
        self._closed_because, self._is_stopped = reason, True
        self._tell_trials(e.StopRequested(reason))

    def _abandon(self, event: e.Event) -> None:
        self._move(State.SHUTTING_DOWN)
        self._tell_trials(event)

    def _weigh(self, name: str) -> None:
        """See what a trial's end means for the rest."""
        trial = self._histories[name]
        self._any_finished |= trial.state is State.FINISHED
        if trial.state is not State.ERRORED or self.history.outcome is not None:
            return
        if self._spec.fail_fast:
            reason = f"{name} failed, and fail_fast is set"
        elif name in self._first and self._looks_hopeless():
            reason = f"the first {counted(len(self._first), 'trial')} all failed alike"
        else:
            return
        self._conclude(Exit.TRIALS_FAILED.because(reason))
        self._abandon(e.AbortRequested(reason))

    def _looks_hopeless(self) -> bool:
        if self._any_finished or len(self._first) != self._spec.give_up_after:
            return False
        first = [self._histories.get(name) for name in self._first]
        signatures = {
            trial.fatal.cause.signature if trial and trial.fatal else "" for trial in first
        }
        return len(signatures) == 1 and bool(self._active or self._waiting or self._has_more)

    def _review(self) -> None:
        if self._now >= self._next_deadline():
            self._stop_early(
                f"the time budget of {duration(self._spec.time_budget_s or 0)} is spent"
            )
        if self.history.state in (State.RUNNING, State.PAUSED):
            paused = [trial for trial in self._active_trials if trial.state is State.PAUSED]
            if self._is_settled() and not self._has_more:
                self._conclude(self._outcome())
                self._move(State.SHUTTING_DOWN)
            elif len(paused) == len(self._active) and (paused or self.history.pause_wanted):
                self._move(State.PAUSED, paused[0].reason if paused else "paused on request")
            elif self._outage and not any(trial.open_attempt for trial in self._active_trials):
                self._move(State.PAUSED, self._outage)
            elif self.history.state is State.PAUSED:
                self._run()
        if self.history.outcome and self.history.open_attempt and self._is_settled():
            self._record(r.AttemptEnded(returned=self.history.outcome.status == Exit.SUCCESS))

    def _outcome(self) -> ExitCode:
        trials = trials_of(self._histories).values()
        states = [trial.state for trial in trials]
        told = f"{states.count(State.FINISHED)} of {counted(len(states), 'trial')} finished"
        if self._closed_because:
            told += f"; {self._closed_because}"
        if full := sum(bool(t.fatal and t.fatal.cause.exit is Exit.STORAGE_FULL) for t in trials):
            return Exit.STORAGE_FULL.because(f"{told}; {full} found the disk full")
        return (Exit.SUCCESS if self._any_finished else Exit.TRIALS_FAILED).because(told)
