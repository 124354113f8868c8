"""The map under attack: `python -m chaos.tasks SITE NAME`.

Each call logs its item, and gives a value that no other call would. A few tasks are bad until the
file `mended` is there.
"""

import fcntl
import os
import signal
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path

from runward import backends
from runward.jobs import Map, MapFailedError

ITEMS, TASK_S, TIMEOUT_S = 6000, 0.02, 10.0
BAD = {300: "raises", 301: "raises", 900: "exits", 1500: "kills", 2100: "hangs", 5999: "kills"}
BACKENDS = {
    "local": "local",
    "slurm": backends.Cluster(  # The driver is the one to resume.
        "slurm",
        max_jobs=2,
        poll_interval_s=0.5,
        backoff_s=0.2,
        grace_period_s=1,
        controllers_in_jobs=False,
    ),
}


def task(scratch, item):
    with (scratch / "begun").open("a") as begun:
        print(item, file=begun)
    match None if (scratch / "mended").exists() else BAD.get(item):
        case "raises":
            raise ValueError(item)
        case "exits":
            os._exit(3)
        case "kills":
            os.kill(os.getppid(), signal.SIGKILL)
            os._exit(3)
        case "hangs":
            time.sleep(100 * TIMEOUT_S)
    with (scratch / "locks").open("a") as locks:
        try:
            fcntl.lockf(locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, item)
        except OSError:
            (scratch / f"twice-{item}").touch()
        time.sleep(TASK_S)
    return item, uuid.uuid4().hex


if __name__ == "__main__":
    site, name = sys.argv[1:]
    with suppress(MapFailedError):
        Map(
            partial(task, Path(tempfile.gettempdir())),
            range(ITEMS),
            name=name,
            backend=BACKENDS[site],
            cpus=0.5 if site == "local" else 4,
            timeout=TIMEOUT_S,
            max_workers=4,
        ).run()
