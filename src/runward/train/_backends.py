"""From the user's choice of a backend to its spec, and to the place from which workers start."""

import importlib.util
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from runward._backends.batch.settings import BatchSettings
from runward._backends.registry import backend_class, installed
from runward._model.errors import UsageError
from runward._model.spec import BackendSpec, Origin
from runward._store.code.pickles import python_version
from runward._store.code.selection import editable_packages, project_paths
from runward._store.code.source import Source
from runward._store.folder import Folder, StrPath, folder_for
from runward._values.arguments import texts
from runward._values.configs import texts_in
from runward._values.words import needs_extra
from runward.backends import Cluster, Local, Ray, _default

Backend = Local | Cluster | Ray


def find_backend(backend: Backend | str | None) -> Backend:
    if backend is None:
        return _default.chosen or Local()
    if backend == "local":
        return _default.chosen if isinstance(_default.chosen, Local) else Local()
    if backend == "ray":
        return Ray()
    if isinstance(backend, Local | Ray):
        return backend
    from runward._batch.settings import find_cluster

    try:
        return find_cluster(backend)
    except UsageError:
        if isinstance(backend, str) and installed(backend):
            return Installed(name=backend)
        raise


@dataclass(frozen=True, kw_only=True)
class Installed(Local):
    """A backend that another package has registered. It has the settings that all backends have."""

    name: str


def runs_here(spec: BackendSpec) -> bool:
    return backend_class(spec["type"]).is_local


def backend_spec(backend: Backend) -> BackendSpec:
    workers = {
        "grace_period_s": float(backend.grace_period_s),
        "start_method": backend.start_method,
    }
    if isinstance(backend, Installed):
        return {"type": backend.name, **workers}
    if isinstance(backend, _default.Sized):
        return {"type": "local", **workers, "cpus": backend.cpus, "gpus": backend.gpus}
    if isinstance(backend, Local):
        return {"type": "local", **workers}
    per_node = backend.workers_per_node and int(backend.workers_per_node)
    if isinstance(backend, Ray):
        if importlib.util.find_spec("ray") is None:
            raise UsageError(needs_extra("the backend 'ray'", "ray"))
        return {"type": "ray", **workers, "address": backend.address, "workers_per_node": per_node}
    from runward._batch.settings import defaults, lines_of, setup_lines, stated, with_inherited
    from runward.backends._cluster import cluster_spec

    directives = lines_of("directives", backend.directives)
    given = defaults(backend, stated(backend, None, directives))
    # On a host, "~" is for that host to expand.
    expand: Callable[[str], str] = str if backend.host else os.path.expanduser
    launcher = tuple(map(expand, _words(backend.launcher)))
    default_python = "python3" if launcher or backend.host else sys.executable
    settings = BatchSettings(
        cluster=cluster_spec(backend),
        python=expand(backend.python or default_python),
        max_jobs=int(backend.max_jobs),
        warning_s=float(backend.warning_s),
        settings=given,
        directives=with_inherited(backend, given, directives),
        setup=setup_lines(backend.setup),
        launcher=launcher,
        workers_per_node=per_node,
        validation_jobs=bool(backend.validation_jobs),
        interface=backend.interface,
        controllers_in_jobs=bool(backend.controllers_in_jobs),
    )
    stored: BackendSpec = msgspec.json.decode(msgspec.json.encode(settings))
    if backend.host:
        from runward._remote.sites import site_for

        stored["site"] = msgspec.to_builtins(site_for(backend))
    return stored | workers


def run_folder(
    name: str | None, storage_path: StrPath | None, stem: str, backend: Backend | str | None
) -> Folder:
    """The folder of a run that is about to start. For one on another host, that is its mirror."""
    cluster = find_backend(backend)
    if not (isinstance(cluster, Cluster) and cluster.host):
        return folder_for(name, storage_path, stem)
    from runward._remote.sites import mirror_of, site_for

    site = site_for(cluster)
    here = folder_for(name and name.removeprefix(f"{site.name}:"), storage_path, stem)
    return mirror_of(site, here.name, here.root.parent)


def _words(launcher: str | Sequence[str]) -> tuple[str, ...]:
    try:
        words = shlex.split(launcher) if isinstance(launcher, str) else texts("launcher", launcher)
    except ValueError as error:
        raise UsageError(f"launcher can't be split into words: {error}") from None
    return tuple(words)


def origin_of(
    sys_path: Sequence[str],
    *,
    portable: bool,
    snapshot: bool,
    arguments: Iterable[object] = (),
    is_sent: bool = False,
) -> tuple[Origin, list[Source]]:
    """The files that `arguments` name, at any depth, are in the snapshot wherever they are.

    A project that `is_sent` to another host takes along its editable packages.
    """
    paths = [os.path.abspath(entry) for entry in sys_path]
    paths = project_paths(paths) if portable else paths
    paths += list(map(os.path.dirname, editable_packages())) if is_sent else []
    origin = Origin(os.getcwd(), tuple(paths), sys.executable, python_version(), portable)
    if not snapshot:
        return origin, []
    source = Source(origin, dict.fromkeys(texts_in(arguments)))
    return replace(origin, source=source.name), [source]
