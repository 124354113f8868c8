"""The settings of a cluster."""

import datetime
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from runward._core.arguments import amount, filled, lacks, text, texts, whole
from runward._core.errors import UsageError
from runward._core.retry import Backoff
from runward._core.spec import ClusterSpec
from runward._core.units import parse_duration_s

Duration = str | datetime.timedelta

OTHER_WORDS = {
    "partition": "it is called 'queue'",
    "project": "it is called 'account'",
    "time": "it is called 'time_limit'",
    "walltime": "it is called 'time_limit'",
}
_UNEXPANDED = re.compile(r"(?:^|/)(\$\{?[A-Z_]+\}?)(?:/|$)")
_PER_JOB = "it belongs to each job: give it to `runward submit` or Job, or use 'directives'"


@lacks(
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
    """

    scheduler: str
    host: str | None = None
    queue: str | None = None
    account: str | None = None
    time_limit: Duration | None = None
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

    def __post_init__(self) -> None:
        for name in ("queue", "account", "qos", "workdir"):
            if getattr(self, name) is not None:
                filled(name, getattr(self, name))
        if self.workdir and (found := _UNEXPANDED.search(text("workdir", self.workdir))):
            raise UsageError(f"{found[1]} in workdir would not be expanded: write the path out")
        if self.time_limit is not None:
            seconds(self.time_limit)
        texts("setup", self.setup)
        texts("directives", self.directives)
        cluster_spec(self)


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
    """Anything else is read as it prints, so a bare number is refused for having no unit."""
    if isinstance(duration, datetime.timedelta):
        return math.ceil(amount("time_limit", duration.total_seconds()))
    return parse_duration_s(str(duration))
