"""Taking a group up where another agent left it: in a requeued job, or at a storage URL."""

from collections.abc import Sequence
from random import Random

from msgspec.structs import replace

from runward._core import events as e
from runward._core import retry
from runward._core.instructions import StartGroup
from runward._model import records as r
from runward._model.checkpoints import Manifest
from runward._model.faults import Failure, Fault


class AttemptLog:
    """Folds what the group has told, and adds what it had no time to tell."""

    def __init__(self, order: StartGroup, told: Sequence[e.FromGroup]) -> None:
        self.order = order
        """For the next attempt."""
        self.told = told[-1].number if told else 0
        self.untold: list[e.FromGroup] = []
        self.goes_on = True
        self._is_open = self._is_decided = self._has_warned = self._has_run = False
        self._lasted_s = self._started_at = 0.0
        for item in told:
            self._apply(item.news)
            if isinstance(item.news, r.AttemptStarted):
                self._started_at = item.at or 0.0
            self._lasted_s = (item.at or 0.0) - self._started_at

    def warn(self, warning: str) -> list[e.FromGroup]:
        """News that can't wait until the rest is known. Only the first warning makes any."""
        if self._has_warned:
            return []
        self._has_warned = True
        self._tell(r.Noted(warning))
        return [self.untold.pop()]

    def catch_up(self, found: e.StoredState) -> None:
        """Adopt the checkpoints that were committed and never told."""
        order = self.order
        for manifest in sorted(found.manifests, key=_index):
            if manifest.index >= order.next_index:
                self._tell(r.CheckpointCommitted(manifest))
        latest = self.order.latest
        if latest and latest.index not in map(_index, found.manifests):
            self._tell(r.Noted(f"{latest.name} is gone from the run's storage"))
            self.order = replace(self.order, latest=max(found.manifests, key=_index, default=None))

    def close(self, cause: Fault | None, found: e.StoredState, random: Random) -> None:
        """End an attempt that is still open. `cause` is what became of its agents."""
        if self._is_open and not self._is_decided and cause:
            self._decide(cause, random)
        if self._is_open:
            is_own = found.last and found.last.attempt == self.order.attempt - 1
            self._tell(r.AttemptEnded(found.last if is_own else None))
        if not self.goes_on:
            self._tell(e.GroupEnded())

    def give_up(self, fault: Fault, random: Random) -> None:
        """The storage can't be used, so no worker is started. A failure needs an attempt."""
        if self._is_open and self._is_decided:
            self._tell(r.AttemptEnded())
        if self.goes_on:
            if not self._is_open:
                self._tell(r.AttemptStarted(self.order.attempt))
            self._decide(fault, random)
        self.goes_on = False
        self.close(None, e.StoredState(), random)

    def _decide(self, cause: Fault, random: Random) -> None:
        order = self.order
        decision = retry.decide_for_workers(
            order.spec.retry,
            order.spent,
            cause,
            random,
            unsaved_s=None if order.latest else self._lasted_s,
            is_script=order.spec.is_script,
            may_overwrite=self._has_run and not order.can_resume,
        )
        self._tell(r.AttemptFailed(Failure((cause,)), replace(decision, delay_s=0.0)))

    def _tell(self, news: e.GroupNews) -> None:
        self.told += 1
        self.untold.append(e.FromGroup(self.told, news))
        self._apply(news)

    def _apply(self, news: e.GroupNews) -> None:
        order = self.order
        match news:
            case r.AttemptStarted(attempt):
                self.order = replace(order, attempt=attempt + 1)
                self._is_open, self._is_decided, self._has_run = True, False, False
            case r.WorkersReady():
                self._has_run = True
            case r.CheckpointRead() | r.WarningHandled():
                self.order = replace(order, can_resume=True)
            case r.CheckpointCommitted(manifest):
                spent = order.spent.after_progress()
                self.order = replace(
                    order, latest=manifest, next_index=manifest.index + 1, spent=spent
                )
            case r.AttemptFailed(_, decision):
                self.order = replace(order, spent=decision.spent)
                self._is_decided, self.goes_on = True, decision.restarts
            case r.AttemptEnded():
                self._is_open = False
                self.goes_on &= self._is_decided


def _index(manifest: Manifest) -> int:
    return manifest.index
