"""What is said of any run: when it opens, while it runs, when it ends, and in `runward status`."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from runward._core.history import History
from runward._model.checkpoints import CheckpointStatus
from runward._model.exit_codes import Exit
from runward._model.jobs import Submission, status_of
from runward._model.reasons import Why, is_for
from runward._model.reports import Metrics, Row
from runward._model.states import UNATTENDED, State
from runward._present.next_step import next_step
from runward._present.reasons import say
from runward._store.snapshot import Snapshot
from runward._values.metrics import brief
from runward._values.words import columns, counted, duration

Fact = tuple[str, str]
FRESH_S = 10.0


class View(ABC):
    """Words one snapshot of a run. A subclass adds what is particular to its kind."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.run, self.folder = snapshot, snapshot.run, snapshot.folder

    def detail(self) -> str:
        """Where the run stands, in one line."""
        run, snapshot = self.run, self.snapshot
        if outcome := run.final_outcome:
            return say(outcome.message)
        is_held_back = run.awaits_runs and run.state is not State.PAUSED
        parts = ["not started" if is_held_back else self._activity()]
        if pending := len(run.pending):
            parts.append(f"{counted(pending, 'validation')} pending")
        if run.pause_wanted and run.outcome is None and run.state is not State.PAUSED:
            parts.append("pause requested")
        detail = ", ".join(parts)
        if snapshot.successor:
            job = say(status_of(snapshot.successor))
            is_queued = snapshot.status == State.SCHEDULING
            detail = (
                say(run.waiting) or detail
                if run.awaits_runs
                else "waiting to start"
                if is_queued
                else detail
            )
            detail += f"; {job}, and will take over"
        elif run.waiting and run.waiting != run.reason:
            detail += f"; {say(run.waiting)}"
        if polled_at := snapshot.polled_at or self._mirrored_at:
            detail += f"; as of {duration(max(0.0, time.time() - polled_at))} ago"
        if snapshot.status != UNATTENDED:
            return detail
        going_on = ", but its job may go on" if snapshot.has_live_job else ""
        return f"no controller{going_on}; last seen: {detail}"

    @property
    def _mirrored_at(self) -> float | None:
        """When a run on another host was last seen, unless that was just now."""
        seen = self.folder.mirror_now
        return seen.seen_at if seen and time.time() - seen.seen_at > FRESH_S else None

    def opening(self) -> str:
        if self.run.outcome is not None:
            return f"ending {self.folder.name}: {self.detail()}"
        if self.run.awaits_runs:
            return f"{self.folder.name} comes after {', '.join(self.run.spec.awaits)}"
        if ids := [str(job.id) for job in self._queued_jobs()]:
            jobs = f"{'jobs' if ids[1:] else 'job'} {', '.join(ids)}"
            return f"adopting {self.folder.name}, with its {jobs}"
        return self._starting()

    def live(self, rows: Mapping[str, Row], elapsed_s: float) -> list[str]:
        """For a terminal. `rows` has each run's latest report, which the journal lacks."""
        title = (
            f"{self.folder.name}  {self.snapshot.status}  {duration(elapsed_s)}  {self.detail()}"
        )
        return [title, *self.progress(rows)]

    def progress(self, rows: Mapping[str, Row]) -> list[str]:
        return [progress_of(row) for row in rows.values()]

    def closing(self, took_s: float) -> str:
        run, outcome = self.run, self.run.final_outcome
        assert outcome is not None
        title = f"{self.folder.name} {self.snapshot.status} in {duration(took_s)}"
        if run.fatal:  # The failure itself has been told already.
            title += f" with exit code {outcome.status} ({outcome.name})"
        elif outcome.status == Exit.OUTPUT_MISSING or (
            not run.is_aborting and (self.snapshot.trials or not run.attempts[-1].returned)
        ):
            title += f": {say(outcome.message)}"
        return "\n".join([title, *self.facts()])

    def parting(self) -> str:
        """For a controller that leaves while a batch job goes on."""
        handle = self.folder.handle
        if self.run.is_aborting and self.run.spec.training:
            return f"a job may still be in the queue. To complete the abort: runward abort {handle}"
        if self.folder.mirror or self.snapshot.tree.has_standby:
            return f"the run goes on in its jobs. To wait for it: runward wait {handle}"
        return f"the job is left as it is. To adopt it: runward resume {handle}"

    def facts(self) -> list[str]:
        found = self._own_facts()
        label = "last seen" if self.snapshot.status == UNATTENDED else "in the queue"
        for at, job in enumerate([] if self.snapshot.successor else self._queued_jobs()):
            found.append(("" if at else label, say(status_of(job))))
        stalls = (Why.NO_SUBMITS, Why.NO_FOLLOW_UP, Why.TAKEOVERS_FRUITLESS)
        for warning in () if self.run.is_terminal else self.run.warnings:
            found += [("warning", say(warning))] * any(is_for(warning, why) for why in stalls)
        found.append(("path", self.folder.place))
        if step := next_step(self.snapshot):
            found.append(("next", step))
        return [f"  {line}" for line in columns(found)]

    def metrics(self) -> Metrics | None:
        """The metrics that stand for the run."""
        return self.snapshot.last.metrics if self.snapshot.last else None

    def export_fields(self) -> dict[str, Any]:
        """The export's fields that only this kind of run has."""
        return {}

    @abstractmethod
    def _activity(self) -> str: ...

    @abstractmethod
    def _starting(self) -> str: ...

    @abstractmethod
    def _own_facts(self) -> list[Fact]: ...

    def _interruption(self) -> str:
        """Why workers are being stopped or held back, if they are."""
        run = self.run
        if run.is_aborting:
            return "aborting, workers may save" if run.state is State.PREEMPTING else "aborting"
        return say(run.reason) if run.state in (State.PAUSED, State.RESCHEDULING) else ""

    def _restarts(self) -> list[Fact]:
        count = sum(bool(a.decision and a.decision.restarts) for a in self.run.attempts)
        return [("restarts", str(count))] if count else []

    def _queued_jobs(self) -> list[Submission]:
        """The batch jobs that hold the run's nodes, or are waiting for them."""
        live = (run for run in self.snapshot.allocations.values() if not run.is_terminal)
        return [run.job for run in live if run.job and run.job.id]


def progress_of(row: Row) -> str:
    return f"report {row.report}: {brief(row.metrics)}"


def count_validations(runs: Iterable[History]) -> Counter[CheckpointStatus]:
    counts: Counter[CheckpointStatus] = Counter()
    for run in runs:
        counts.update(done.status for done in run.validations)
        counts[CheckpointStatus.PENDING_VALIDATION] += len(run.pending)
    return counts


def validation_facts(runs: Sequence[History]) -> list[Fact]:
    counts = count_validations(runs)
    words = {
        CheckpointStatus.VALIDATED: "validated",
        CheckpointStatus.VALIDATION_FAILED: "failed",
        CheckpointStatus.VALIDATION_TIMEOUT: "timed out",
        CheckpointStatus.PENDING_VALIDATION: "pending",
    }
    text = ", ".join(f"{counts[status]} {word}" for status, word in words.items() if counts[status])
    failed = [done.checkpoint for run in runs for done in run.validations if done.fault]
    if failed and len(runs) == 1:
        text += f" (see error.txt for {', '.join(failed[:3] + ['...'] * (len(failed) > 3))})"
    return [("validations", text)] if text else []
