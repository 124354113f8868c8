"""Where a run's allocated time went, in seconds and in seconds of GPUs.

An attempt is cut into parts at times that the journal has, and what `State` has measured of
data and saves is taken out of the training. So the parts add up to the whole.
"""

from collections import defaultdict
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from runward._core.history import Attempt, History
from runward._core.tree import Runs, RunTree
from runward._model.records import ROOT, Role
from runward._model.reports import Row
from runward._model.spec import JobSpec, Resources, TrainSpec, TrialSpec
from runward._model.states import State
from runward._model.timing import GpuUse, Overhead


class Part(StrEnum):
    QUEUED = "queued"
    STARTING = "starting"
    TRAINING = "training"
    DATA = "waiting_for_data"
    SAVING = "saving"
    REDONE = "steps_made_again"
    RESTARTING = "restarting"
    IDLE = "held_idle"


class _Use(NamedTuple):
    """An attempt's hold on some of a batch job's nodes."""

    start: float
    end: float
    gpus: float
    was_lost: bool


class Ledger:
    """A training run's or a trial's account, or the sum of those of a sweep's trials."""

    def __init__(
        self,
        tree: RunTree,
        run: str,
        now: float | None,
        rows: Mapping[str, Row],
        *,
        is_queued: bool = False,
    ) -> None:
        """`now` is None unless the run goes on. `rows` has the last reports of open attempts.

        If it `is_queued`, no job of its runs now, whatever its last controller has recorded.
        """
        self.seconds, self.gpu_seconds = dict.fromkeys(Part, 0.0), dict.fromkeys(Part, 0.0)
        self._tree, self._now, self._is_queued = tree, now, is_queued
        self._uses: dict[str, list[_Use]] = defaultdict(list)
        self._sampled: list[tuple[GpuUse, float]] = []
        self._first_in: dict[str | None, float] = {}
        """When each job's first attempt started. The job's own start counts towards that one."""
        training = tree.root.spec.training
        assert training is not None
        self._training = training
        runs = {run: tree[run]} if tree[run].spec.kind != "sweep" else tree.trials
        for each in (x for history in runs.values() for x in history.attempts if run == ROOT):
            first_at = self._first_in.get(each.allocation, each.started_at)
            self._first_in[each.allocation] = min(first_at, each.started_at)
        for name, history in runs.items():
            self._add_run(history, rows.get(name))
        if run == ROOT and any(attempt.size for attempt in tree.root.attempts):
            self._add_idle_of_elastic(tree.allocations)
            return
        for name, uses in self._uses.items() if run == ROOT else ():
            self._add_idle(tree[name], sorted(uses))

    @property
    def shares(self) -> dict[Part, float]:
        """Of the time for which anything was held: of GPUs, if the run has any."""
        held = self.gpu_seconds if any(self.gpu_seconds.values()) else self.seconds
        parts = {part: seconds for part, seconds in held.items() if part is not Part.QUEUED}
        return {part: seconds / (sum(parts.values()) or 1.0) for part, seconds in parts.items()}

    @property
    def goodput(self) -> float | None:
        has_held = any(self.shares.values())
        return self.shares[Part.TRAINING] if has_held else None

    @property
    def gpu_use(self) -> GpuUse | None:
        if not (whole := sum(weight for _, weight in self._sampled)):
            return None
        busy = sum(use.busy * weight for use, weight in self._sampled) / whole
        return GpuUse(busy, max(use.memory for use, _ in self._sampled))

    def _add(self, part: Part, seconds: float, gpus: float = 0.0) -> None:
        self.seconds[part] += max(0.0, seconds)
        self.gpu_seconds[part] += max(0.0, seconds) * gpus

    def _add_run(self, run: History, row: Row | None) -> None:
        attempts = run.attempts
        # A script may save in ways of its own. Unless it reports a checkpoint, its loss is unknown.
        is_loss_known = not self._training.is_script or run.next_index > 0
        for before, attempt in zip([None, *attempts], attempts, strict=False):
            alive_at = None if attempt.ended_at else self._alive_at(attempt)
            gpus, end = (
                _gpus_of(run, attempt),
                attempt.ended_at or alive_at or attempt.last_sign(row),
            )
            was_lost = attempt.was_lost or not (attempt.ended_at or alive_at)
            if self._now and not attempt.ended_at:
                self._add(Part.QUEUED, self._now - end)
            is_restart = bool(before and before.leads_to_restart)
            held_at = self._add_wait(run, before, attempt, is_restart)
            part = Part.RESTARTING if is_restart else Part.STARTING
            self._add(part, _ready_at(attempt, end) - held_at, gpus)
            is_redone = is_loss_known and attempt is not attempts[-1] and not attempt.returned
            self._add_work(attempt, end, gpus, is_redone, row)
            shares = {guest: gpus * count / attempt.size for guest, count in attempt.guests.items()}
            if attempt.allocation:
                shares[attempt.allocation] = gpus - sum(shares.values())
                for job, share in shares.items():
                    self._uses[job].append(_Use(held_at, end, share, was_lost))
        if not attempts and run.is_terminal:
            self._add(Part.QUEUED, run.updated_at - run.waits_since(run.updated_at))
        elif self._now and not (
            run.open_attempt or run.outcome or run.awaits_runs or run.state is State.PAUSED
        ):
            self._add(Part.QUEUED, self._now - run.waits_since(self._now))

    def _alive_at(self, attempt: Attempt) -> float | None:
        """Now, if an attempt that has not ended is known to be running."""
        is_unseen = attempt.unseen is not None and attempt.unseen[1] is None
        return None if is_unseen or self._is_queued else self._now

    def _add_wait(
        self, run: History, before: Attempt | None, attempt: Attempt, is_restart: bool
    ) -> float:
        """Counts the time in the queue, and returns when the attempt first held its resources."""
        since, start = attempt.wanted_at, attempt.started_at
        job = self._tree[attempt.allocation].job if attempt.allocation else None
        if job and self._first_in.get(attempt.allocation) == start:
            if run.role is not Role.TRIAL and job.submitted_at is not None:  # Unattended too.
                since = min(since, max(job.submitted_at, (before and before.ended_at) or 0.0))
            held_at = max(since, min(job.started_at or start, start))
        else:
            stays = before and before.allocation == attempt.allocation and not before.was_lost
            held_at = since if is_restart and stays else start
        self._add(Part.QUEUED, held_at - since)
        return held_at

    def _add_work(
        self, attempt: Attempt, end: float, gpus: float, is_redone: bool, row: Row | None
    ) -> None:
        ready = _ready_at(attempt, end)
        stopped = max(ready, min(attempt.failed_at or end, end))
        kept = max(ready, min(attempt.saved_at or ready, stopped)) if is_redone else stopped
        self._add(Part.RESTARTING, end - stopped, gpus)
        has_heeded = attempt.warned_at is not None and kept >= attempt.warned_at
        is_last_save = attempt.saved_at is not None and (attempt.saved_to_stop or has_heeded)
        self._add(Part.SAVING if is_last_save else Part.REDONE, stopped - kept, gpus)
        left_s, overhead = kept - ready, _overhead(attempt, is_redone, row)
        for part, seconds in ((Part.DATA, overhead.data_s), (Part.SAVING, overhead.saving_s)):
            self._add(part, min(seconds, left_s), gpus)
            left_s -= min(seconds, left_s)
        self._add(Part.TRAINING, left_s, gpus)
        if attempt.timing and attempt.timing.gpus:
            self._sampled.append((attempt.timing.gpus, attempt.timing.age_s * gpus))

    def _add_idle(self, job: History, uses: list[_Use]) -> None:
        """What a job has and its workers don't use. After a loss it may have been requeued."""
        assert isinstance(job.spec, JobSpec)
        own, gpus = job.attempts[-1], _gpus_in(job.spec)
        end = own.ended_at or self._alive_at(own) or 0.0
        is_end_known = not (own.ended_at and own.went_unseen(own.ended_at))
        tail = [_Use(end, end, 0, False)] * (is_end_known and not self._training.validation)
        at, was_lost, idle_s, busy_s = uses[0].start, False, 0.0, 0.0
        for use in (*uses, *tail):
            idle_s += 0.0 if was_lost else max(0.0, use.start - at)
            busy_s += max(0.0, use.end - max(at, use.start))
            at, was_lost = max((at, was_lost), (use.end, use.was_lost))
        used = sum((use.end - use.start) * use.gpus for use in uses)
        self.seconds[Part.IDLE] += idle_s
        self.gpu_seconds[Part.IDLE] += max(0.0, gpus * (idle_s + busy_s) - used)

    def _add_idle_of_elastic(self, jobs: Runs) -> None:
        """Jobs wait for others, or for a resize. The run's own time has that as queued or spent."""
        for name, job in jobs.items():
            assert isinstance(job.spec, JobSpec)
            own, uses = job.attempts[-1] if job.attempts else None, self._uses.get(name, [])
            is_for_validations = self._training.validation and not uses
            if own and own.job and own.job.started_at and not is_for_validations:
                end = own.ended_at or self._alive_at(own) or 0.0
                if own.ended_at and own.went_unseen(own.ended_at):
                    end = max((use.end for use in uses), default=0.0)
                held = _gpus_in(job.spec) * (end - own.job.started_at)
                used = sum((use.end - use.start) * use.gpus for use in uses)
                self.gpu_seconds[Part.IDLE] += max(0.0, held - used)


def _gpus_in(job: JobSpec) -> int:
    return int(job.settings.get("gpus", 0)) * int(job.settings.get("nodes", 1))


def _gpus_of(run: History, attempt: Attempt) -> float:
    spec = attempt.ran_with or run.spec
    need = spec.resources if isinstance(spec, TrainSpec | TrialSpec) else Resources()
    return (attempt.size or len(attempt.workers) or need.workers) * need.gpus


def _ready_at(attempt: Attempt, end: float) -> float:
    """When its training began: with `State`, at its first step, and else with the user's code."""
    first_step_s = attempt.timing.first_step_s if attempt.timing else None
    stepped_at = 0.0 if first_step_s is None else attempt.started_at + first_step_s
    return min(max(attempt.ready_at or end, stepped_at), end)


def _overhead(attempt: Attempt, is_redone: bool, row: Row | None) -> Overhead:
    if (timing := attempt.timing) and timing.first_step_s is not None:
        return timing.saved_overhead if is_redone else timing.overhead
    is_own = row is not None and row.attempt == attempt.number
    return Overhead(saving_s=row.blocked_s if row and is_own else attempt.blocked_s)
