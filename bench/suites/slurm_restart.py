"""Recovery from the SIGKILL of a rank inside a Slurm allocation of two nodes, with a rank on each.

The workload and the clock are those of `restart`: from the kill until both new ranks are in the
user's code and have done an all-reduce over gloo. The rank that is killed is on the second node, so
the news and the new orders cross between the agents. The whole run must take a single job.
"""

from bench.cluster import Slurm, Unavailable, run_on
from bench.harness import runward_train
from bench.program import Failed
from bench.suites.restart import recoveries
from bench.table import Row, Target, compare

WHAT = "From SIGKILL of a rank until gloo is ready again, in a Slurm allocation"


def restarts(bench, cluster, count):
    slurm = {"scheduler": "slurm", "workers_per_node": 1}
    command = runward_train("restart", restarts=count, gloo=True, cluster=slurm)
    figures = recoveries(run_on(cluster, command, timeout_s=240))
    jobs = cluster.admin("squeue --noheader --states=all --format=%D").split()
    if jobs != ["2"] or figures["succeeded"] != count:
        raise Failed(f"{figures['succeeded']} of {count} restarts, in jobs of {jobs} nodes")
    return figures | {"slowest_s": max(figures["restart_s"])}


def measure(bench):
    count = bench.size(20, 3)
    try:
        with Slurm(accounting=False) as cluster:
            ours = bench.contender("`TorchTrainer`", restarts, cluster, count)
            bench.interleave(ours)
    except Unavailable as reason:
        yield Row(WHAT, "runward", f"skipped: {reason}")
        return
    target = Target("under", 2)
    yield from compare(WHAT, "restart_s", "s", [ours], target=target)
    yield from compare(f"The slowest of {count}", "slowest_s", "s", [ours], target=target)
