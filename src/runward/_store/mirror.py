"""What marks a folder as the mirror of a run on another host.

A mirror has that run's journal, metrics and logs, so that every reader works on it unchanged. It is
named CLUSTER:NAME, is never held by a controller, and can be deleted at any time.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from runward._model.data import Data
from runward._model.jobs import Submission
from runward._model.spec import RootSpec

RECORD = "mirror.json"


class Site(Data, frozen=True):
    """How to start runward on a cluster's login node."""

    name: str
    host: str
    ssh_options: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    python: str = "python3"
    workdir: str | None = None
    inputs: tuple[str, ...] = ()


class Mirror(Data, frozen=True):
    """Where the run is, and what only its own host could tell of it when it was last seen."""

    site: Site
    path: str
    identity: str
    """Tells the run from any other that has had its name."""
    seen_at: float = 0.0
    held: bool = False
    successor: Submission | None = None


def read_mirror(root: Path) -> Mirror | None:
    """It names commands to run, so another user's gives nothing to connect to."""
    if ":" not in root.name:
        return None
    with suppress(OSError, msgspec.DecodeError), open(root / RECORD, "rb") as file:
        mirror = msgspec.json.decode(file.read(), type=Mirror)
        is_own = os.fstat(file.fileno()).st_uid == os.geteuid()
        return (
            mirror if is_own else msgspec.structs.replace(mirror, site=Site(mirror.site.name, ""))
        )
    return None


def site_of(spec: RootSpec | None) -> Site | None:
    """The host on which a spec is to be started. It takes this setting out as it arrives there."""
    site = spec.training.backend.get("site") if spec and spec.training else None
    return msgspec.convert(site, Site) if site else None
