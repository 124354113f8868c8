"""The machine of a run that waits for others to finish. It holds nothing, and then makes way."""

import math

from runward._core import events as e
from runward._core.history import History
from runward._core.instructions import Begin
from runward._core.machine import Machine
from runward._model import records as r
from runward._model.reasons import Reason, Text, Why
from runward._model.states import State


class ChainMachine(Machine):
    """Is PAUSED while any of the awaited runs has ended otherwise, and needs no `resume` itself."""

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._seen: e.AwaitedSeen | e.StartNotTaken | None = None
        self._is_over = False

    def _react(self, event: e.Event) -> None:
        match event:
            case e.AwaitedSeen() | e.StartNotTaken():
                self._seen = event
            case e.AbortRequested(reason):
                self._abort(reason)
            case e.Signalled(signal, fatal=True):
                self._abort(Why.CONTROLLER_SIGNALLED(signal=signal))
            case e.PauseRequested() | e.ResumeRequested():
                self._want_pause(isinstance(event, e.PauseRequested))
            case e.ResizeRequested(size):
                self._emit(r.SizeWanted(size))
        if self._is_over:
            return
        match self._seen:
            case _ if self.history.outcome:
                self._make_way(r.WaitEnded(is_met=False))
            case e.AwaitedSeen((), start):
                self._make_way(r.WaitEnded(is_met=True, start_from=start))
            case e.AwaitedSeen(unfinished):
                self._show(unfinished, next(filter(None, map(_obstacle, unfinished)), None))
            case e.StartNotTaken(asked, cause):
                self._show((), Why.START_NOT_TAKEN(cause, asked=asked))

    def _make_way(self, ended: r.WaitEnded) -> None:
        self._is_over = True
        self._emit(ended)
        self._emit(Begin())

    def _show(self, unfinished: tuple[e.AwaitedRun, ...], obstacle: Reason | None) -> None:
        history = self.history
        waiting: Text = ""
        if pause := obstacle or (history.pause_wanted and Why.PAUSE_REQUESTED()):
            if history.state is not State.PAUSED or history.reason != pause:
                self._move(State.SCHEDULING)
                self._move(State.PAUSED, pause)
        else:
            self._move(State.SCHEDULING)
            jobs = sorted(job for each in unfinished for job in each.jobs)
            waiting = Why.AWAITS_RUNS(runs={x.name: x.status for x in unfinished}, jobs=jobs)
        if waiting != history.waiting:
            self._emit(r.Waiting(waiting))

    def _is_settled(self) -> bool:
        return False

    def _next_deadline(self) -> float:
        return math.inf


def _obstacle(run: e.AwaitedRun) -> Reason | None:
    if not run.status:
        return Why.AWAITED_RUN_GONE(run.cause, name=run.name)
    return (
        Why.AWAITED_RUN_ENDED(run.cause, name=run.name, status=run.status)
        if run.has_ended
        else None
    )


def awaited_jobs(run: History) -> list[str]:
    """The batch jobs at whose end the run should look again."""
    waiting = run.waiting
    if isinstance(waiting, Reason) and waiting.why is Why.AWAITS_RUNS:
        return list(waiting.facts["jobs"])
    return []
