"""A job machine's steps, for a controller that runs inside one of the run's own jobs."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from runward._batch.outcome import read_outcome, was_terminated
from runward._batch.runner import JobRunner
from runward._batch.transport import Transport, run_now
from runward._core.job import pace
from runward._core.job_steps import Done, Failed, Refused, Seen, Trouble
from runward._model.exit_codes import Exit
from runward._model.jobs import JobStatus, Phase, Submission
from runward._model.reasons import Why
from runward._os.processes import exists, kill_marked
from runward._os.threads import in_thread
from runward._protocol.controller import Lines
from runward._store import caches
from runward._store.journal.lease import Lease
from runward.schedulers import Scheduler, SchedulerError
from runward.schedulers._jobs import exited

NOT_FOUND = 127
NO_SUBMITS = (Exit.NOT_PERMITTED, Exit.SCHEDULER_MISSING)
"""Refusals that are about where a job is submitted from, since the run's first got through."""


@dataclass
class HostJob:
    """The batch job that this process runs in."""

    scheduler: Scheduler
    id: str
    name: str | None
    """Its name as an allocation. A follow-up job has none."""
    outcome_file: Path | None
    script: int | None
    """The pid of the job's script, if that has been started."""
    token: str
    """Marks the job's agents."""
    own_environment: Mapping[str, str]
    environment: Mapping[str, str]
    """For new jobs: what this one was submitted with, and nothing that it has added."""
    is_signalled: bool = False

    @cached_property
    def is_blind(self) -> bool:
        """Whether the node lacks the scheduler's commands."""
        with suppress(SchedulerError):
            return run_now(self.scheduler.probe_command(), self.environment).returncode == NOT_FOUND
        return False

    @property
    def has_script(self) -> bool:
        return self.script is not None and exists(self.script)

    @property
    def is_being_ended(self) -> bool:
        """Whether the scheduler is ending the job. Only a controller outside it can learn why."""
        written = b""
        if self.outcome_file:
            caches.revalidate(self.outcome_file)
            with suppress(OSError):
                written = self.outcome_file.read_bytes()
        has_exited = read_outcome(written) is not None
        return self.is_signalled or was_terminated(written) or (has_exited and self._has_notice)

    @cached_property
    def _has_notice(self) -> bool:
        """Slurm ends a job's steps first, so its script may exit before it is signalled."""
        support = self.scheduler._allocations
        with suppress(SchedulerError):
            said = run_now(support.notice_command, self.own_environment).stdout
            return support.parse_notice(said).grace_s is not None
        return False


class InsideRunner(JobRunner):
    """A job can't be seen to leave the queue from within, so there its own files tell of its end.

    On a node that lacks the scheduler's commands, they do so for every job.
    """

    def __init__(
        self, lease: Lease, run: str, show: Callable[[Lines], None], host: HostJob
    ) -> None:
        super().__init__(lease, run, show)
        self._host, self._transport = host, Transport(host.environment)
        self._is_own = run == host.name
        self._goes_by_files = self._is_own or host.is_blind
        self._is_cancelled = False
        self._told: JobStatus | None = None
        self._nodes: tuple[str, ...] | None = None

    async def _submit(self, job: Submission) -> Done | Refused | Failed:
        if self._host.is_blind:
            return Failed(Trouble.QUEUE_FULL, Why.NO_SUBMITS(Why.NO_COMMANDS()))
        result = await super()._submit(job)
        if isinstance(result, Refused) and result.code.status in (
            *NO_SUBMITS,
            Exit.REFUSED_BY_SITE,
        ):
            return Failed(Trouble.QUEUE_FULL, Why.NO_SUBMITS(result.code.message))
        return result

    async def _find(self, job: Submission) -> list[str]:
        if not self._host.is_blind:
            return await super()._find(job)
        return list(filter(None, [(await self._job_folder.fetch_progress(job)).claimed_by]))

    async def _cancel(self, job: Submission) -> Done:
        if not self._goes_by_files:
            return await super()._cancel(job)
        await self._job_folder.block_claim(job)
        self._is_cancelled = True
        return Done(job.id)

    async def _poll(self, job: Submission, hurry: bool) -> Seen | Failed:
        if not self._goes_by_files:
            return await super()._poll(job, hurry)
        began = time.monotonic()
        while (status := await self._status(job)) == self._told and status.phase is not Phase.ENDED:
            is_due = self._is_cancelled or not self._host.has_script
            age_s = 0.0 if is_due else time.monotonic() - began
            await asyncio.sleep(pace.look_gap_s(age_s, 1, remote=False))
        self._told = status
        return self._seen(job, status)

    async def _examine(self, job: Submission) -> Seen:
        if not self._goes_by_files:
            return await super()._examine(job)
        return self._seen(job, await self._status(job))

    async def _status(self, job: Submission) -> JobStatus:
        if self._is_own and self._is_cancelled and self._host.has_script:
            await in_thread(kill_marked, self._host.token)
        owner, outcome = self._progress = await self._job_folder.fetch_progress(job)
        if owner is None:
            return JobStatus(Phase.ENDED if self._is_cancelled else Phase.WAITING)
        nodes = await self._nodes_of(job)
        if outcome is None or outcome.terminated or (self._is_own and self._host.is_being_ended):
            return JobStatus(Phase.RUNNING, nodes=nodes)
        return exited(outcome.exit_status, nodes)

    async def _nodes_of(self, job: Submission) -> tuple[str, ...]:
        if self._nodes is None and job.id and not self._host.is_blind:
            found = await self._query([job.id])
            self._nodes = job.nodes if isinstance(found, Failed) else found[job.id].nodes
        return self._nodes or job.nodes
