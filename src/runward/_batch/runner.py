"""Performing a job machine's steps with a scheduler's commands."""

import asyncio
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import assert_never

from msgspec.structs import replace

from runward import schedulers
from runward._agent.output import TAIL_LINES
from runward._batch import wrapper
from runward._batch.job_folder import JobFolder, JobProgress
from runward._batch.outputs import Outputs
from runward._batch.ssh import transport_for
from runward._batch.status_cache import StatusCache
from runward._batch.transport import LockedOutError
from runward._core.job import pace
from runward._core.job_steps import (
    Done,
    Failed,
    Refused,
    Seen,
    Step,
    StepResult,
    Trouble,
    Verb,
)
from runward._model.jobs import JobStatus, Phase, Submission
from runward._model.records import Role
from runward._model.spec import ClusterSpec, JobSpec
from runward._protocol.controller import Lines
from runward._store import files
from runward._store.journal.lease import Lease
from runward.schedulers import QueueFull, Request, Scheduler, SchedulerError
from runward.schedulers._replies import Reply


def scheduler_for(cluster: ClusterSpec) -> Scheduler:
    return schedulers.get(
        cluster.scheduler, refusals=cluster.refusals, queue_full=cluster.queue_full
    )


class JobRunner:
    """Does for one batch job what its machine asks: runs the scheduler's commands, moves files."""

    def __init__(self, lease: Lease, run: str, show: Callable[[Lines], None]) -> None:
        spec = lease.tree[run].spec
        assert isinstance(spec, JobSpec)
        self._lease, self._spec = lease, spec
        self._run, self._folder = run, lease.folder.of(run)
        self._scheduler = scheduler_for(spec.cluster)
        self._transport = transport_for(spec.cluster)
        self._job_folder = JobFolder(self._folder, spec, self._transport, show)
        self._status_cache: StatusCache | None = None
        self._progress = JobProgress()
        self._hurried_at: float | None = None
        self._knows_why_requeued, self._uploaded = False, b""

    async def perform(self, step: Step) -> StepResult:
        try:
            return await self._result_of(step)
        except (SchedulerError, OSError) as error:
            return _failed(error)

    def close(self) -> None:
        """The job itself is left as it is."""
        self._job_folder.close()
        if self._status_cache is not None:
            with suppress(OSError):
                self._status_cache.remove_job()

    async def _result_of(self, step: Step) -> StepResult:
        scheduler, job = self._scheduler, step.job
        match step.verb:
            case Verb.UPLOAD:
                self._progress = JobProgress()
                script = wrapper.write(scheduler, self._spec, job, has_agents=self._has_agents)
                self._uploaded = os.fsencode(script)
                return await self._job_folder.upload(job, script, step.with_inputs)
            case Verb.FIND:
                return Done(next(iter(await self._find(job)), None))
            case Verb.SUBMIT:
                return await self._submit(job)
            case Verb.POLL:
                return await self._poll(job, step.hurry)
            case Verb.EXAMINE:
                return await self._examine(job)
            case Verb.CANCEL:
                return await self._cancel(job)
            case Verb.LOOK:
                return await self._outputs.look(await self._job_folder.measured_outputs(job))
            case Verb.RETRIEVE:
                return await self._outputs.fetch(self._folder)
            case Verb.PROBE:
                scheduler.parse_probe_output(*await self._transport.run(scheduler.probe_command()))
                return Done()
            case _:
                assert_never(step.verb)

    @property
    def _outputs(self) -> Outputs:
        folders = wrapper.start_folders(self._scheduler, self._spec)
        return Outputs(self._transport, self._job_folder.path, folders, self._spec.outputs)

    @property
    def _has_agents(self) -> bool:
        return self._lease.tree[self._run].role is Role.ALLOCATION

    def _request(self, job: Submission) -> Request:
        return self._scheduler.read_request(wrapper.header(self._scheduler, self._spec, job))

    async def _ask(self, command: str) -> Reply:
        return await self._transport.run(command, self._job_folder.path)

    async def _script_at(self, path: str) -> bytes:
        """An earlier controller may have uploaded it."""
        return self._uploaded or (await self._transport.read(self._job_folder.path, [(path, 0)]))[0]

    async def _submit(self, job: Submission) -> Done | Refused | Failed:
        scheduler, request = self._scheduler, self._request(job)
        path, sent = f"{wrapper.stem(job)}.sh", request
        if not self._has_agents and wrapper.takes_folder(await self._script_at(path)):
            sent = wrapper.in_place(scheduler, self._spec, job, request)
        reply = await self._ask(scheduler.submit_command(path, sent))
        answer = scheduler.parse_submit_output(*reply, request=request)
        if isinstance(answer, str):
            return Done(answer)
        with suppress(SchedulerError):
            if command := scheduler.choices_command(answer, request):
                reply = await self._ask(command)
                answer = scheduler.parse_choices_output(*reply, refusal=answer, request=request)
        return Refused(answer)

    async def _find(self, job: Submission) -> list[str]:
        """Find the jobs with the attempt's token. The claim may name one the scheduler forgot."""
        request = self._request(job)
        reply = await self._ask(self._scheduler.find_command(request))
        found = self._scheduler.parse_find_output(*reply, request=request)
        owner = (await self._job_folder.fetch_progress(job)).claimed_by
        return list(dict.fromkeys([_full_id(owner, found), *found] if owner else found))

    async def _cancel(self, job: Submission) -> Done:
        self._hurried_at = None  # The job is expected to leave from now, whatever came before.
        await self._job_folder.block_claim(job)
        if ids := [job.id] if job.id else await self._find(job):
            reply = await self._transport.run(self._scheduler.cancel_command(ids))
            self._scheduler.parse_cancel_output(*reply)
        return Done(next(iter(ids), None))

    async def _poll(self, job: Submission, hurry: bool) -> Seen | Failed:
        """Wait for a status that was asked for from now on, or for a change in the job's files."""
        assert job.id is not None
        cache = self._status_cache = StatusCache(
            self._spec.cluster, self._lease.holder, self._run, job.id
        )
        began = time.monotonic()
        self._hurried_at = (self._hurried_at or began) if hurry else None
        settled_at = began + pace.FIRST_QUERY_S - (time.time() - (job.submitted_at or 0.0))
        while True:
            answer, now = cache.latest, time.monotonic()
            is_fresh = answer.asked_at >= began
            if is_fresh and answer.failed:
                self._hurried_at = None  # The backoff sets the pace of the next tries.
                return answer.failed
            status = answer.statuses.get(job.id) if is_fresh else None
            if status and status.phase is Phase.NEVER_RUNNABLE and answer.asked_at < settled_at:
                status = None  # Another job's query came too soon for this one's reason.
            before, self._progress = self._progress, await self._job_folder.fetch_progress(job)
            if status or self._progress != before:
                return replace(
                    self._seen(job, status), lost_node=await self._has_lost_node(job, status)
                )
            age_s = time.time() - (job.submitted_at or 0.0)
            hurried_s = None if self._hurried_at is None else now - self._hurried_at
            least_s, jobs = self._spec.cluster.poll_interval_s, cache.size
            due_at = answer.answered_at + pace.query_gap_s(
                least_s, age_s, hurried_s, alone=jobs < 2
            )
            if not hurry:
                due_at = max(due_at, settled_at)
            if now >= due_at:
                await cache.refresh(answer, self._query, now - max(due_at, began))
                if cache.latest != answer:
                    continue
            look_s = pace.look_gap_s(age_s, jobs, remote=self._transport.is_remote)
            await asyncio.sleep(min(look_s, due_at - now) if due_at > now else look_s)

    async def _has_lost_node(self, job: Submission, status: JobStatus | None) -> bool:
        """Ask, once for each requeue, why a job that has run is waiting again."""
        support = self._scheduler._allocations
        if status and support.is_held_after_failure(status.reason):
            return True
        if status and status.phase is Phase.RUNNING:
            self._knows_why_requeued = False
        is_requeued = status and status.phase is Phase.WAITING and job.started_at
        if not (is_requeued and job.id) or self._knows_why_requeued:
            return False
        command = support.lives_command(job.id)
        if command is None or wrapper.own_request(self._scheduler, self._spec).requeue:
            return False
        has_lost_node = support.has_lost_node(await self._transport.run(command))
        self._knows_why_requeued = has_lost_node is not None
        return bool(has_lost_node)

    async def _query(self, ids: list[str]) -> dict[str, JobStatus] | Failed:
        try:
            reply = await self._transport.run(self._scheduler.status_command(ids))
            return self._scheduler.parse_status_output(*reply, job_ids=ids)
        except (SchedulerError, OSError) as error:
            return _failed(error)

    async def _examine(self, job: Submission) -> Seen:
        assert job.id is not None
        own = wrapper.own_request(self._scheduler, self._spec)
        errors = "out" if own.stderr in (None, own.stdout) else "err"
        request = replace(self._request(job), stderr=f"{wrapper.stem(job)}.{errors}")
        reply = await self._ask(self._scheduler.post_mortem_command(job.id, request))
        status = self._scheduler.parse_post_mortem_output(*reply, job_id=job.id, request=request)
        owner, outcome = await self._job_folder.fetch_progress(job)
        if outcome and outcome.unstarted:
            outcome = await self._job_folder.recount_tasks(job, outcome)
        self._progress = JobProgress(owner, outcome)
        return self._seen(job, status)

    def _seen(self, job: Submission, status: JobStatus | None) -> Seen:
        owner, outcome = self._progress
        seen = Seen(status, owner and _full_id(owner, [job.id or ""]), outcome)
        if status is None:
            return seen
        seen = replace(seen, tasks=self._job_folder.array)
        files.replace(self._folder.polled, b"")
        if status.cause and status.phase is Phase.NEVER_RUNNABLE:
            cause = self._scheduler.blame(status.cause, self._request(job))
            return replace(seen, status=replace(status, cause=cause))
        if status.phase not in (Phase.ENDED, Phase.ABSENT):
            return seen
        tail = self._job_folder.tail(job, 64 * 1024)
        doubtful = wrapper.may_have_steps(self._scheduler, self._spec, tail)
        own = wrapper.own_request(self._scheduler, self._spec)
        if outcome and outcome.task and wrapper.is_per_task(own.stdout):
            tail = ""  # The log may be another task's.
        lines = tail.strip().splitlines()[-TAIL_LINES:]
        return replace(seen, doubtful=doubtful, tail="\n".join(line[:500] for line in lines))


def _full_id(claimed: str, ids: list[str]) -> str:
    """Spell a claim's id as the scheduler does, since a job doesn't see its own `;cluster`."""
    number = re.split(r"[.;\[]", claimed)[0]
    same = (id_ for id_ in ids if re.split(r"[.;\[]", id_)[0] == number)
    _, semicolon, cluster = next(iter(ids), "").partition(";")
    return next(same, claimed + semicolon + cluster)


def _failed(error: Exception) -> Failed:
    if isinstance(error, LockedOutError):
        return Failed(Trouble.LOCKED_OUT, str(error))
    return Failed(
        Trouble.QUEUE_FULL if isinstance(error, QueueFull) else Trouble.OUTAGE, str(error)
    )
