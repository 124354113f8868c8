"""What `State` costs, and what a fault costs with it.

Two ranks train a model with BatchNorm and Adam under DDP. Goodput is the batches trained on while a
rank is killed every 5 s, over those in the same time with no kills, under the same launcher. The
ranks are killed in turn. torchrun saves every 20 steps. torchft has no checkpoint, so it is always
the same one of its two replicas that is killed. The peers get a tenth of the kills.
"""

import itertools
import json
import os
import signal
import time
from contextlib import suppress

from bench.harness import PROGRAMS, program, python, runward_cli
from bench.table import Target, compare

PERIOD_S = 5.0


def script(workload, **config):
    return PROGRAMS / "training.py", json.dumps(config | {"workload": workload})


def ours(workload, workers=2, **config):
    options = f"--nproc-per-node={workers}", "--max-restarts=-1"
    return runward_cli("run", *options, *script(workload, **config))


def torchrun():
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=999"]
    return python(
        "-m", "torch.distributed.run", *options, *script("with_checkpoints"), isolated=True
    )


def torchft():
    return program("training", {"workload": "with_torchft"}, isolated=True, needs="torchft")


def goodput(bench, command, kills, victims):
    """The undisturbed rate is taken in the same run, before the first kill and after the last."""
    calm_s = bench.size(20, 2)
    with bench.start(command) as started:

        def rate(seconds):
            begun = len(started.notes("batches"))
            time.sleep(seconds)
            if len(notes := started.notes("batches")[begun:]) < 2:
                raise started.failure("it makes no steps")
            return (notes[-1]["batches"] - notes[0]["batches"]) / (notes[-1]["at"] - notes[0]["at"])

        time.sleep(3 * PERIOD_S)
        before, first, start = rate(calm_s), max(started.values("batches")), time.monotonic()
        for number, victim in zip(range(1, kills + 1), itertools.cycle(victims)):
            pids = {note["rank"]: note["pid"] for note in started.notes("pid")}
            with suppress(ProcessLookupError):
                os.kill(pids[victim], signal.SIGKILL)
            time.sleep(max(0, start + number * PERIOD_S - time.monotonic()))
        done, took_s = started.values("batches"), time.monotonic() - start
        time.sleep(PERIOD_S)
        calm = (before + rate(calm_s)) / 2
    again = [(one - two) // 2 + 1 for one, two in itertools.pairwise(done) if two <= one]
    return {"goodput": 100 * (max(done) - first) / took_s / calm, "again": max(again, default=0)}


def measure(bench):
    kills = bench.size(200, 3)
    few = max(kills // 10, 3)
    state = bench.contender(f"`State`, {kills} kills", goodput, ours("with_state"), kills, (0, 1))
    peers = [
        bench.contender(f"torchrun, {few} kills", goodput, torchrun(), few, (0, 1), peer=True),
        bench.contender(f"torchft, {few} kills", goodput, torchft(), few, (1,), peer=True),
    ]
    bench.interleave(state, *peers)
    what, target = "Goodput with a kill every 5 s", Target("at least", 90)
    yield from compare(what, "goodput", "%", [state], target=target, peers=peers)
    what, target = "The most steps made again for one death", Target("at most", 1)
    yield from compare(what, "again", "steps", [state], target=target, peers=peers[:1])
