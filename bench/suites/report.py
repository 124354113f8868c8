"""What a call of `report()` costs rank 0 of two workers that do nothing else.

A run's figure is the mean over a sustained stream: first of three metrics, then of the same with a
1 KB checkpoint from rank 0. The baselines write that JSON to a socket that another process drains,
and write, fsync and rename that file. Ray Train takes a report each time that it polls its workers,
so it is measured as it comes and again with the poll cut from 2 s to 1 ms.
"""

from bench.harness import noted, program, ray_train, runward_train
from bench.table import Target, compare

KEYS = ("report_s", "checkpoint_s")
FAST_POLL = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.001"}


def measure(bench):
    sizes = {"reports": bench.size(50_000, 2000), "checkpoints": bench.size(200, 20)}
    ours = bench.contender("runward", noted, runward_train("report", **sizes), *KEYS, repeats=5)
    baseline = bench.contender("baseline", noted, program("bare_report", sizes), *KEYS, repeats=5)
    few, many = bench.size(3, 1), bench.size(100, 10)
    plain = ray_train("report", reports=few, checkpoints=few)
    tuned = ray_train("report", env=FAST_POLL, reports=many, checkpoints=many)
    peers = [
        bench.contender("Ray Train", noted, plain, *KEYS, peer=True),
        bench.contender("Ray Train, tuned", noted, tuned, *KEYS, peer=True),
    ]
    bench.interleave(ours, baseline, *peers)
    shared = {"target": Target("at most", 5, relative=True), "baseline": baseline, "peers": peers}
    baseline.name = "the same JSON to a socket"
    yield from compare("`report()`, metrics only", "report_s", "s", [ours], **shared)
    baseline.name = "write, fsync and rename"
    yield from compare("`report()` with a 1 KB checkpoint", "checkpoint_s", "s", [ours], **shared)
