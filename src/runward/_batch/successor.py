"""Finding the batch job that will take over a run which no controller holds for now."""

import time
from contextlib import suppress
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from runward._model.jobs import JobStatus, Phase, Submission
from runward._model.spec import ClusterSpec, JobSpec
from runward._store.snapshot import Snapshot
from runward._store.standby import StandbyFolder

ASK_AGAIN_S = 10.0


def with_successor(snapshot: Snapshot) -> Snapshot:
    """Only the scheduler can say that such a job is still in its queue, so it is asked."""
    if snapshot.held or snapshot.tree.root.is_terminal or snapshot.folder.mirror:
        return snapshot
    specs = {name: run.spec for name, run in snapshot.tree.allocations.items()}
    able = {name: x for name, x in specs.items() if isinstance(x, JobSpec) and x.epilogue}
    if (cluster := next((x.cluster for x in able.values()), _awaited_on(snapshot))) is None:
        return snapshot
    standby, live = StandbyFolder(snapshot.folder), snapshot.tree.live_allocations
    names = [name for name in live if name in able and name not in standby.marked("failed")]
    jobs = {job.id: job for name in names if (job := live[name].job) and job.id}
    jobs |= {id_: Submission(0, "", id=id_) for id_ in standby.marked("follow-up")}
    statuses = statuses_of(cluster, tuple(jobs))
    if statuses is None:  # An outage says nothing of them.
        return snapshot.awaiting(next(iter(jobs.values())))
    for phase in (Phase.RUNNING, Phase.WAITING):
        for id_, status in statuses.items():
            if status.phase is phase:
                job = replace(jobs[id_], phase=phase, reason=status.reason, nodes=status.nodes)
                return snapshot.awaiting(job)
    now = snapshot.refreshed()  # The job may have left because its controller has got further.
    return snapshot if now.journal is snapshot.journal else with_successor(now)


def statuses_of(cluster: ClusterSpec, ids: tuple[str, ...]) -> dict[str, JobStatus] | None:
    """None in an outage. The same question is put to the scheduler only so often."""
    return _statuses(cluster, ids, time.monotonic() // ASK_AGAIN_S) if ids else {}


def _awaited_on(snapshot: Snapshot) -> ClusterSpec | None:
    """A run that comes after others may have a follow-up job before it has any other."""
    spec = snapshot.tree.root.spec
    if isinstance(spec, JobSpec):
        return spec.cluster if spec.follow_up else None
    stored = spec.training.backend.get("cluster") if spec.training and spec.awaits else None
    return msgspec.convert(stored, ClusterSpec) if stored else None


@lru_cache(64)
def _statuses(cluster: ClusterSpec, ids: tuple[str, ...], _: float) -> dict[str, JobStatus] | None:
    """Empty on a machine that lacks the scheduler's commands."""
    from runward._batch.runner import scheduler_for  # Few runs are in this state.
    from runward._batch.transport import run_now
    from runward.schedulers import SchedulerError

    scheduler = scheduler_for(cluster)
    with suppress(SchedulerError):
        reply = run_now(scheduler.status_command(ids), timeout_s=20)
        if reply.says("command not found"):
            return {}
        return scheduler.parse_status_output(*reply, job_ids=ids)
    return None
