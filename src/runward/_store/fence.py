"""Fences: files whose removal takes away a process's right to write to a run.

The holder makes its write and then checks its fence. A successor removes the fence and then reads.
Both reach the file server, so either the holder stops before it acts, or its write is seen.
"""

from pathlib import Path

from runward._store import caches


def stands(fence: Path | str) -> bool:
    for _ in range(2):
        try:
            caches.fetch_attributes(fence)
        except FileNotFoundError:
            caches.revalidate(fence)  # This host may not yet have heard of the fence's folder.
        else:
            return True
    return False


def remove(fence: Path) -> None:
    caches.revalidate(fence)
    fence.unlink(missing_ok=True)
