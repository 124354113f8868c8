"""Which checkpoints are the best, and which are deleted."""

from collections.abc import Callable, Iterable, Sequence, Set

from runward._core import instructions as i
from runward._core.events import StoredState
from runward._core.history import History
from runward._core.machine import Emit
from runward._core.pool.faults import would_recur
from runward._model import records as r
from runward._model.checkpoints import KeptCheckpoint, SaveKind
from runward._model.reasons import Why
from runward._model.spec import Objective, RetentionPolicy, TrainSpec
from runward._values.metrics import number, score


def _scores(
    checkpoints: Sequence[KeptCheckpoint], objective: Objective | None
) -> list[float | None]:
    """A metric that validation returns counts only as validation returned it."""
    if objective is None:
        return [None] * len(checkpoints)
    metric, mode = objective.metric, objective.mode
    is_validated = any(number(kept.validated, metric) is not None for kept in checkpoints)
    return [score(k.validated if is_validated else k.metrics, metric, mode) for k in checkpoints]


def worst_first(
    checkpoints: Iterable[KeptCheckpoint], objective: Objective | None
) -> list[KeptCheckpoint]:
    """Any score beats none, NaN included. Then no failed validation; then the newer."""
    listed = list(checkpoints)

    def merit(
        pair: tuple[KeptCheckpoint, float | None],
    ) -> tuple[bool, float, bool, float, bool, int]:
        kept, value = pair
        # Those that validation left with no score keep the order that they had before any had one.
        reported = _scores([kept], objective)[0] if value is None else None
        scored = (value is not None, value or 0.0, reported is not None, reported or 0.0)
        return *scored, not kept.has_failed, kept.manifest.index

    return [
        kept for kept, _ in sorted(zip(listed, _scores(listed, objective), strict=True), key=merit)
    ]


def best(
    checkpoints: Iterable[KeptCheckpoint], objective: Objective | None
) -> KeptCheckpoint | None:
    listed = list(checkpoints)
    scores = zip(listed, _scores(listed, objective), strict=True)
    scored = [kept for kept, value in scores if value is not None]
    return worst_first(scored, objective)[-1] if scored else None


def surplus(
    checkpoints: Iterable[KeptCheckpoint], retention: RetentionPolicy
) -> list[KeptCheckpoint]:
    """The checkpoints to delete. An automatic one stays only for the run to go on from."""
    in_order = list(checkpoints)
    needed = {*{k.line: k.manifest.index for k in in_order if k.manifest.is_resumable}.values()}
    automatic = [kept for kept in in_order if kept.manifest.is_automatic]
    reported = [kept for kept in in_order if not kept.manifest.is_automatic]
    remade = _remade(reported)
    reported = [kept for kept in reported if kept.manifest.index not in remade]
    repeats = [kept for kept in remade.values() if not kept.is_pending]
    unwanted = automatic + repeats + _outranked(reported, retention)
    return [kept for kept in unwanted if not (kept.manifest.index in needed or kept.is_fallback)]


def _remade(reported: list[KeptCheckpoint]) -> dict[int, KeptCheckpoint]:
    """By index, those that a `State` has reported again after a restart, with the same weights."""
    last: dict[tuple[int, ...], KeptCheckpoint] = {}
    remade = {}
    for kept in reported:
        if (state := kept.manifest.state) and state.kind is not SaveKind.OWN:
            place = kept.line, kept.generation, state.step, kept.manifest.row.report
            if earlier := last.get(place):
                remade[earlier.manifest.index] = earlier
            last[place] = kept
    return remade


def _outranked(in_order: list[KeptCheckpoint], retention: RetentionPolicy) -> list[KeptCheckpoint]:
    """All but the best k, the latest, and any that await validation.

    An earlier line keeps its own latest and best, since no later checkpoint follows from them.
    One that awaits validation doesn't count among the k, so it never displaces a known good one,
    and what is left in the end doesn't depend on the order in which validations settle.
    """
    if retention.keep is None:
        return []
    ranked = worst_first((kept for kept in in_order if not kept.is_pending), retention.objective)
    spared: list[KeptCheckpoint | None] = []
    for line, latest in {kept.line: kept for kept in in_order}.items():
        own = [kept for kept in ranked if kept.line == line]
        spared += [latest, best((kept for kept in own if kept.validated), retention.ranked_on)]
        if line != in_order[-1].line:
            spared.append(best(own, retention.objective))
    return [kept for kept in ranked[: -retention.keep] if kept not in spared]


