"""A cgroup for Slurm to put its jobs in, below our own so that our limit still holds."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from support import eventually


@contextmanager
def own_cgroup(controller: str, name: str) -> Iterator[Path | None]:
    """Yields None where there is no writable cgroup v1: Slurm's v2 plugin needs systemd."""
    cgroup = _create(controller, name)
    try:
        yield cgroup
    finally:
        if cgroup:
            eventually(lambda: _remove(cgroup), f"{cgroup} to empty")


def _create(controller: str, name: str) -> Path | None:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, ours = line.split(":", 2)
        if controllers == controller:
            cgroup = Path(f"/sys/fs/cgroup/{controller}{ours}", name)
            with suppress(OSError):
                cgroup.mkdir()
                return cgroup
    return None


def _remove(cgroup: Path) -> bool:
    with suppress(OSError):
        for folder in sorted(cgroup.glob("**/"), reverse=True):
            folder.rmdir()
    return not cgroup.exists()
