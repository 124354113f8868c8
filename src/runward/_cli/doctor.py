"""`runward doctor`."""

import os
import sys
import tempfile
from collections.abc import Iterator
from shlex import quote
from typing import TYPE_CHECKING, NamedTuple

import click

from runward._cli import completion
from runward._store import files
from runward._store.folder import storage

if TYPE_CHECKING:
    from runward.backends import Cluster


class _Check(NamedTuple):
    subject: str
    problem: str = ""
    fix: str = ""


@click.command()
@click.argument("cluster", required=False, shell_complete=completion.clusters)
def doctor(cluster: str | None) -> None:
    """Check the connection, the scheduler and the folder of a cluster, or of each named one.

    Exits 1 if something needs fixing.
    """
    from runward._batch.settings import find_cluster
    from runward.backends._named import config_files, named_clusters, where_named

    clusters = {name: find_cluster(name) for name in ([cluster] if cluster else named_clusters())}
    sound = _show(_storage())
    for path in config_files():
        _show(_Check(f"settings in {path}"))
    for name, found in clusters.items():
        click.echo(f"{name}:")
        sound &= all([_show(check) for check in _examine(found)])  # noqa: C419 - show them all
    if not clusters:
        click.echo(f"No cluster is named in {where_named()}.")
        click.echo("To check a scheduler: runward doctor slurm")
    sys.exit(0 if sound else 1)


def _show(check: _Check) -> bool:
    if check.problem:
        click.echo(f"FAILED  {check.subject}: {check.problem}\n        {check.fix}")
    else:
        click.echo(f"ok      {check.subject}")
    return not check.problem


def _storage() -> _Check:
    subject = f"storage in {storage()}"
    try:
        tempfile.TemporaryFile(dir=files.make_folder(storage())).close()
    except OSError as error:
        return _Check(subject, str(error), "Set RUNWARD_STORAGE to a folder that you can write.")
    return _Check(subject)


def _examine(cluster: "Cluster") -> Iterator[_Check]:
    import asyncio
    from collections.abc import Callable

    from runward._batch.runner import scheduler_for
    from runward._batch.ssh import transport_for
    from runward._batch.transport import Reply
    from runward.backends._cluster import cluster_spec
    from runward.jobs._job import jobs_folder
    from runward.schedulers import SchedulerError

    spec = cluster_spec(cluster)
    scheduler, transport = scheduler_for(spec), transport_for(spec)

    def check(subject: str, command: str, fix: str, judge: Callable[[Reply], object]) -> _Check:
        try:
            judge(asyncio.run(transport.run(command)))
        except (SchedulerError, OSError) as error:
            return _Check(subject, str(error), fix)
        return _Check(subject)

    if cluster.host:
        transport.log_in()
        fix = f"Make `ssh {cluster.host}` work: its entry in ~/.ssh/config, your key, its host key."
        yield (connection := check(f"connection to {cluster.host}", "true", fix, Reply.check))
        if connection.problem:
            return
    where = f"`ssh {cluster.host} COMMAND`" if cluster.host else "this shell (or set `host`)"
    yield check(
        f"scheduler {cluster.scheduler}",
        scheduler.probe_command(),
        f"Its commands must be on the PATH of {where}. If they are, it may be down.",
        lambda reply: scheduler.parse_probe_output(*reply),
    )
    yield check("bash and tar", "/bin/bash -c 'tar --version'", "Jobs need both.", Reply.check)
    folder = jobs_folder(cluster) or str(storage())
    probe = quote(f"{folder}/.doctor-{os.urandom(4).hex()}")
    yield check(
        f"job folders in {folder}",
        f"mkdir -p {probe} && rmdir {probe}",
        "Set `workdir` to a folder that you can write, and which the nodes share.",
        Reply.check,
    )
