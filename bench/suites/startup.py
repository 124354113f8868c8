"""An empty run on two workers.

Time is that of the whole process, from its start to its exit. Memory comes from other runs, whose
workers wait: it is the proportional set size (PSS) summed over every process, once both are in the
user's code. Nobody's workers import torch.
"""

from bench.harness import python, ray_train, runward_train, torchrun, wall_time
from bench.program import MIB
from bench.table import Target, compare


def memory(bench, command):
    with bench.start(command) as started:
        started.await_hold("idle", workers=2)
        return {"pss_mib": started.total(lambda process: process.memory_full_info().pss) / MIB}


def measure(bench):
    ours = bench.contender("runward", wall_time, runward_train("empty"), repeats=15)
    asyncio = python("-c", "import asyncio")
    baseline = bench.contender('`python -c "import asyncio"`', wall_time, asyncio, repeats=15)
    peers = [
        bench.contender("torchrun", wall_time, torchrun("empty"), repeats=3, peer=True),
        bench.contender("Ray Train", wall_time, ray_train("empty"), repeats=2, peer=True),
    ]
    bench.interleave(ours, baseline, *peers)
    yield from compare(
        "Empty 2-worker run, whole process",
        "wall_s",
        "s",
        [ours],
        target=Target("at most", 6, relative=True),
        baseline=baseline,
        peers=peers,
    )

    ours = bench.contender("runward", memory, runward_train("idle"), repeats=3)
    peers = [
        bench.contender("torchrun", memory, torchrun("idle"), peer=True),
        bench.contender("Ray Train", memory, ray_train("idle"), peer=True),
    ]
    bench.interleave(ours, *peers)
    target = Target("at most", 80)
    yield from compare(
        "Its memory, summed PSS", "pss_mib", "MiB", [ours], target=target, peers=peers
    )
