"""The supervisor: which child run starts next, and when the parent ends.

Each child has a machine of its own. This one reads the children's histories and never writes to
them. It asks for each new child's spec, and so doesn't know where the work comes from. The parent's
attempts are the spans of its controllers.
"""

import math
from collections.abc import Mapping
from typing import Protocol

from runward._core import events as e
from runward._core import instructions as i
from runward._core.history import History
from runward._core.machine import Machine
from runward._core.opening import retried
from runward._core.tree import Runs, RunTree, numbered
from runward._model import records as r
from runward._model.exit_codes import Exit, Outcome
from runward._model.faults import Fault, Kind
from runward._model.reasons import Reason, Text, Why
from runward._model.spec import Spec
from runward._model.states import State

_UNLIMITED = 1_000_000

ASK_AGAIN_S = 1.0
"""How soon a searcher that has nothing for now is asked again, if no result comes first."""

MAX_UNSCORED = 3
"""A sweep ends if its first so many trials all end without their metric."""


class Limits(Protocol):
    """What a supervisor needs of its run's spec. None is no limit."""

    @property
    def planned(self) -> int | None: ...
    @property
    def max_concurrent(self) -> int | None: ...
    @property
    def time_budget_s(self) -> float | None: ...
    @property
    def give_up_after(self) -> int | None: ...
    @property
    def fail_fast(self) -> bool: ...


