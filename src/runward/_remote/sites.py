"""Clusters that have a host, and the names of the runs on them."""

import re
from pathlib import Path

from runward._batch.settings import lines_of, setup_lines
from runward._model.errors import UsageError
from runward._store import files
from runward._store.folder import Folder
from runward._store.mirror import Site
from runward._values.arguments import closest
from runward.backends import Cluster
from runward.backends._named import named_clusters, where_named


def site_for(cluster: Cluster, name: str | None = None) -> Site:
    """A cluster that runward.toml doesn't name is called after its host."""
    assert cluster.host is not None
    place = cluster.host, cluster.workdir
    named = {} if name else named_clusters()
    alike = [key for key, each in named.items() if (each.host, each.workdir) == place]
    name = name or next((key for key in alike if named[key].queue == cluster.queue), None)
    return Site(
        name or next(iter(alike), re.sub(r"[/:]", "_", cluster.host)),
        cluster.host,
        tuple(cluster.ssh_options),
        setup_lines(cluster.setup),
        # A launcher's Python is inside a container, where the scheduler's commands are not.
        cluster.python if cluster.python and not cluster.launcher else "python3",
        cluster.workdir,
        lines_of("inputs", cluster.inputs),
    )


def named_sites() -> dict[str, Site]:
    return {name: site_for(each, name) for name, each in named_clusters().items() if each.host}


def find_site(name: str) -> Site:
    if name not in (sites := named_sites()):
        hint = f"; did you mean {close!r}?" if (close := closest(name, list(sites))) else ""
        raise UsageError(f"{name!r} is no cluster with a host in {where_named()}{hint}")
    return sites[name]


def site_known_as(name: str, home: Path) -> Site:
    """A cluster that runward.toml doesn't name is known from the mirrors of its runs."""
    found = (Folder(home / x) for x in files.names_in(home) if x.startswith(f"{name}:"))
    sites = [x.mirror.site for x in found if x.mirror]
    return sites[0] if sites and name not in named_sites() else find_site(name)


def site_at(folder: Folder) -> Site:
    """The host of a mirror. What runward.toml says now wins over what it said at the launch."""
    assert folder.mirror is not None
    return named_sites().get(folder.mirror.site.name, folder.mirror.site)


def mirror_of(site: Site, name: str, home: Path) -> Folder:
    return Folder(home / f"{site.name}:{name}")


def name_there(site: Site, folder: Folder) -> str:
    return folder.name.removeprefix(f"{site.name}:")
