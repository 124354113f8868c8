"""Sweeps of unchanged programs.

A verdict is timed inside the script, from its `print` of a score that meets the sweep's `stop`
until its SIGTERM handler runs.

A Hydra multirun of short jobs that import torch is timed whole, on a real two-node Slurm, which
needs root. Each job asks for one core. The submitit launcher has its defaults but for memory and
time, and so makes one job array.
"""

import sys
import time

from bench.cluster import Slurm, Unavailable, run_on
from bench.harness import PROGRAMS, Command, noted, program
from bench.program import Failed
from bench.table import Row, Target, compare

OURS = ("hydra/launcher=runward", "hydra.launcher.backend=slurm", "hydra.launcher.time=30m")
SUBMITIT = (
    *("hydra/launcher=submitit_slurm", "hydra.launcher.timeout_min=30"),
    *("hydra.launcher.cpus_per_task=1", "hydra.launcher.mem_gb=null"),
)


def multirun(bench, cluster, launcher, count):
    def jobs():
        return len(cluster.admin("sacct --allusers --allocations --noheader -o JobID").split())

    argv = [sys.executable, PROGRAMS / "hydra_app.py", "-m", *launcher, f"+x=range({count})"]
    before, started = jobs(), time.perf_counter()
    notes = run_on(cluster, Command(argv), timeout_s=1800)
    wall_s = time.perf_counter() - started
    if sorted(notes.values("job")) != list(range(count)):
        raise Failed("not every job ran once")
    return {"wall_s": wall_s, "jobs": jobs() - before}


def measure(bench):
    printing = program("printing", {"trials": bench.size(20, 3)})
    bench.interleave(ours := bench.contender("runward", noted, printing, "verdict_s"))
    target = Target("under", 0.2)
    yield from compare(
        "From a printed metric to the verdict", "verdict_s", "s", [ours], target=target
    )

    count = bench.size(200, 8)
    what = f"{count} Hydra jobs on Slurm"
    try:
        with Slurm() as cluster:
            ours = bench.contender("runward", multirun, cluster, OURS, count, repeats=3)
            peer = bench.contender("hydra-submitit-launcher", multirun, cluster, SUBMITIT, count)
            bench.interleave(ours, peer)
    except Unavailable as reason:
        yield Row(what, "runward", f"skipped: {reason}")
        return
    target = Target("at most", 0.1, relative=True)
    yield from compare(what, "wall_s", "s", [ours], target=target, baseline=peer)
    yield from compare("Their batch jobs", "jobs", "jobs", [ours], target=Target("at most", 4))
