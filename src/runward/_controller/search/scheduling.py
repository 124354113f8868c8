"""The scheduler's side of a sweep: verdicts on results, and turns for paused trials."""

from collections.abc import Mapping
from functools import cache, partial

from msgspec.structs import replace

from runward._controller.search.history import Ended, passed, past_of, spec_of
from runward._controller.search.proposing import trial_spec
from runward._controller.search.validated import ValidatedMetrics
from runward._core import events as e
from runward._core import instructions as i
from runward._core.children.members import Member
from runward._core.children.search import Plan, SchedulingRule, Turn, Warn
from runward._core.history import Validation
from runward._core.ranking import has, hiding
from runward._core.verdicts import Continue, Pause, Stop, TrialVerdict
from runward._model.records import CloneStarted
from runward._model.reports import Row
from runward._model.spec import TrialSpec
from runward._os import hardware
from runward._store.code.pickling import loads
from runward._store.snapshot import Snapshot
from runward._values.metrics import thaw

_NO_CHECKPOINT = (
    "has gone through two intervals with no checkpoint at a report that has {metric!r}. Until it "
    "has one, it is neither compared with the others nor cloned"
)


class Scheduling:
    """All its methods are called on the scheduler's thread.

    Until the first validation has returned, nobody knows which metrics are validation's own. The
    scheduler can't take a verdict back, so it learns the ranked metric of the reports until then
    only afterwards.
    """

    def __init__(self, snapshot: Snapshot, warn: Warn) -> None:
        self._snapshot, self._warn, self._gpus = snapshot, warn, cache(hardware.gpus)
        self._scheduler, self._metric = SchedulingRule(), ""
        self._known: set[str] = set()
        """The unended trials that the scheduler knows."""
        self._held: list[tuple[str, Row]] | None = None
        self._earned: dict[str, TrialVerdict] = {}
        """The stops that held reports have earned. Each is given at its trial's next result."""
        self._unmet: dict[str, float] = {}
        """By trial, the first milestone at which it could not be paused."""
        self._has_warned = False

    def load(self, plan: Plan | None, before: Snapshot) -> None:
        self._validated = ValidatedMetrics(before.tree)
        if not (plan and plan.scheduler):
            return
        self._plan, self._scheduler = plan, plan.scheduler
        self._metric = ranked_on.metric if (ranked_on := plan.scheduler._ranked_on) else ""
        if before.training.validation and not any(map(passed, before.trials.values())):
            self._held = []
        for name, what in past_of(before):
            if what is None:
                self.introduce({name: spec_of(before.trials[name])})
            elif isinstance(what, Ended):
                self.end(what)
            else:
                self._ask(name, what)

    def judge(
        self, run: str, trial: TrialSpec | None, result: e.Reported | Validation
    ) -> tuple[TrialVerdict, Row, list[i.Post]]:
        """Returns the verdict, the result as it counts, and the stops of other trials."""
        if trial:
            self.introduce({run: trial})
        verdict, shown = self._ask(run, result.row if isinstance(result, e.Reported) else result)
        if isinstance(verdict, Pause) and not self._can_pause(run, verdict, result, shown):
            verdict = Continue()
        return verdict, shown, self._stops()

    def end(self, ended: Ended) -> list[i.Post]:
        self.introduce({ended.name: ended.spec})
        if ended.metrics is not None:
            self._release()  # No validation has returned, and perhaps none ever will.
        self._known.remove(ended.name)
        self._scheduler._end(ended.name, ended.metrics)
        return self._stops()

    def choose(self, parent: str, members: Mapping[str, Member], *, can_grow: bool) -> list[i.Post]:
        self.introduce({name: each.spec for name, each in members.items() if not each.has_ended})
        chosen = self._scheduler._choose(members, can_grow=can_grow)
        turns = {turn.trial: self._clone(members[turn.trial], turn) for turn in chosen}
        return [*self._stops(), i.Post(parent, e.TurnsChosen(turns))]

    def introduce(self, trials: Mapping[str, TrialSpec]) -> None:
        for name, spec in trials.items():
            if name not in self._known:
                self._known.add(name)
                self._scheduler._add(name, spec.index, partial(loads, spec.pickled))

    def _ask(self, run: str, result: Row | Validation) -> tuple[TrialVerdict, Row]:
        shown = self._validated.shown(result)
        if isinstance(result, Validation):
            self._release()
        if self._held is not None:
            self._held.append((run, shown))
            return self._verdict(run, hiding(shown, [self._metric])), shown
        verdict = self._verdict(run, shown)
        return verdict if isinstance(verdict, Stop) else self._earned.pop(run, verdict), shown

    def _release(self) -> None:
        held, self._held = self._held or [], None
        for run, row in held:
            if isinstance(verdict := self._verdict(run, self._validated.shown(row)), Stop):
                self._earned.setdefault(run, verdict)

    def _verdict(self, run: str, row: Row) -> TrialVerdict:
        return self._scheduler._judge(run, thaw(row.trial_metrics))

    def _can_pause(
        self, run: str, pause: Pause, result: e.Reported | Validation, shown: Row
    ) -> bool:
        if isinstance(result, Validation) or shown.metrics.get("done") is True:
            return False
        if pause.needs_score and not (result.validates or has(shown, self._metric)):
            return False
        if result.is_saved or not pause.needs_checkpoint:
            self._unmet[run] = pause.milestone + 1
            return True
        if pause.milestone > self._unmet.setdefault(run, pause.milestone) and not self._has_warned:
            self._has_warned = True
            self._warn(f"{run} {_NO_CHECKPOINT.format(metric=self._metric)}")
        return False

    def _clone(self, member: Member, turn: Turn) -> CloneStarted | None:
        if (donor := turn.donor) is None:
            return None
        assert donor.checkpoint is not None
        assert turn.config is not None
        index, told, training = member.spec.index, member.spec.told, self._snapshot.training
        mutated = trial_spec(self._plan, training, index, turn.config, self._gpus, told)
        inherited = replace(donor.spec, index=index, told=told)
        return CloneStarted(donor.name, donor.checkpoint, donor.turns[-1], inherited, mutated)

    def _stops(self) -> list[i.Post]:
        return [
            i.Post(name, e.Judged(stop)) for name, stop in self._scheduler._take_stops().items()
        ]
