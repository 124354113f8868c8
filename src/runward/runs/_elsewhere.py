"""The files of a run on another host, which come when they are asked for."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from runward._model.errors import RunNotFoundError, RunwardError
from runward._model.spec import BackendSpec
from runward._store import files
from runward._store.checkpoints.checkpoint import Checkpoint
from runward._store.checkpoints.inventory import METADATA
from runward._store.folder import Folder
from runward._store.mirror import Site
from runward.runs._reading import say


def see_earlier(folder: Folder, backend: BackendSpec) -> None:
    """Have the mirror show what now has this name on the cluster, if that is another host."""
    if "site" in backend:
        from runward._remote import mirroring

        try:
            mirroring.refresh(folder, msgspec.convert(backend["site"], Site))
        except RunNotFoundError:
            if folder.mirror_now:
                files.remove_tree(folder.root)


def checkpoint_at(folder: Folder, location: str) -> Checkpoint:
    place = folder.locate(location)
    if not (folder.mirror and place.startswith("ssh://")):
        return Checkpoint(place)
    from runward._remote.sites import site_at

    return RemoteCheckpoint(place, site_at(folder))


def file_of(folder: Folder, name: str) -> Path:
    """A file in the run's folder that never changes. A mirror gets it now."""
    if not folder.mirror:
        return folder.path / name
    from runward._remote.pieces import inside
    from runward._remote.sites import site_at

    if not (path := inside(folder.path, name)).exists():
        fetch_from(site_at(folder), folder.locate(name), path)
    return path


def fetch_from(site: Site, url: str, target: Path) -> None:
    from runward._remote.fetching import fetch

    fetch(site, url.removeprefix(f"ssh://{site.name}"), target, say)


class RemoteCheckpoint(Checkpoint):
    """One at `ssh://CLUSTER/PATH`. Given to a run on that cluster, it arrives as a plain one."""

    def __init__(self, path: str, site: Site) -> None:
        super().__init__(path)
        self.site = site

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self.path,)

    def get_metadata(self) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            try:
                fetch_from(self.site, f"{self.path}/{METADATA}", file := Path(folder, METADATA))
            except FileNotFoundError:
                return {}
            return dict(json.loads(file.read_bytes()))

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        raise RunwardError(f"{self.path} is on another host: change it there, or in a copy")

    def _download(self, target: Path) -> None:
        if target.is_dir():  # It may hold other files, and may be in use.
            with tempfile.TemporaryDirectory(dir=target, prefix=".") as folder:
                fetch_from(self.site, self.path, copy := Path(folder, "checkpoint"))
                shutil.copytree(copy, target, dirs_exist_ok=True, copy_function=shutil.move)
        else:
            fetch_from(self.site, self.path, target)
