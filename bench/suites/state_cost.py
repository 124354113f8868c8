"""What `State` costs when nothing fails.

In each of two ranks, turns of 20 steps in `State`'s loop, with its periodic saves, alternate with
turns in a plain loop. For the large save, one worker takes turns at saving and at cloning 1 GiB.
"""

from bench.harness import Contender, noted
from bench.suites.state import ours
from bench.table import Target, compare


def _baseline(name, measured, own, theirs):
    baseline = Contender(name, None)
    baseline.samples[own] = measured.samples[theirs]
    return baseline


def measure(bench):
    command = ours("cost", turn=20, turns=bench.size(16, 3))
    steps = bench.contender("`State`", noted, command, "plain_s", "state_s", repeats=3)
    command = ours("large", 1, megabytes=bench.size(1024, 64))
    large = bench.contender("`State`", noted, command, "blocked_s", "copy_s", "copies")
    bench.interleave(steps, large)
    plain = _baseline("a plain loop", steps, "state_s", "plain_s")
    target = Target("at most", 1.02, relative=True)
    yield from compare(
        "A step with no faults", "state_s", "s", [steps], target=target, baseline=plain
    )
    clone = _baseline("a copy in memory", large, "blocked_s", "copy_s")
    what, target = "Training blocked by a save of 1 GiB", Target("at most", 1.5, relative=True)
    yield from compare(what, "blocked_s", "s", [large], target=target, baseline=clone)
    what, target = "The most memory held for that, to a tenth", Target("at most", 1)
    large.samples["copies"] = [round(copies, 1) for copies in large.samples["copies"]]
    yield from compare(what, "copies", "copies", [large], target=target)
