"""Weighing what a job wrote about its end against what its scheduler says.

Either account can be late or missing, and with neither nothing is concluded: a job that is not in
the queue may only have met an empty reply.
"""

import math
from collections.abc import Sequence
from functools import partial

from runward._core.job_steps import Seen
from runward._core.task_queue import positions, ranges_of
from runward._model.exit_codes import Exit, ExitCode
from runward._model.faults import Fault, Kind
from runward._model.jobs import ScriptOutcome
from runward._model.reasons import Text, Why

RECORD_LAG_S = 3.0
"""How long a job that has told its own outcome waits for the scheduler's record."""

SLOW_RECORD_LAG_S = 30.0
"""The same after a signal, which only the record explains. Grid Engine writes them every 15 s."""

FILE_LAG_S = 60.0
"""How long a job's files may take to show. NFS caches for this long."""

_KINDS = {Exit.NODE_FAILURE: Kind.LOST, Exit.PREEMPTED: Kind.PREEMPTED}
_SCRIPTS_OWN = (Exit.SUCCESS, Exit.NONZERO_EXIT)
_SIGNALLED = 128


def is_clean(seen: Seen) -> bool:
    """Whether the job ended well, and nothing suggests that the scheduler has more to tell."""
    cause = seen.status.cause if seen.status else None
    agreed = cause is None or cause.status == Exit.SUCCESS
    return agreed and seen.outcome == ScriptOutcome(0) and not seen.doubtful


class JobEnding:
    """What has been learned of a job since it was first missed from the queue."""

    def __init__(self, now: float, *, has_started: bool) -> None:
        self._since, self._has_started = now, has_started
        self._cause: ExitCode | None = None
        self._exit_status: int | None = None
        self._cancelled_by_other: bool | None = None
        self._seen = Seen(None)

    def hear(self, seen: Seen, now: float) -> None:
        """When one account comes, the wait for the other starts afresh."""
        had = self._accounts
        status, imposed = seen.status, self._imposed
        # Slurm's queue says of any job that a signal has killed that it could not be launched.
        was_launched = status and status.exit_status is not None
        is_refuted = imposed and imposed.status == Exit.LAUNCH_FAILED and was_launched
        names_canceller = status and status.cancelled_by_other is not None
        if status and status.cause and (is_refuted or names_canceller or not imposed):
            self._cause, self._exit_status = status.cause, status.exit_status
            self._cancelled_by_other = status.cancelled_by_other
        self._has_started |= bool(seen.claimed_by or (status and status.nodes))
        self._seen = seen
        if self._accounts != had:
            self._since = now

    def waited_s(self, now: float) -> float:
        return now - self._since

    def patience_s(self, *, doubled: bool) -> float:
        """How long to wait before taking `fault` for the truth."""
        cause, outcome = self._cause, self._seen.outcome
        if cause is None and outcome is None:
            return math.inf
        if doubled and self._seen.claimed_by is None:
            # All this may be about a duplicate, which exits 0 without having run anything.
            return math.inf if outcome is None and self.fault(()) is None else FILE_LAG_S
        if outcome is None:
            if self._was_cancelled_in_queue and self._cancelled_by_other is None:
                return RECORD_LAG_S
            if self._imposed:
                return 0.0
            return RECORD_LAG_S if (self._exit_status or 0) > _SIGNALLED else FILE_LAG_S
        if cause is not None:
            return 0.0
        signalled = outcome.terminated or outcome.exit_status > _SIGNALLED
        return SLOW_RECORD_LAG_S if signalled else RECORD_LAG_S

    def fault(self, setup: Sequence[str]) -> Fault | None:
        """None for a success. If the scheduler ended the job, the script's exit is an effect."""
        cause, outcome, status = self._cause, self._seen.outcome, self._exit_status
        reason: Text
        if cause and self._was_cancelled_in_queue and self._cancelled_by_other:
            return Fault(Kind.LOST, Exit.CANCELLED, Why.JOB_CANCELLED_IN_QUEUE(cause.message))
        if imposed := self._imposed:
            exit_, reason = exit_of(imposed), imposed.message
        elif outcome is not None and outcome.setup_line is not None:
            line = setup[outcome.setup_line]
            exit_, reason = (
                Exit.SETUP_FAILED,
                Why.SETUP_FAILED(line=line, status=outcome.exit_status),
            )
        elif outcome is not None and outcome.preempted:
            exit_, reason = Exit.PREEMPTED, Why.JOB_STOPPED_AT_PREEMPTION()
        elif outcome is not None and outcome.warned and not outcome.exit_status:
            exit_, reason = Exit.OUT_OF_WALLTIME, Why.JOB_STOPPED_AT_WARNING()
        elif outcome is not None and outcome.terminated and cause is None:
            exit_, reason = Exit.CANCELLED, Why.JOB_TERMINATED()
        elif outcome is not None and outcome.exit_status:
            status = outcome.exit_status
            failed = self._seen.tasks.failed.values() if self._seen.tasks else ()
            tasks = [
                list(each) for each in ranges_of(sorted(x for r in failed for x in positions(r)))
            ]
            why = (
                partial(Why.TASK_EXITED, task=outcome.task, failed=tasks)
                if outcome.task
                else Why.JOB_EXITED
            )
            exit_, reason = Exit.NONZERO_EXIT, why(status=status)
        elif cause is not None and cause.status != Exit.SUCCESS:
            exit_, reason = exit_of(cause), cause.message
        elif outcome is not None and outcome.unstarted:  # Slurm keeps no record of such tasks.
            exit_, reason = Exit.CANCELLED, Why.TASKS_NEVER_RAN(count=outcome.unstarted)
        else:
            return None
        own_status = status if exit_ is Exit.NONZERO_EXIT else None
        kind = _KINDS.get(exit_, Kind.USER)
        return Fault(kind, exit_, reason, exit_code=own_status, output=self._seen.tail)

    @property
    def _was_cancelled_in_queue(self) -> bool:
        return bool(self._cause and self._cause.status == Exit.CANCELLED and not self._has_started)

    @property
    def _accounts(self) -> tuple[bool, bool]:
        return self._cause is not None, self._seen.outcome is not None

    @property
    def _imposed(self) -> ExitCode | None:
        """The cause, if it was the scheduler that ended the job."""
        return self._cause if self._cause and self._cause.status not in _SCRIPTS_OWN else None


def exit_of(code: ExitCode) -> Exit:
    """A plugin may have numbers of its own."""
    return Exit(code.status) if code.status in set(Exit) else Exit.REFUSED_BY_SITE
