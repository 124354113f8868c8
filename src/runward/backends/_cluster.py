"""The settings of a cluster."""

import datetime
import math
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from runward._core.pool.placement import MAX_PROCESSES
from runward._model.errors import UsageError
from runward._model.retry import Backoff
from runward._model.spec import ClusterSpec
from runward._values.arguments import amount, filled, one_of, optional, text, texts, whole
from runward._values.units import parse_duration_s
from runward._values.unsupported import unsupported
from runward.backends._local import Local

Duration = str | datetime.timedelta

OTHER_WORDS = {
    "partition": "it is called 'queue'",
    "project": "it is called 'account'",
    "time": "it is called 'time_limit'",
    "walltime": "it is called 'time_limit'",
}
_UNEXPANDED = re.compile(r"(?:^|/)(\$\{?[A-Z_]+\}?)(?:/|$)")
_PER_JOB = (
    "it belongs to each job: give it to `runward submit`, Job or ScalingConfig, or use 'directives'"
)


@unsupported(
    **OTHER_WORDS,
    **dict.fromkeys(("nodes", "tasks", "cpus", "gpus", "memory"), _PER_JOB),
    user="write it in 'host', as in \"ada@login\"",
    modules="write lines such as \"module load cuda\" in 'setup'",
    port="set it in ~/.ssh/config, or in 'ssh_options'",
)
@dataclass(frozen=True)
class Cluster:
    """A batch scheduler, here or behind SSH. `runward.toml` names clusters with the same keys.

    Args:
        scheduler: "slurm", "sge", "pbs", "lsf", "direct" for none, or a plugin's name.
        host: What you would give to `ssh`. By default the scheduler's commands run here.
        queue: The queue or partition of jobs that name none.
        account: Likewise.
        time_limit: Likewise, such as "90m" or "1-12:00:00".
        qos: Likewise.
        setup: Shell lines that run before every job, such as "module load cuda".
        directives: Further options for every job, in the scheduler's own words.
        workdir: Where jobs' folders go. By default `~/runward_jobs` on a host, else in the run.
        ssh_options: Further arguments for `ssh`, such as `["-p", "2222"]`.
        refusals: Regular expressions for the site's own replies that mean "never".
        queue_full: The same, for those that mean "not now".
        backoff_s: The first wait after a step fails. It doubles with each try.
        backoff_tries: How often a step is tried before the run is PAUSED.
        poll_interval_s: The shortest regular time between two status queries.
        python: For training, the Python on the nodes. By default this one or, with a launcher,
            "python3". It needs runward's dependencies, and this Python's minor version.
        launcher: What comes before that Python, such as "apptainer exec --nv image.sif".
        workers_per_node: At most this many. By default, as many as the queue's nodes hold.
        max_jobs: How many jobs a run may have at once, for trials, tasks, validations or growth.
        validation_jobs: Validate in jobs apart from the training job, and not beside the workers.
        warning_s: How long before a time limit workers are warned: at most a quarter of it.
        interface: The network on which the nodes meet, such as "ib0" or "10.1.0.0/16". By default,
            the one that the first node's host name leads to.
        controllers_in_jobs: Have one of a run's jobs take it over when its controller goes away.
        inputs: With a host, files and folders of the project that are sent although git ignores
            them or they are large.
        snapshot: Run the project's source as it was at the start, whatever is edited later.
        grace_period_s: As for `Local`.
        start_method: As for `Local`.
    """

    scheduler: str
    host: str | None = None
    queue: str | None = None
    account: str | None = None
    time_limit: Duration | None = None
    _: KW_ONLY
    qos: str | None = None
    setup: str | Sequence[str] = ()
    directives: str | Sequence[str] = ()
    workdir: str | None = None
    ssh_options: Sequence[str] = ()
    refusals: str | Sequence[str] = ()
    queue_full: str | Sequence[str] = ()
    backoff_s: float = 5.0
    backoff_tries: int = 6
    poll_interval_s: float = 5.0
    python: str | None = None
    launcher: str | Sequence[str] = ()
    workers_per_node: int | None = None
    max_jobs: int = 4
    validation_jobs: bool = True
    warning_s: float = 120.0
    interface: str | None = None
    controllers_in_jobs: bool = True
    inputs: str | Sequence[str] = ()
    snapshot: bool = True
    grace_period_s: float = 5.0
    start_method: Literal["fork", "spawn"] | None = None

    def __post_init__(self) -> None:
        for name in ("queue", "account", "qos", "workdir", "python", "interface"):
            optional(filled, name, getattr(self, name))
        if self.workdir and (found := _UNEXPANDED.search(text("workdir", self.workdir))):
            raise UsageError(f"{found[1]} in workdir would not be expanded: write the path out")
        if self.time_limit is not None:
            seconds(self.time_limit)
        texts("setup", self.setup)
        texts("directives", self.directives)
        cluster_spec(self)
        texts("launcher", self.launcher)
        optional(whole, "workers_per_node", self.workers_per_node, 1, MAX_PROCESSES)
        whole("max_jobs", self.max_jobs, 1)
        if not 1 <= amount("warning_s", self.warning_s) <= 65_535:  # Slurm's own bounds.
            raise UsageError(f"warning_s must be from 1 to 65535, not {self.warning_s!r}")
        one_of("validation_jobs", self.validation_jobs, True, False)
        one_of("controllers_in_jobs", self.controllers_in_jobs, True, False)
        texts("inputs", self.inputs)
        one_of("snapshot", self.snapshot, True, False)
        Local(grace_period_s=self.grace_period_s, start_method=self.start_method)


def cluster_spec(cluster: Cluster) -> ClusterSpec:
    host = cluster.host
    if host is not None and (text("host", host).startswith("-") or host.split() != [host]):
        raise UsageError(f"host must be a name such as 'ada@login', not {host!r}")
    if isinstance(cluster.ssh_options, str):
        raise UsageError("ssh_options must be a list of arguments, such as ['-p', '2222']")
    first_s = amount("backoff_s", cluster.backoff_s)
    return ClusterSpec(
        scheduler=filled("scheduler", cluster.scheduler),
        backoff=Backoff(first_s, 16 * first_s, whole("backoff_tries", cluster.backoff_tries, 1)),
        poll_interval_s=amount("poll_interval_s", cluster.poll_interval_s),
        host=host,
        ssh_options=texts("ssh_options", cluster.ssh_options),
        refusals=texts("refusals", cluster.refusals),
        queue_full=texts("queue_full", cluster.queue_full),
    )


def seconds(duration: Duration) -> int:
    """Return a time limit in seconds. A bare number is refused, since it has no unit."""
    if isinstance(duration, datetime.timedelta):
        return math.ceil(amount("time_limit", duration.total_seconds()))
    return parse_duration_s(str(duration))
