"""`runward doctor`."""

import os
import sys
from collections.abc import Callable
from shlex import quote
from typing import TYPE_CHECKING

import click

from runward._cli import completion
from runward._model.errors import RunwardError, UsageError
from runward._store.folder import storage
from runward._store.trying import try_storage

if TYPE_CHECKING:
    from runward.backends import Cluster


@click.command()
@click.argument("cluster", required=False, shell_complete=completion.clusters)
@click.option(
    "--install", is_flag=True, help="Install runward's dependencies on the cluster's host."
)
def doctor(cluster: str | None, install: bool) -> None:
    """Check the connection, the scheduler and the folder of a cluster, or of each named one.

    On a host, it also checks what training and sweeps need, partly in a small job.
    Exits 1 if something needs fixing.
    """
    from runward._batch.settings import find_cluster
    from runward.backends._named import config_files, named_clusters, where_named

    clusters = {name: find_cluster(name) for name in ([cluster] if cluster else named_clusters())}
    if install:
        _install(cluster)
    is_sound = _check(
        f"storage in {storage()}",
        lambda: try_storage(storage()),
        "Set RUNWARD_STORAGE to a folder that you can write.",
    )
    for path in config_files():
        click.echo(f"ok      settings in {path}")
    for name, found in clusters.items():
        click.echo(f"{name}:")
        is_sound &= _check_cluster(found) and (not found.host or _check_for_training(found))
    if not clusters:
        click.echo(f"No cluster is named in {where_named()}.")
        click.echo("To check a scheduler: runward doctor slurm")
    sys.exit(0 if is_sound else 1)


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


def _check_for_training(cluster: "Cluster") -> bool:
    from runward._protocol.remote import Check, Finding
    from runward._remote.connection import connection_to
    from runward._remote.imports import installed_imports
    from runward._remote.sites import site_for
    from runward._store.code.pickles import python_version
    from runward.train._backends import backend_spec

    request = Check(backend_spec(cluster), installed_imports(os.getcwd()), python_version())
    try:
        findings = connection_to(site_for(cluster)).call(request, list[Finding])
    except RunwardError as error:
        findings = [Finding("FAILED", f"Python, which only `submit` can do without: {error}")]
    for finding in findings:
        click.echo(f"{finding.verdict:8}{finding.text}".replace("\n", "\n" + " " * 8))
    return all(finding.verdict != "FAILED" for finding in findings)


def _install(name: str | None) -> None:
    from runward._remote import library
    from runward._remote.connection import connection_to
    from runward._remote.sites import find_site

    if name is None:
        raise UsageError("--install needs the cluster's name")
    site = find_site(name)
    reply = connection_to(site).run(library.pip_command(site))
    click.echo(reply.stderr.rstrip())
    if reply.returncode:
        raise RunwardError(f"pip has failed on {site.host}")
