"""One real controller and one real lead agent, with 4,096 simulated ranks on 512 simulated nodes.

One process plays every follower agent, each over a loopback TCP connection of its own, with the
real handshake and messages. Its CPU is not counted, though it competes for this machine's cores.

Each rank reports once a second for 5 s, and the reports are spread evenly. CPU is that of the
controller, the lead agent and its idle fork server, up to the end of a barrier that follows the
last report. A barrier, and a checkpoint with a shard of 1 KB from each rank, are timed from the
first rank's message until the last has its answer. Then every rank raises, 20 frames deep and with
its own rank in the message. That clock runs from the first rank's message until the traceback is on
the controller's console, where it must appear once, for all the ranks.
"""

import time

from bench.harness import program
from bench.program import Failed
from bench.suites.controller import cpu_s
from bench.table import Target, compare

PER_NODE = 8


def large_run(bench, nodes):
    seconds = bench.size(5, 2)
    config = {"nodes": nodes, "per_node": PER_NODE, "seconds": seconds}
    with bench.start(program("large_run", config)) as started:
        simulator = started.await_hold("reports", workers=1)
        ours = started.processes(but=simulator)

        def cpu_s_between(hold, next_hold):
            started.await_hold(hold, workers=1)
            before_s = sum(map(cpu_s, ours))
            started.release(hold)
            started.await_hold(next_hold, workers=1)
            return sum(map(cpu_s, ours)) - before_s

        figures = {"percent": 100 * cpu_s_between("reports", "barrier") / seconds}
        figures["barrier_cpu_s"] = cpu_s_between("barrier", "staging")
        started.release("staging")
        figures["checkpoint_cpu_s"] = cpu_s_between("checkpoint", "failure")

        before_s = sum(map(cpu_s, ours))
        started.release("failure")
        started.await_output("Traceback")
        told_at = time.monotonic()
        figures["failure_cpu_s"] = sum(map(cpu_s, ours)) - before_s
        figures["failure_s"] = told_at - started.values("raised_at")[0]

        started.await_hold("ended", workers=1)
        figures |= {key: started.values(key) for key in ("barrier_s", "checkpoint_s")}
        blamed, told = sum(started.values("blamed")), started.output.count("Traceback")
        if (blamed, told) != (nodes * PER_NODE, 1):
            failure = Failed(f"{blamed} ranks were blamed, in {told} tracebacks")
            failure.figures = figures
            raise failure
    return figures


def measure(bench):
    nodes = bench.size(512, 16)
    ours = [bench.contender("runward", large_run, nodes, repeats=3)]
    bench.interleave(*ours)
    what = f"CPU while {nodes * PER_NODE:,} ranks report once a second"
    yield from compare(what, "percent", "% of a core", ours, target=Target("under", 50))
    for what, key, target in [
        ("A barrier of them all", "barrier", None),
        ("A checkpoint with a shard from each", "checkpoint", None),
        ("From all raising until the failure is told", "failure", Target("under", 1)),
    ]:
        yield from compare(what, f"{key}_s", "s", ours, target=target)
        yield from compare("Its CPU time", f"{key}_cpu_s", "s", ours)
