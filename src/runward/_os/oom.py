"""Telling the kernel's out-of-memory killer from any other SIGKILL, by our cgroup's count."""

from contextlib import suppress
from functools import cache
from pathlib import Path


def oom_kills() -> int:
    """Count this cgroup's out-of-memory kills. The count is 0 where the kernel doesn't say."""
    with suppress(OSError):
        if counter := _counter():
            fields = dict(line.split() for line in counter.read_text().splitlines())
            return int(fields.get("oom_kill", 0))
    return 0


@cache
def _counter() -> Path | None:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if "memory" in controllers.split(","):
            kind, name = "cgroup", "memory.oom_control"
        elif not controllers:
            kind, name = "cgroup2", "memory.events"
        else:
            continue
        # A container sees only its own part of the tree, and a leaf may have no controller.
        own, mounts = Path(group.lstrip("/")), _mounts(kind)
        for candidate in (own, *own.parents):
            for mount in mounts:
                if (mount / candidate / name).exists():
                    return mount / candidate / name
    return None


def _mounts(kind: str) -> list[Path]:
    """Slurm can be told to mount cgroups in a place of its own."""
    table = Path("/proc/self/mounts").read_text(errors="replace")
    return [Path(row[1]) for row in map(str.split, table.splitlines()) if row[2:3] == [kind]]
