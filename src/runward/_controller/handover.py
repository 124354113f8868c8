"""A controller with no person behind it: it keeps a follow-up job queued, and leaves in time."""

import asyncio
import math
import time
from collections.abc import Callable

from runward._backends.batch.follow_up import FollowUp
from runward._batch.inside import NO_SUBMITS, HostJob, InsideRunner
from runward._batch.runner import JobRunner
from runward._controller.controller import Controller
from runward._core import events as e
from runward._core.chain import awaited_jobs
from runward._core.handover import Seat, Standing, patience_s, standing_of
from runward._model.reasons import Text, Why, is_for
from runward._model.records import ROOT
from runward._os.threads import in_thread
from runward._protocol.controller import Lines
from runward._store.journal.lease import Lease
from runward._store.standby import StandbyFolder
from runward.schedulers import SchedulerError

LOOK_S, RETRY_S = 0.25, 30.0
LAST_NEWS_S = 0.5
"""When its job is being ended, the controller first has this long to read what the agents said."""


class Handover:
    """Goes with a controller in one of the run's jobs or, with no `host`, on a login node."""

    def __init__(self, lease: Lease, host: HostJob | None) -> None:
        self._lease, self._host, self._standby = lease, host, StandbyFolder(lease.folder)
        environment = host.environment if host else None
        self._follow_up = FollowUp(lease.folder, lease.tree.root.spec, environment)
        self._seat = (
            Seat.LOGIN_NODE if host is None else Seat.WORK_JOB if host.name else Seat.FOLLOW_UP_JOB
        )
        self._followed: set[str] = set()
        self._retry_at = -math.inf
        self._can_submit = True

    def job_runner(self, run: str, show: Callable[[Lines], None]) -> JobRunner:
        host = self._host
        return (
            InsideRunner(self._lease, run, show, host)
            if host
            else JobRunner(self._lease, run, show)
        )

    async def attend(self, controller: Controller) -> None:
        host, tree = self._host, self._lease.tree
        if host and host.is_blind:
            self._note_no_submits(controller, Why.NO_COMMANDS())
        standing, since, ids = Standing.BUSY, time.monotonic(), set[str]()
        while not (host and host.is_being_ended):
            now = standing_of(tree, host.name if host else None, self._standby.marked("ready"))
            if now is not standing:
                standing, since = now, time.monotonic()
            seat = self._seat if self._can_submit else Seat.WORK_JOB
            is_due = time.monotonic() - since >= patience_s(standing, seat)
            before, ids = ids, self._queued()
            if standing is Standing.PAUSED and is_due:
                await in_thread(self._follow_up.cancel)
            elif is_due or (host and host.name and ids == before):  # Not for each of several jobs.
                await self._keep_followed(controller, ids, is_last=is_due)
            is_alone = (
                standing is Standing.AWAITING and self._can_submit and not ids <= self._followed
            )
            if is_due and self._queued() == ids and not (is_alone and seat is Seat.LOGIN_NODE):
                break
            await asyncio.sleep(LOOK_S)
        else:
            await asyncio.sleep(LAST_NEWS_S)
        controller.dismiss()

    def _queued(self) -> set[str]:
        root, own = self._lease.tree.root, [self._host.id] if self._host else []
        jobs = [run.job for run in self._lease.tree.live_allocations.values()]
        jobs += [root.open_attempt.job] if root.open_attempt else []
        return {*(job.id for job in jobs if job and job.id), *awaited_jobs(root), *own}

    async def _keep_followed(self, controller: Controller, ids: set[str], *, is_last: bool) -> None:
        is_time = is_last or time.monotonic() >= self._retry_at
        if not (self._can_submit and is_time) or ids <= self._followed:
            return
        self._retry_at = time.monotonic() + RETRY_S
        try:
            refusal = await in_thread(self._follow_up.renew, sorted(ids))
        except (SchedulerError, OSError) as error:
            self._note(controller, Why.NO_FOLLOW_UP, str(error))
            return
        if refusal is None:
            self._followed, self._retry_at = ids, -math.inf
        elif self._host and refusal.status in NO_SUBMITS:
            self._note_no_submits(controller, refusal.message)
        else:
            self._note(controller, Why.NO_FOLLOW_UP, refusal.message)

    def _note_no_submits(self, controller: Controller, cause: Text) -> None:
        self._can_submit = False
        self._note(controller, Why.NO_SUBMITS, cause)

    def _note(self, controller: Controller, why: Why, cause: Text) -> None:
        if not any(is_for(each, why) for each in self._lease.tree.root.warnings):
            controller.post(ROOT, e.Noticed(why(cause)))
