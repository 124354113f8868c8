"""Recovery from the SIGKILL of one rank in two.

The clock runs from the kill until both new ranks are in the user's code and have done an all-reduce
over gloo. The first optimizer step is timed from there: making a small model and Adam, a backward
pass and `step()`. Each attempt reports a checkpoint before the kill, so no backoff applies.
runward's two launchers restart 100 times in one run. torchrun gets a fresh run for each restart,
since one that fails to recover would spoil the rest.
"""

from bench.harness import python, ray_train, runward_run, runward_train, torchrun, wall_time
from bench.program import Failed
from bench.table import Target, compare


def restarts(bench, launcher, count, timeout_s):
    with bench.start(launcher("restart", restarts=count, gloo=True), timeout_s) as started:
        try:
            started.wait()
        except Failed as failure:
            failure.figures = recoveries(started)
            raise
        return recoveries(started)


def recoveries(started):
    restart_s, step_s, notes = [], [], started.notes("ready_at")
    for attempt, killed_at in enumerate(started.values("killed_at"), 1):
        if len(ranks := [note for note in notes if note["attempt"] == attempt]) == 2:
            restart_s.append(max(rank["ready_at"] for rank in ranks) - killed_at)
            step_s.append(max(rank["step_s"] for rank in ranks))
    return {"restart_s": restart_s, "step_s": step_s, "succeeded": len(restart_s)}


def measure(bench):
    count = bench.size(100, 3)
    ours = [
        bench.contender("`TorchTrainer`", restarts, runward_train, count, 180),
        bench.contender("`runward run`", restarts, runward_run, count, 180),
    ]
    torch = python("-c", "import torch")
    baseline = bench.contender('`python -c "import torch"`', wall_time, torch, repeats=5)
    peers = [
        bench.contender("torchrun", restarts, torchrun, 1, 25, repeats=3, peer=True),
        bench.contender("Ray Train", restarts, ray_train, bench.size(2, 1), 150, peer=True),
    ]
    bench.interleave(*ours, baseline, *peers)
    baseline.samples["restart_s"] = baseline.samples["wall_s"]
    yield from compare(
        "From SIGKILL of a rank until gloo is ready again",
        "restart_s",
        "s",
        ours,
        target=Target("at most", 0.12, relative=True),
        baseline=baseline,
        peers=peers,
    )
    what, target = "The first optimizer step after that", Target("under", 0.1)
    yield from compare(what, "step_s", "s", ours, target=target, peers=peers)
    what, target = f"Restarts that succeed, of {count}", Target("at least", count)
    yield from compare(what, "succeeded", "restarts", ours, target=target)
