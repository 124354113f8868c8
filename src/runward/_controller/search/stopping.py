"""The stop rule's side of a run or a sweep."""

from runward._controller.search.history import past_of
from runward._controller.search.validated import ValidatedMetrics
from runward._core import events as e
from runward._core import instructions as i
from runward._core.children.search import Plan, StopRule, Warn
from runward._core.history import Validation
from runward._core.verdicts import Continue, Stop, TrialVerdict
from runward._model.records import ROOT
from runward._model.reports import Row
from runward._store.code import pickles
from runward._store.snapshot import Snapshot
from runward._values.metrics import thaw


class Stopping:
    """All its methods are called on the stop rule's thread."""

    def __init__(self, snapshot: Snapshot, warn: Warn) -> None:
        self._folder, self._warn, self._rule = snapshot.folder, warn, StopRule()

    def load(self, plan: Plan | None, before: Snapshot) -> None:
        if code := before.training.stop_code:
            self._rule = pickles.load(before.folder, code)
        self._rule.start(before.run.attended_s)
        validated = ValidatedMetrics(before.tree)
        for name, result in past_of(before) if self._rule.has_memory else ():
            if isinstance(result, Row | Validation):
                self._ask(name, validated.shown(result))

    def judge(self, run: str, shown: Row, *, is_repeat: bool) -> tuple[TrialVerdict, list[i.Post]]:
        verdict = Continue() if is_repeat and self._rule.has_memory else self._ask(run, shown)
        return verdict, self.stop_all()

    def stop_all(self) -> list[i.Post]:
        verdict = self._rule.judge_sweep()
        return [i.Post(ROOT, e.StopRequested(verdict.reason))] if isinstance(verdict, Stop) else []

    def _ask(self, run: str, shown: Row) -> TrialVerdict:
        name = self._folder.of(run).path.name
        return self._rule.judge(name, thaw(shown.trial_metrics), self._warn)
