"""What the timing of steps costs, for the ledger and for finding stragglers.

It is far below the noise of a whole run, so its calls are timed by themselves: a worker's, and the
lead agent's for 8 ranks. They are 50 ms apart, so that the caches are as cold as in a run.
"""

import subprocess
import sys

from bench.harness import PROGRAMS
from bench.table import Target, compare


def cost(bench):
    printed = subprocess.check_output([sys.executable, f"{PROGRAMS}/timing.py"])
    return {"percent": 100 * float(printed) / 0.05}


def measure(bench):
    bench.interleave(ours := bench.contender("runward", cost, repeats=3))
    yield from compare(
        "Timing, in a step of 50 ms", "percent", "%", [ours], target=Target("under", 0.5)
    )