class Supervisor(Machine):
    """The machine of a run whose work is done by its children, as a sweep's is by its trials."""

    def __init__(self, tree: RunTree, name: str, role: r.Role, limits: Limits) -> None:
        super().__init__(tree[name])
        self._tree, self._name, self._role, self._limits = tree, name, role, limits
        children = self._children
        self._created = len(children)
        self._waiting = {name: None for name, child in children.items() if not child.is_terminal}
        self._active: dict[str, None] = {}
        self._resting: dict[str, None] = {}
        """The children that are between turns. They take no room."""
        self._is_choosing = self._has_news = False
        """The scheduler is being asked about those, and something has changed since it was."""
        self._ask_again_at = math.inf
        """Finite while the searcher has nothing for now."""
        self._any_finished = any(child.state is State.FINISHED for child in children.values())
        self._first: list[str] = []
        """The first children that this controller admitted, to see if they all fail alike."""
        self._is_proposing = False
        self._results_untold = 0
        self._closed_because: Text = ""
        """Why no more children will be created."""
        self._is_stopped = False
        self._outage: Text = ""
        """Why the backend can't be reached, once its backoff has run out."""

    @property
    def demand(self) -> int:
        to_come = (self._limits.planned or _UNLIMITED) - self._created if self._has_more else 0
        unended = len(self._active) + len(self._waiting) + len(self._resting) + to_come
        return min(unended, self._limits.max_concurrent or _UNLIMITED)

    @property
    def wants_room(self) -> bool:
        history = self.history
        if history.state is not State.RUNNING or history.pause_wanted:
            return False
        if len(self._active) + self._is_proposing >= (self._limits.max_concurrent or math.inf):
            return False
        stalled = any(run.state in (State.RESCHEDULING, State.PAUSED) for run in self._active_runs)
        may_propose = self._can_grow and not self._is_proposing
        return not stalled and bool(self._waiting or self._may_choose or may_propose)

    def _react(self, event: e.Event) -> None:
        history = self.history
        match event:
            case e.Surveyed() if history.open_attempt:
                self._emit(r.AttemptEnded())
            case e.Admitted() if history.state is State.INITIALIZING:
                self._emit(r.AttemptStarted(history.next_attempt))
                if history.outcome is None:
                    self._run()
                else:
                    self._shut_down(e.AbortRequested(history.outcome.message))
            case e.RoomFound() if self.wants_room and self._waiting:
                self._admit(next(iter(self._waiting)))
            case e.RoomFound() if self.wants_room and self._may_choose:
                self._is_choosing, self._has_news = True, False
                self._emit(i.ChooseTurns(self._can_grow))
            case e.RoomFound() if self.wants_room:
                self._propose()
            case e.ChildProposed():
                self._take_proposal(event)
            case e.TurnsChosen(turns):
                self._give_turns(turns)
            case e.ChildAdopted(name) if name in self._waiting and history.outcome is None:
                self._admit(name)
            case e.ChildSettled(name) if name in self._children and self._tree[name].is_terminal:
                self._end_child(name)
            case e.ChildSettled(name) if name in self._active and self._tree[name].is_between_turns:
                self._resting[name], self._has_news = self._active.pop(name), True
            case e.ResultTold():
                self._results_untold, self._has_news = self._results_untold - 1, True
                self._ask_again_at = math.inf
            case e.RetryRequested():
                self._retry(event)
            case e.Awaiting(reason, stalled):
                self._outage = reason if stalled else ""
            case e.StopRequested(reason):
                self._stop_early(reason)
            case e.AbortRequested(reason):
                self._abort(reason)
                self._shut_down(event)
            case e.Signalled(signal, fatal=True):
                self._abort(Why.CONTROLLER_SIGNALLED(signal=signal))
                self._shut_down(event)
            case e.Signalled():
                self._tell_children(event)
            case e.PauseRequested() | e.ResumeRequested() if history.outcome is None:
                if isinstance(event, e.ResumeRequested) and not self._is_paused:
                    self._retry(e.RetryRequested())
                self._want_pause(isinstance(event, e.PauseRequested))
                self._tell_children(event)
                if isinstance(event, e.ResumeRequested):
                    # The children look paused until they have heard, so the review must wait.
                    self._emit(i.Post(self._name, e.Tick()))
                    return
            case e.FailedOutright(fault):
                self._fail_outright(fault)
                self._shut_down(e.AbortRequested(Why.PARENT_FAILED()))
        self._review()

    def _is_settled(self) -> bool:
        return not (self._active or self._waiting or self._resting)

    def _next_deadline(self) -> float:
        return min(self._budget_ends_at, self._ask_again_at if self._active else math.inf)

    @property
    def _budget_ends_at(self) -> float:
        budget_s = self._limits.time_budget_s
        if budget_s is None or self._is_stopped or self.history.state is not State.RUNNING:
            return math.inf
        return self.history.updated_at + budget_s - self.history.attended_s

    @property
    def _children(self) -> Runs:
        return self._tree.children(self._name, self._role)

    @property
    def _active_runs(self) -> list[History]:
        return [self._tree[name] for name in self._active if name in self._tree]

    @property
    def _has_more(self) -> bool:
        planned = self._limits.planned
        return not self._closed_because and (planned is None or self._created < planned)

    @property
    def _can_grow(self) -> bool:
        return self._has_more and self._ask_again_at == math.inf

    @property
    def _may_choose(self) -> bool:
        return bool(self._resting) and self._has_news and not self._is_choosing

    @property
    def _is_paused(self) -> bool:
        return self.history.pause_wanted or self.history.state is State.PAUSED

    def _run(self) -> None:
        self._move(State.SCHEDULING)
        self._move(State.RUNNING)

    def _propose(self) -> None:
        self._is_proposing = True
        self._emit(i.ProposeChild(self._created))

    def _take_proposal(self, proposal: e.ChildProposed) -> None:
        self._is_proposing, self._has_news = False, True
        if proposal.may_come:
            self._ask_again_at = self._now + ASK_AGAIN_S
        elif proposal.spec is None:
            self._closed_because = self._closed_because or Why.NO_MORE_WORK()
        elif self.history.outcome is None and not self._is_stopped:
            name = proposal.name or numbered(self._role, self._created)
            self._created += 1
            self._open(name, proposal.spec)
            if not self.history.pause_wanted:  # A pause may have come during the proposal.
                self._admit(name)

    def _open(self, name: str, spec: Spec) -> None:
        self._emit(i.OpenChild(name, self._role, spec))
        self._waiting[name] = None

    def _retry(self, request: e.RetryRequested) -> None:
        if self.history.outcome is None and not self._is_stopped:
            for name in retried(self._children, request):
                if name not in self._waiting | self._active | self._resting:
                    self._open(name, self._tree[name].spec)

    def _give_turns(self, turns: Mapping[str, r.CloneStarted | None]) -> None:
        """Clones come first, so that no donor goes on before they are on record."""
        self._is_choosing, self._has_news = False, self._has_news or bool(turns)
        for name in sorted(turns, key=lambda name: turns[name] is None):
            if name in self._resting and self._tree[name].is_between_turns:
                self._waiting[name] = self._resting.pop(name)
                self._emit(i.Post(name, e.TurnChosen(turns[name])))

    def _admit(self, name: str) -> None:
        del self._waiting[name]
        self._active[name] = None
        self._emit(i.Post(name, e.Admitted()))
        if len(self._first) < (self._limits.give_up_after or 0) and name not in self._first:
            self._first.append(name)

    def _tell_children(self, event: e.Event) -> None:
        for name in (*self._active, *self._waiting, *self._resting):
            self._emit(i.Post(name, event))

    def _stop_early(self, reason: Text) -> None:
        self._closed_because, self._is_stopped = reason, True
        self._tell_children(e.StopRequested(reason))

    def _shut_down(self, for_children: e.Event) -> None:
        self._move(State.SHUTTING_DOWN)
        self._tell_children(for_children)

    def _end_child(self, name: str) -> None:
        for unended in (self._active, self._waiting, self._resting):
            unended.pop(name, None)
        state = self._tree[name].state
        self._any_finished |= state is State.FINISHED
        if self.history.outcome is not None:
            return
        if state is State.ERRORED and self._limits.fail_fast:
            self._give_up(Why.FAIL_FAST(child=name))
        elif state is State.ERRORED and name in self._first and (count := self._hopeless_count()):
            self._give_up(Why.ALL_FAILED_ALIKE(count=count))
        else:
            self._results_untold += 1
            self._emit(i.TellResult(name))

    def _give_up(self, reason: Reason) -> None:
        self._conclude(Outcome.of(Exit.TRIALS_FAILED, reason))
        self._shut_down(e.AbortRequested(reason))

    def _hopeless_count(self) -> int:
        """How many failures show that the rest would fail too, or 0 if they don't."""
        if self._any_finished or (self._is_settled() and not self._has_more):
            return 0
        first = [self._tree.get(name) for name in self._first]
        causes = [run.fatal.cause for run in first if run and run.fatal]
        earliest = [run and run.fatal and run.fatal.cause.exit for run in first[:MAX_UNSCORED]]
        if earliest == [Exit.METRIC_MISSING] * MAX_UNSCORED:
            return MAX_UNSCORED
        are_alike = len({cause.signature for cause in causes}) == 1
        return len(causes) if are_alike and len(causes) == self._limits.give_up_after else 0

    def _check_for_standstill(self) -> None:
        """With nothing running, a searcher or a scheduler that waits would wait for ever."""
        is_asking = self._is_proposing or self._is_choosing or self._may_choose
        if self._active or self._waiting or self._results_untold or is_asking or self._can_grow:
            return
        if not self._resting and self._has_more:
            self._closed_because = Why.NO_MORE_WORK()
        elif self._resting and all(self._tree[name].is_between_turns for name in self._resting):
            why = Why.NO_TURN_GIVEN(count=len(self._resting))
            self._fail_outright(Fault(Kind.USER, Exit.EXCEPTION, why))
            self._shut_down(e.AbortRequested(Why.PARENT_FAILED()))

    def _review(self) -> None:
        history = self.history
        if self._now >= self._budget_ends_at:
            self._stop_early(Why.TIME_BUDGET_SPENT(budget_s=self._limits.time_budget_s))
        if self._active and self._now >= self._ask_again_at:
            self._ask_again_at = math.inf
        if history.state is State.RUNNING and not self._is_stopped:
            self._check_for_standstill()
        if history.state in (State.RUNNING, State.PAUSED):
            runs = self._active_runs
            paused = [run for run in runs if run.state is State.PAUSED and not run.is_between_turns]
            if self._is_settled() and not self._has_more:
                if not self._results_untold:  # The searcher may yet raise, which fails the run.
                    self._conclude(self._outcome())
                    self._move(State.SHUTTING_DOWN)
            elif len(paused) == len(self._active) and (paused or history.pause_wanted):
                self._move(State.PAUSED, paused[0].reason if paused else Why.PAUSE_REQUESTED())
            elif self._outage and not any(run.open_attempt for run in self._active_runs):
                self._move(State.PAUSED, self._outage)
            elif history.state is State.PAUSED:
                self._run()
        if history.outcome and history.open_attempt and self._is_settled():
            self._emit(r.AttemptEnded(returned=history.outcome.status == Exit.SUCCESS))

    def _outcome(self) -> Outcome:
        children = self._children.values()
        finished = sum(child.state is State.FINISHED for child in children)
        why = Why.CHILDREN_ENDED_EARLY if self._closed_because else Why.CHILDREN_ENDED
        reason = why(self._closed_because, finished=finished, count=len(children))
        if full := sum(bool(c.fatal and c.fatal.cause.exit is Exit.STORAGE_FULL) for c in children):
            return Outcome.of(Exit.STORAGE_FULL, Why.CHILDREN_FOUND_DISK_FULL(reason, count=full))
        return Outcome.of(Exit.SUCCESS if self._any_finished else Exit.TRIALS_FAILED, reason)
