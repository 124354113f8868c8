"""Elastic groups: a resize, the loss of a node, and the goodput of a large simulated run.

A resize is timed from the end of the last step at one size to the end of the first at the next,
between 1 and 2 workers. runward saves and restores its `State` in that time, and the peers nothing.
They can't be asked for a size, so they are given a second node. A Slurm node's loss is timed from
`scontrol update State=DOWN` to the survivor's first step, for each of the two nodes.

The goodput is of the real group machine under `LLM`, below, for six simulated hours. Of 512 nodes
with 8 ranks each, one dies every 10 minutes, and its replacement joins 2 minutes later. Goodput is,
as in the ledger, the share of the time that went into steps that count. A stricter figure is their
batches over what the nodes could have made, which is less if the ranks' shares are uneven.
"""

import itertools
import threading
import time
from random import Random

from bench.cluster import Slurm, Unavailable, run_on
from bench.harness import program
from bench.program import Failed, Notes
from bench.table import Row, Target, compare
from tests.core.large_group import LargeGroup, Model

PER_NODE = 8
LLM = {
    "batch_s": 0.3125,  # With 32 batches for each rank, a step takes 10 s.
    "start_s": 10.0,  # A fork, NCCL's set-up, and loading the state.
    "save_s": 2.0,
    "blocked_s": 0.1,
    "notice_s": 0.0,  # The node's agent is killed, which closes its connection.
}


def gaps(notes):
    steps = itertools.pairwise(notes.notes("stepped_at"))
    return [
        two["stepped_at"] - one["stepped_at"] for one, two in steps if one["size"] != two["size"]
    ]


def resizes(bench, launcher):
    sizes = [1, 2] * bench.size(10, 1)
    needs = {"ray": "ray", "torchrun": "torch"}.get(launcher)
    command = program(
        "resizing", {"launcher": launcher, "sizes": sizes}, isolated=bool(needs), needs=needs
    )
    with bench.start(command, timeout_s=180) as started:
        started.wait()
        return {"resize_s": gaps(started)}


def node_loss(bench, cluster, node):
    slurm = {"scheduler": "slurm", "workers_per_node": 1}
    command = program("resizing", {"launcher": "runward", "sizes": [], "cluster": slurm})
    notes = Notes(cluster.folder())
    (running := threading.Thread(target=run_on, args=(cluster, command, 180, notes.folder))).start()

    def await_note(key, **fields):
        while running.is_alive():
            time.sleep(0.1)
            found = notes.notes(key) if (notes.folder / "notes.jsonl").exists() else []
            if found and fields.items() <= found[-1].items():
                return
        raise Failed(f"the run ended before {key} {fields}")

    await_note("training")
    down_at = time.monotonic()
    with cluster.node_down(node):
        await_note("stepped_at", size=1)
        cluster.run("touch", notes.folder / "training")
        running.join()
    times = (note["stepped_at"] for note in notes.notes("stepped_at") if note["size"] == 1)
    return {"loss_s": next(at for at in times if at > down_at) - down_at}


def goodput(bench, is_rescued):
    nodes, hours, random = bench.size(512, 16), bench.size(6, 1), Random(0)
    model = Model(32 * nodes * PER_NODE, is_rescued=is_rescued, **LLM)
    group = LargeGroup(model, nodes // 2 * PER_NODE, nodes * PER_NODE, PER_NODE, nodes)
    for loss in range(1, 6 * hours + 1):
        at = 600 * (loss - random.random())
        group.later(at, group.kill, loss)
        group.later(at + 120, group.join, nodes + loss)
    group.run(3600 * hours)
    made_s = group.step * model.micro_batches * model.batch_s
    kept_s = sum(group.step_s[step] for step in range(group.step))
    return {"percent": 100 * kept_s / group.now, "used": 100 * made_s / (group.held_s * PER_NODE)}


def measure(bench):
    ours = bench.contender("runward", resizes, "runward")
    peers = [
        bench.contender("torchrun", resizes, "torchrun", repeats=3, peer=True),
        bench.contender("Ray Train", resizes, "ray", repeats=2, peer=True),
    ]
    bench.interleave(ours, *peers)
    what = "A resize, from the last step to the next"
    yield from compare(what, "resize_s", "s", [ours], target=Target("at most", 1), peers=peers)

    what = "From a Slurm node's loss until the survivor trains"
    try:
        with Slurm(accounting=False) as cluster:
            ours = [
                bench.contender("a further job's node", node_loss, cluster, "n2", repeats=3),
                bench.contender("the lead agent's node", node_loss, cluster, "n1", repeats=3),
            ]
            bench.interleave(*ours)
        yield from compare(what, "loss_s", "s", ours, target=Target("at most", 5))
    except Unavailable as reason:
        yield Row(what, "runward", f"skipped: {reason}")

    ours = [
        bench.contender("periodic saves, as on GPUs", goodput, False),
        bench.contender("rescues, as on CPUs", goodput, True),
    ]
    bench.interleave(*ours)
    what = "Goodput of 4,096 simulated ranks that lose a node every 10 minutes"
    yield from compare(what, "percent", "%", ours, target=Target("at least", 97))
    yield from compare("Their batches, of what the nodes could have made", "used", "%", ours)