class Retention:
    """Deletes a run's surplus checkpoints, and forgets those that a person has deleted."""

    def __init__(
        self, history: History, spec: TrainSpec, emit: Emit, being_cloned: Callable[[], set[int]]
    ) -> None:
        self._history, self._spec, self._emit = history, spec, emit
        self._being_cloned = being_cloned
        self.is_checking = False
        """The store has been asked which checkpoints are still there, and has not answered."""
        self._gone: set[int] = set()
        self._cleaned: Set[int] = frozenset()
        self._has_deleted = False

    def reconcile(self, stored: StoredState) -> None:
        """Square the history with the run's folder, when a new controller has looked into it."""
        self._cleaned = stored.cleaned
        if self._spec.storage_url is None:
            present = {manifest.index for manifest in stored.manifests}
            for index in sorted(self._history.checkpoints.keys() - present):
                self._forget(index)

    def finish_deleting(self, stored: StoredState) -> None:
        """Delete again what the history has dropped, and a crash has left in the folder."""
        history = self._history
        for manifest in stored.manifests:
            if manifest.index < history.next_index and manifest.index not in history.checkpoints:
                self._emit(i.DeleteCheckpoint(manifest))

    def check(self) -> None:
        """Ask the store which checkpoints still exist, so that `prune` ranks only those."""
        policy, kept = self._spec.retention, self._history.checkpoints.values()
        may_prune = policy.keep is not None or surplus(kept, policy)
        if may_prune and not self.is_checking:
            self.is_checking = True
            self._emit(i.CheckCheckpoints())

    def prune(self, gone: Iterable[int], validating: Set[int]) -> None:
        """Take the store's answer. A checkpoint is not forgotten while a validation has it."""
        self.is_checking = False
        self._gone.update(gone)
        checkpoints, policy = self._history.checkpoints, self._spec.retention
        for index in sorted(self._gone & checkpoints.keys() - validating):
            self._forget(index)
        wanted = self._wanted_by_clones()
        for kept in surplus(checkpoints.values(), policy):
            if kept.manifest.index in wanted or (kept.has_failed and self._was_never_scored(kept)):
                continue
            if (
                policy.objective
                and policy.keep
                and not (self._has_deleted or kept.manifest.is_automatic)
            ):
                self._has_deleted = True
                self._warn_if_unscored(policy.objective.metric)
            self._emit(r.CheckpointDropped(kept.manifest.index))
            self._emit(i.DeleteCheckpoint(kept.manifest))

    def _wanted_by_clones(self) -> Set[int | None]:
        if (turns := self._history.turns) is None:
            return set()
        return {*self._being_cloned(), None if self._history.outcome else turns.held}

    def _was_never_scored(self, kept: KeptCheckpoint) -> bool:
        """Whether its last validation could not be started, which says nothing against it."""
        own = (v for v in reversed(self._history.validations) if v.checkpoint == kept.manifest.name)
        last = next(own, None)
        return bool(last and last.fault and would_recur(last.fault))

    def _forget(self, index: int) -> None:
        history = self._history
        manifest = history.checkpoints[index].manifest
        if manifest.is_automatic and (history.open_attempt or manifest is not history.latest):
            return  # Its agent may have replaced it. If so it is surplus, now or at the next news.
        if index not in self._cleaned:
            why = Why.GONE_FROM_STORAGE if self._spec.storage_url else Why.GONE_FROM_FOLDER
            self._emit(r.Noted(why(checkpoint=manifest.name)))
        self._emit(r.CheckpointDropped(index))
        self._emit(i.ForgetCheckpoint(manifest))

    def _warn_if_unscored(self, metric: str) -> None:
        """A mistyped name would otherwise show only after the best checkpoints were gone."""
        known = [kept.metrics for kept in self._history.reported]
        if not self._history.pending and all(number(each, metric) is None for each in known):
            self._emit(r.Noted(Why.CHECKPOINTS_UNSCORED(metric=metric, last=known[-1])))
