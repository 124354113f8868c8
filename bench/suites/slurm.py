"""Batch jobs on a real two-node Slurm, which the tests' fixture starts on loopback. It needs root.

A refusal is the whole of `runward submit` with a partition that doesn't exist. A trivial job runs
`true`, and is timed from the start of a process to its exit. Its baseline is Slurm's own time: from
`sbatch` until `squeue`, asked every 20 ms, no longer lists the job. Slurm starts jobs on the tick
of a second, so each try waits a random part of one first.

Status queries are all calls of `squeue`, `sacct` and `scontrol`, from the first submit to the last
end. 200 trivial jobs are run at once, each with its own controller. The baseline is one job that
lasts as long as they all took.
"""

import json
import random
import sys
import time

from bench.cluster import Slurm, Unavailable
from bench.harness import PROGRAMS
from bench.program import Failed
from bench.table import Row, Target, compare

SUBMIT = (sys.executable, "-m", "runward", "submit", "--on", "slurm")
SLURM_ITSELF = """
id=$(sbatch --parsable --wrap true)
while [ -n "$(squeue --noheader --jobs "$id")" ]; do sleep 0.02; done
"""


def measure(bench):
    try:
        with Slurm() as cluster:
            yield from latency(bench, cluster)
            yield from queries(bench, cluster)
    except Unavailable as reason:
        yield Row("Batch jobs", "runward", f"skipped: {reason}")


def timed(bench, cluster, *argv, expected=0):
    """A program may print figures of its own, as JSON."""
    time.sleep(random.random())
    started = time.perf_counter()
    done = cluster.run(*argv, cwd=cluster.folder(), timeout_s=600)
    wall_s = time.perf_counter() - started
    if done.returncode != expected:
        raise Failed(f"exit {done.returncode}: {done.stderr[-200:]}")
    return {"wall_s": wall_s} | json.loads(done.stdout or "{}")


def refused(bench, cluster):
    return timed(bench, cluster, *SUBMIT, "--queue", "typo", "--", "true", expected=1)


def latency(bench, cluster):
    refusal = bench.contender("runward", refused, cluster, repeats=7)
    ours = bench.contender("runward", timed, cluster, *SUBMIT, "--", "true", repeats=15)
    own = bench.contender("Slurm itself", timed, cluster, "sh", "-c", SLURM_ITSELF, repeats=15)
    submitit = (sys.executable, PROGRAMS / "submitit_job.py")
    peer = bench.contender("submitit", timed, cluster, *submitit, repeats=7, peer=True)
    bench.interleave(refusal, ours, own, peer)
    yield from compare("A refusal", "wall_s", "s", [refusal], target=Target("under", 2))
    target = Target("at most", 1, above_baseline=True)
    yield from compare(
        "A trivial job", "wall_s", "s", [ours], target=target, baseline=own, peers=[peer]
    )


def queries(bench, cluster):
    program, count = (sys.executable, PROGRAMS / "many_jobs.py"), bench.size(200, 10)
    many = bench.contender(f"{count} jobs", timed, cluster, *program, str(count), "0")
    bench.interleave(many)
    span_s = max(many.samples["span_s"], default=0)
    one = bench.contender("1 job", timed, cluster, *program, "1", f"{span_s:.1f}")
    bench.interleave(one)
    target = Target("at most", 1, relative=True)
    title = f"Status queries in {span_s:.0f} s"
    yield from compare(title, "queries", "calls", [many], target=target, baseline=one)
