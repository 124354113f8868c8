"""Turning what workers need, and what the user's directives say, into the job to submit."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from runward._backends.base import AllocationError, NodeRequest
from runward._backends.batch.script import job_for
from runward._backends.batch.settings import BatchSettings
from runward._batch import wrapper
from runward._batch.runner import scheduler_for
from runward._core.pool.placement import Node, lay_out
from runward._core.pool.policy import PoolPolicy
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.jobs import Submission
from runward._model.reasons import Why
from runward._model.spec import JobSpec, TrainSpec
from runward._protocol.mailbox import FORMAT, AllocationConfig
from runward._store.folder import Folder
from runward.schedulers import Request
from runward.schedulers._allocations import ListedNode
from runward.schedulers._registry import allocations_of


def stated_in(settings: BatchSettings) -> Request:
    scheduler = scheduler_for(settings.cluster)
    given: dict[str, Any] = dict(settings.settings)
    return scheduler.read_request(
        scheduler.header(Request(**given, directives=settings.directives))
    )


def plan_job(
    settings: BatchSettings,
    training: TrainSpec,
    policy: PoolPolicy,
    request: NodeRequest,
    folder: Folder,
    cluster: Sequence[ListedNode],
) -> tuple[JobSpec, AllocationConfig]:
    """`cluster` has the queue's nodes, if they are known. Bad directives raise `UsageError`."""
    allocations, stated = allocations_of(settings.cluster.scheduler), stated_in(settings)
    wishes, need, kinds = allocations.wishes(stated), request.need, [each.size for each in cluster]
    if need.cpus is None:
        need = replace(need, cpus=stated.cpus or (wishes.cpus_per_gpu or 0) * need.gpus or None)
    nodes = lay_out(need, request.count, kinds, settings.workers_per_node)
    if len(nodes) > 1 and not allocations.spans_nodes:
        reason = Why.ONE_NODE_ONLY(scheduler=settings.cluster.scheduler, nodes=len(nodes))
        raise AllocationError(Fault(Kind.REFUSED, Exit.INVALID_RESOURCES, reason))
    node = nodes[0]
    if policy.colocates_validations:
        node = _with_validations(node, training, kinds)
    others = [each for each in cluster if each.name not in request.exclude]
    if request.exclude and cluster and sum(x.size.covers(node) for x in others) < len(nodes):
        raise AllocationError(Fault(Kind.REFUSED, Exit.INVALID_RESOURCES, Why.NO_OTHER_NODE()))
    able = {each.name for each in others if each.is_up and each.size.covers(node)}
    limit_s = stated.time_limit_s
    warning_s = wishes.warning_s or max(1.0, min(settings.warning_s, (limit_s or math.inf) / 4))
    config = AllocationConfig(
        FORMAT,
        str(folder.root),
        settings.cluster.scheduler,
        request.need,
        len(nodes),
        node,
        request.is_dedicated,
        warning_s,
        warn_after_s=limit_s - warning_s if limit_s and not allocations.warns else None,
        warning_signal=wishes.warning_signal,
        interface=settings.interface,
        cluster_size=len(able),
    )
    leaves_cpus = allocations.defaults_cpus_per_gpu and need.cpus is None and need.gpus > 0
    spec = job_for(settings, folder, config, training, leaves_cpus=leaves_cpus)
    avoid = request.avoid if len(able - {*request.avoid}) >= len(nodes) else ()
    spec = replace(spec, avoid=tuple(sorted({*avoid, *(request.exclude if cluster else ())})))
    wrapper.write(scheduler_for(settings.cluster), spec, Submission(attempt=1, token="TOKEN"))
    return spec, config


def _with_validations(node: Node, training: TrainSpec, kinds: Sequence[Node]) -> Node:
    """Add memory for a validation beside the workers, if the queue's nodes have it."""
    extra_mb = training.validation.resources.memory_mb if training.validation else None
    if not (node.memory_mb and extra_mb):
        return node
    larger = replace(node, memory_mb=node.memory_mb + extra_mb)
    return larger if not kinds or any(each.covers(larger) for each in kinds) else node
