"""Telling the kernel's out-of-memory killer from any other SIGKILL, by our cgroup's count."""

from contextlib import suppress
from functools import cache
from pathlib import Path


def oom_kills() -> int:
    """How many processes of this cgroup it has killed. Zero where the kernel doesn't say."""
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
            mount, name = Path("/sys/fs/cgroup/memory"), "memory.oom_control"
        elif not controllers:
            mount, name = Path("/sys/fs/cgroup"), "memory.events"
        else:
            continue
        # A container sees only its own part of the tree, and a leaf may have no controller.
        own = Path(group.lstrip("/"))
        for candidate in (own, *own.parents):
            if (mount / candidate / name).exists():
                return mount / candidate / name
    return None
