"""Watching the runs that a run waits for, and waking those that wait for it.

On a cluster no process has to wait: a follow-up job is queued behind the awaited runs' jobs.
"""

import asyncio
import time
from contextlib import suppress

from runward._backends.batch.follow_up import FollowUp
from runward._backends.batch.settings import settings_of
from runward._batch.successor import statuses_of, with_successor
from runward._controller import starting
from runward._controller.controller import Controller
from runward._controller.detaching import start_controller
from runward._core.chain import awaited_jobs
from runward._core.events import AwaitedRun, AwaitedSeen, StartNotTaken
from runward._model.errors import RunwardError
from runward._model.jobs import Phase
from runward._model.records import ROOT
from runward._model.spec import ClusterSpec, JobSpec, Spec, StartingPoint
from runward._model.states import UNATTENDED, State
from runward._os.threads import in_thread
from runward._store import chains
from runward._store.code.source import copies_of, mirror_of
from runward._store.folder import Folder
from runward._store.intent import Intent
from runward._store.journal.lease import Lease
from runward._store.snapshot import Snapshot
from runward._store.standby import StandbyFolder
from runward.schedulers import SchedulerError
from runward.schedulers._registry import allocations_of

MIN_GAP_S, MAX_GAP_S = 0.2, 5.0
COPY_AGAIN_S = 60.0
"""A checkpoint that could not be copied may be large, so it is not tried at every look."""


