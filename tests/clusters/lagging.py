"""Shared storage whose hosts each cache what they have seen: FUSE mounts of one folder."""

from pathlib import Path

from clusters.sandbox import Sandbox, require


def mount_command(source: Path, target: Path, lag_s: float) -> str:
    """Opening a file doesn't refresh these caches, so they are harsher than NFS's."""
    require("bindfs")
    caches = ",".join(f"{kind}_timeout={lag_s}" for kind in ("attr", "entry", "negative"))
    return f"bindfs -o {caches} {source} {target} >/dev/null 2>&1"


def lagging_view(sandbox: Sandbox, source: Path, lag_s: float) -> Path:
    """Return another path to `source`, which shows it as another host would."""
    view = sandbox.folder()
    sandbox.admin(mount_command(source, view, lag_s))
    return view
