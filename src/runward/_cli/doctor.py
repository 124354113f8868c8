"""`runward doctor`."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING

import click

from runward._cli import completion
from runward._model.errors import RunwardError
from runward._store import caches, files
from runward._store.folder import storage

if TYPE_CHECKING:
    from runward.backends import Cluster


@click.command()
@click.argument("cluster", required=False, shell_complete=completion.clusters)
def doctor(cluster: str | None) -> None:
    """Check the connection, the scheduler and the folder of a cluster, or of each named one.

    Exits 1 if something needs fixing.
    """
    from runward._batch.settings import find_cluster
    from runward.backends._named import config_files, named_clusters, where_named

    clusters = {name: find_cluster(name) for name in ([cluster] if cluster else named_clusters())}
    is_sound = _check(
        f"storage in {storage()}",
        _try_storage,
        "Set RUNWARD_STORAGE to a folder that you can write.",
    )
    for path in config_files():
        click.echo(f"ok      settings in {path}")
    for name, found in clusters.items():
        click.echo(f"{name}:")
        is_sound &= _check_cluster(found)
    if not clusters:
        click.echo(f"No cluster is named in {where_named()}.")
        click.echo("To check a scheduler: runward doctor slurm")
    sys.exit(0 if is_sound else 1)


def _try_storage() -> None:
    """Do what a run does to take its lease and to commit."""
    with tempfile.TemporaryDirectory(dir=files.make_folder(storage()), prefix=".doctor-") as name:
        staged = files.make_folder(Path(name, "staged"))
        files.write_new(staged / "draft", [b"\n"])
        files.publish(staged / "draft", staged / "file")
        caches.fetch_attributes(staged / "file")
        files.sync(staged.rename(Path(name, "committed")))


def _check(subject: str, action: Callable[[], object], fix: str) -> bool:
    """Try an action, print how it went, and return whether it succeeded."""
    try:
        action()
    except (RunwardError, OSError) as error:
        click.echo(f"FAILED  {subject}: {error}\n        {fix}")
        return False
    click.echo(f"ok      {subject}")
    return True


def _check_cluster(cluster: "Cluster") -> bool:
    import asyncio

    from runward._batch.runner import scheduler_for
    from runward._batch.ssh import transport_for
    from runward.backends._cluster import cluster_spec
    from runward.jobs._job import jobs_folder

    spec = cluster_spec(cluster)
    scheduler, transport = scheduler_for(spec), transport_for(spec)

    def check(subject: str, command: str, fix: str) -> bool:
        return _check(subject, lambda: asyncio.run(transport.run(command)).check(), fix)

    if cluster.host:
        transport.log_in()
        fix = f"Make `ssh {cluster.host}` work: its entry in ~/.ssh/config, your key, its host key."
        if not check(f"connection to {cluster.host}", "true", fix):
            return False
    where = f"`ssh {cluster.host} COMMAND`" if cluster.host else "this shell (or set `host`)"
    answers = _check(
        f"scheduler {cluster.scheduler}",
        lambda: scheduler.parse_probe_output(
            *asyncio.run(transport.run(scheduler.probe_command()))
        ),
        f"Its commands must be on the PATH of {where}. If they are, it may be down.",
    )
    has_tools = check("bash and tar", "/bin/bash -c 'tar --version'", "Jobs need both.")
    folder = jobs_folder(cluster) or str(storage())
    probe = quote(f"{folder}/.doctor-{os.urandom(4).hex()}")
    fix = "Set `workdir` to a folder that you can write, and which the nodes share."
    is_writable = check(f"job folders in {folder}", f"mkdir -p {probe} && rmdir {probe}", fix)
    return answers and has_tools and is_writable