class ChainWatcher:
    """Tells a controller how the runs stand that its own waits for."""

    def __init__(self, lease: Lease) -> None:
        self._lease, self._spec = lease, lease.tree.root.spec
        self._cluster = _followed_on(self._spec)
        self._awaited = chains.awaited_by(lease.folder, self._spec)
        self._seen: dict[Folder, Snapshot] = {}
        self._followed: list[str] = []
        self._not_taken: tuple[StartNotTaken, float] | None = None

    async def attend(self, controller: Controller) -> None:
        root, began = self._lease.tree.root, time.monotonic()
        while root.awaits_runs:
            controller.post(ROOT, await in_thread(self._look))
            await controller.handled()
            if self._cluster and not self._lease.holder.yields:  # Else its `Handover` does this.
                await in_thread(self._keep_followed, awaited_jobs(root))
            if root.awaits_runs:
                await asyncio.sleep(min(max(MIN_GAP_S, (time.monotonic() - began) / 60), MAX_GAP_S))

    def close(self) -> None:
        if self._cluster and self._lease.tree.root.is_terminal:
            FollowUp(self._lease.folder, self._spec).cancel()

    def _look(self) -> AwaitedSeen | StartNotTaken:
        if unfinished := tuple(filter(None, map(self._unfinished, self._awaited))):
            self._not_taken = None
            return AwaitedSeen(unfinished)
        self._take_outputs()
        return self._take(start) if (start := self._spec.untaken_start) else AwaitedSeen(())

    def _take(self, start: StartingPoint) -> AwaitedSeen | StartNotTaken:
        """The checkpoint is chosen from the very reading in which its run was FINISHED."""
        if self._not_taken is None or time.monotonic() > self._not_taken[1]:
            path = self._lease.folder.root.parent / start.source
            try:
                root = next(x for x in self._seen if x.root in (path, path.parent))
                source = self._seen[root].of(str(path.relative_to(root.root)))
                return AwaitedSeen((), starting.take(start.asked, source, self._lease.folder))
            except (OSError, RunwardError) as error:
                again_at = time.monotonic() + COPY_AGAIN_S
                self._not_taken = StartNotTaken(start.asked, str(error)), again_at
        return self._not_taken[0]

    def _unfinished(self, folder: Folder) -> AwaitedRun | None:
        try:
            snapshot = self._seen[folder] = self._read(folder)
        except (OSError, RunwardError) as error:
            self._seen.pop(folder, None)
            return AwaitedRun(folder.name, "", cause=str(error))
        if outcome := snapshot.run.final_outcome:
            ended = AwaitedRun(folder.name, snapshot.status, True, outcome.message)
            return None if snapshot.run.state is State.FINISHED else ended
        return AwaitedRun(folder.name, snapshot.status, jobs=self._jobs_of(snapshot))

    def _read(self, folder: Folder) -> Snapshot:
        if folder.mirror:
            from runward._remote.connection import UnreachableError
            from runward._remote.mirroring import refresh

            with suppress(UnreachableError):
                refresh(folder)
        last = self._seen.get(folder)
        snapshot = (
            Snapshot.read(folder) if last is None or last.run.is_terminal else last.refreshed()
        )
        if last is None or last.run.created_at != snapshot.run.created_at:
            chains.leave_mark(folder, by=self._lease.folder)
        return snapshot if snapshot.held else with_successor(snapshot)

    def _jobs_of(self, snapshot: Snapshot) -> tuple[str, ...]:
        """A user's batch job has no controller inside, so it is given one when it needs it."""
        run, cluster = snapshot.run, self._cluster
        runs = [*snapshot.tree.live_allocations.values(), run]
        jobs = [(each.spec, each.open_attempt.job) for each in runs if each.open_attempt]
        ids = [job.id for spec, job in jobs if job and job.id and _is_on(spec, cluster)]
        ids += StandbyFolder(snapshot.folder).marked("follow-up") if cluster else []
        if (
            cluster
            and self._lease.holder.yields
            and (found := statuses_of(cluster, tuple(ids))) is not None
        ):
            ids = [x for x in found if found[x].phase in (Phase.WAITING, Phase.RUNNING)]
        is_alone = snapshot.status == UNATTENDED and not (ids and self._lease.holder.yields)
        if is_alone and isinstance(run.spec, JobSpec) and run.job and not run.spec.cluster.host:
            with suppress(RunwardError, OSError):
                start_controller(Intent(str(snapshot.folder.root), carries_on=True))
        return () if snapshot.folder.mirror else tuple(ids)

    def _keep_followed(self, ids: list[str]) -> None:
        """In case this process is killed. It tries once for each set of jobs."""
        if not {*ids} <= {*self._followed}:
            self._followed = ids
            with suppress(SchedulerError, OSError):
                FollowUp(self._lease.folder, self._spec).renew(ids)

    def _take_outputs(self) -> None:
        """The project was copied before the awaited runs wrote to it."""
        training = self._spec.training
        if not (training and (copies := copies_of(training.origin, self._lease.folder))):
            return
        for folder, snapshot in self._seen.items():
            theirs = snapshot.run.spec.training
            spans = [(each.started_at, each.ended_at or 0.0) for each in snapshot.run.attempts]
            copies.take_outputs(mirror_of(theirs.origin, folder) if theirs else None, spans)


def wake_waiting(folder: Folder) -> None:
    """Give a controller to each run that waits for this one on a cluster, with no process."""
    for waiting in chains.waiting_for(folder):
        with suppress(OSError, RunwardError):
            snapshot = Snapshot.read(waiting)
            if snapshot.run.awaits_runs and not snapshot.held and _followed_on(snapshot.run.spec):
                start_controller(Intent(str(waiting.root), carries_on=True, hands_over=True))


def _followed_on(spec: Spec) -> ClusterSpec | None:
    """The cluster on which a job can wait in this run's place."""
    settings = settings_of(spec)
    if settings and settings.controllers_in_jobs:
        return (
            settings.cluster
            if allocations_of(settings.cluster.scheduler).has_dependencies
            else None
        )
    return None


def _is_on(spec: Spec, cluster: ClusterSpec | None) -> bool:
    if not (cluster and isinstance(spec, JobSpec)):
        return False
    return (spec.cluster.scheduler, spec.cluster.host) == (cluster.scheduler, None)
