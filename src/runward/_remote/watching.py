"""A mirror, kept up to date through lost connections."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from runward._protocol import remote as p
from runward._remote import mirroring
from runward._remote.connection import UnreachableError, connection_to
from runward._remote.sites import name_there, site_at
from runward._store.folder import Folder

MIN_GAP_S, MAX_GAP_S, MAX_RETRY_GAP_S = 0.3, 5.0, 30.0


def updates(
    folder: Folder, tell: Callable[[str], None], *, is_whole: bool, timeout_s: float = math.inf
) -> Iterator[bool]:
    """Yields True after each update, and False after a failure that may pass."""
    site, began, failures = site_at(folder), time.monotonic(), 0
    while True:
        started = time.monotonic()
        try:
            mirroring.refresh(folder, site, is_whole=is_whole)
        except UnreachableError as error:
            if not failures:
                seen = folder.mirror_now
                at = time.strftime("%H:%M:%S", time.localtime(seen.seen_at if seen else 0))
                tell(f"{error}. The run is not affected. This is as of {at}; trying again")
            failures += 1
        else:
            if failures:
                tell(f"connected to {site.name} again")
            failures = 0
        yield not failures
        if (left_s := began + timeout_s - (now := time.monotonic())) <= 0:
            return
        gap_s = min(max(MIN_GAP_S, 2 * (now - started), (now - began) / 200), MAX_GAP_S)
        time.sleep(min(min(1.5**failures, MAX_RETRY_GAP_S) if failures else gap_s, left_s))
        failures = min(failures, 100)


def steer(folder: Folder, verb: p.Verb, kind: Any, size: int = 0) -> Any:
    """Have the run's own host do it, and then mirror the effect. The answer is of this `kind`."""
    site = site_at(folder)
    answer = connection_to(site).call(p.Steer(name_there(site, folder), verb, size), kind)
    mirroring.refresh(folder, site)
    return answer
