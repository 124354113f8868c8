"""An empty `fit()` of two workers on a warm Ray cluster: the tests' own, of two nodes and a head.

runward and Ray Train take turns on the same cluster. Each turn is a driver that connects, does one
`fit()` that isn't timed, and then times more, from making the trainer until `fit()` returns. Both
place their workers as they do by default, and neither imports torch. The cluster keeps no idle
workers, so both pay for each actor's process.
"""

from bench.cluster import Ray, Unavailable, run_on
from bench.harness import program
from bench.table import Row, Target, compare

WHAT = "Empty 2-worker `fit()` on a warm Ray cluster"


def fits(bench, cluster, api):
    command = program("warm_fit", {"api": api, "fits": bench.size(2, 1)})
    return {"fit_s": run_on(cluster, command, timeout_s=240).values("fit_s")}


def measure(bench):
    try:
        with Ray() as cluster:
            ours = bench.contender("runward", fits, cluster, "runward.train", repeats=2)
            theirs = bench.contender("Ray Train", fits, cluster, "ray.train")
            bench.interleave(ours, theirs)
    except Unavailable as reason:
        yield Row(WHAT, "runward", f"skipped: {reason}")
        return
    target = Target("at most", 1 / 3, relative=True)
    yield from compare(WHAT, "fit_s", "s", [ours], target=target, baseline=theirs)
