"""Schedulers that users write, with Ray Tune's methods, and how the controller calls one."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from runward._core.children.members import Member
from runward._core.children.search import Config, SchedulingRule, Turn
from runward._core.verdicts import Continue, Pause, Stop, TrialVerdict
from runward._model.errors import UsageError
from runward._model.spec import Objective
from runward._values.metrics import number
from runward.tune.experiment import Trial


class TrialScheduler:
    """Derive from this, or from `FIFOScheduler`, to decide which trials go on.

    The controller calls a copy, on a thread of its own. After a resume, a fresh copy is shown the
    history first. `tune_controller` has `get_trials()`, `get_live_trials()`, `get_trial(id)`,
    `stop_trial(trial)` and `pause_trial(trial)`.
    """

    CONTINUE = "CONTINUE"
    PAUSE = "PAUSE"
    """The trial gives its room up. It goes on from its last checkpoint once it is chosen."""
    STOP = "STOP"
    NOOP = "NOOP"

    _metric: str | None = None

    @property
    def metric(self) -> str | None:
        return self._metric

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        """Take the sweep's metric and mode. Return False if this scheduler has its own."""
        if self._metric and metric:
            return False
        self._metric = self._metric or metric
        return True

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        """A trial has been created."""

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        """Return CONTINUE, PAUSE or STOP. Each report that has the sweep's metric comes once."""
        return self.CONTINUE

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> None:
        """A trial has finished by itself, or by the sweep's `stop`."""

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        """A trial has failed or has been aborted."""

    def on_trial_remove(self, tune_controller: Any, trial: Trial) -> None:
        """A trial has been stopped while it was paused or pending."""

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """There is room. Return a paused trial to have it go on; new ones start in their order."""
        trials: list[Trial] = tune_controller.get_trials()
        waiting = (
            t for status in (Trial.PENDING, Trial.PAUSED) for t in trials if t.status == status
        )
        return next(waiting, None)

    def debug_string(self) -> str:
        return type(self).__name__


class FIFOScheduler(TrialScheduler):
    """The default: every trial runs to its end."""


class _Controller:
    """The `tune_controller` of a scheduler's methods."""

    def __init__(self, scheduler: TrialScheduler) -> None:
        self._scheduler = scheduler
        self.trials: dict[str, Trial] = {}
        self.stopped: list[str] = []
        self.to_pause: set[str] = set()

    def get_trials(self) -> list[Trial]:
        return list(self.trials.values())

    def get_live_trials(self) -> list[Trial]:
        return [trial for trial in self.trials.values() if not trial.is_finished()]

    def get_trial(self, tid: str) -> Trial | None:
        return self.trials.get(tid)

    def stop_trial(self, trial: Trial) -> None:
        if trial.status == Trial.RUNNING:
            self._scheduler.on_trial_complete(self, trial, trial.last_result)
        elif not trial.is_finished():
            self._scheduler.on_trial_remove(self, trial)
        self.stopped += [] if trial.is_finished() else [trial.trial_id]
        trial.status = trial.status if trial.is_finished() else Trial.TERMINATED

    def pause_trial(self, trial: Trial, should_checkpoint: bool = True) -> None:
        """It pauses at its next report, or at the one that is being judged."""
        self.to_pause.add(trial.trial_id)


@dataclass
class CustomScheduling(SchedulingRule):
    """Calls a user's `TrialScheduler` as Ray Tune would."""

    scheduler: TrialScheduler
    objective: Objective | None = None
    is_endless: bool = False

    _takes_turns = True
    _looks_ahead = 200

    def _plan(self, objective: Objective | None, planned: int | None) -> Objective | None:
        self.objective, self.is_endless = objective, planned is None
        return objective

    @property
    def _ranked_on(self) -> Objective | None:
        return self.objective

    def _start(self, seed: int) -> None:
        self._controller = _Controller(self.scheduler)
        self._last: dict[str, tuple[float, TrialVerdict]] = {}
        """Each trial's last iteration, with its verdict."""
        self._stop = Stop(f"{type(self.scheduler).__name__} said so")
        metric, mode = (
            (self.objective.metric, self.objective.mode) if self.objective else (None, None)
        )
        self.scheduler.set_search_properties(metric, mode)

    def _add(self, trial: str, index: int, config: Callable[[], Config]) -> None:
        added = self._controller.trials[trial] = Trial(trial, config())
        self._last.pop(trial, None)
        self.scheduler.on_trial_add(self._controller, added)

    def _judge(self, trial: str, metrics: Mapping[str, Any]) -> TrialVerdict:
        own, iteration = self._controller.trials[trial], metrics["training_iteration"]
        last, verdict = self._last.get(trial, (-1, Continue()))
        if own.is_finished():
            return self._stop
        if self.objective and number(dict(metrics), self.objective.metric) is None:
            return Continue()
        if iteration > last:
            verdict = self._decide(own, metrics)
            self._last[trial] = iteration, verdict
        return verdict if iteration >= last else Continue()

    def _decide(self, trial: Trial, metrics: Mapping[str, Any]) -> TrialVerdict:
        controller, trial.status = self._controller, Trial.RUNNING
        word = self.scheduler.on_trial_result(controller, trial, trial._result(metrics))
        if word not in ("CONTINUE", "PAUSE", "STOP", "NOOP"):
            raise UsageError(
                f"{type(self.scheduler).__name__}.on_trial_result must return "
                f"TrialScheduler.CONTINUE, PAUSE or STOP, not {word!r:.80}"
            )
        if word == TrialScheduler.STOP or trial.is_finished():
            controller.stop_trial(trial)
            return self._stop
        if word == TrialScheduler.PAUSE or trial.trial_id in controller.to_pause:
            controller.to_pause.discard(trial.trial_id)
            trial.status = Trial.PAUSED
            return Pause(metrics["training_iteration"])
        return Continue()

    def _end(self, trial: str, metrics: Mapping[str, Any] | None) -> None:
        own = self._controller.trials[trial]
        if not own.is_finished() and metrics is None:
            self.scheduler.on_trial_error(self._controller, own)
        elif not own.is_finished() and metrics is not None:
            self.scheduler.on_trial_complete(self._controller, own, own._result(metrics))
        own.status = Trial.ERROR if metrics is None else Trial.TERMINATED

    def _choose(self, members: Mapping[str, Member], *, can_grow: bool) -> Iterator[Turn]:
        trials = self._controller.trials
        for name, member in members.items():
            if trials[name].is_finished():
                self._controller.stopped += [name] if member.is_paused else []
            elif not member.has_ended:
                is_paused = member.is_paused or member.is_pausing
                trials[name].status = Trial.PAUSED if is_paused else Trial.RUNNING
        if can_grow and not self.is_endless and len(trials) == len(members):
            return  # The next trial is not known yet, and Ray would have offered it as pending.
        chosen = self.scheduler.choose_trial_to_run(self._controller)
        if chosen and chosen.trial_id in members and members[chosen.trial_id].is_paused:
            chosen.status = Trial.RUNNING
            yield Turn(chosen.trial_id)

    def _take_stops(self) -> dict[str, Stop]:
        stopped, self._controller.stopped = self._controller.stopped, []
        return dict.fromkeys(stopped, self._stop)
