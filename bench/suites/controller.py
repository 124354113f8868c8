"""What looking after two workers costs. Every process but the workers counts as the controller.

Memory is their summed resident set after each worker's first 10,000 reports, and again after a
million more. The 2 MiB allowed for "does not grow" is 1 byte a report. CPU is their share of one
core over 10 s, while both workers compute and report once a second.
"""

import ctypes
import time
from contextlib import suppress

from bench.harness import ray_train, runward_train, torchrun
from bench.program import MIB
from bench.table import Target, compare

SETTLE_S = 2


def growth(bench, reports):
    with bench.start(runward_train("flood", before=10_000, after=reports), 300) as started:
        sizes = []
        for name in ("before", "after"):
            workers = started.await_hold(name, workers=2)
            sizes.append(started.total(lambda process: process.memory_info().rss, but=workers))
            started.release(name)
        started.wait()
    return {"growth_mib": (sizes[1] - sizes[0]) / MIB}


def cpu_s(process):
    """From its CPU clock, since `cpu_times()` counts in ticks of 10 ms."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)) == 0:
        with suppress(OSError):
            return time.clock_gettime(clock.value)
    return 0


def cpu_share(bench, command):
    with bench.start(command) as started:
        workers = started.await_hold("computing", workers=2)

        def reading(after_s):
            time.sleep(after_s)
            return started.total(cpu_s, but=workers), time.monotonic()

        (first_s, began), (last_s, ended) = reading(SETTLE_S), reading(bench.size(10, 2))
        if not set(workers) <= {process.pid for process in started.processes()}:
            raise started.failure("the workers ended early")
    return {"percent": 100 * (last_s - first_s) / (ended - began)}


def measure(bench):
    reports = bench.size(1_000_000, 20_000)
    flooded = bench.contender("runward", growth, reports)
    ours = bench.contender("runward", cpu_share, runward_train("compute"))
    peers = [
        bench.contender("torchrun", cpu_share, torchrun("compute"), peer=True),
        bench.contender("Ray Train", cpu_share, ray_train("compute"), peer=True),
    ]
    bench.interleave(flooded, ours, *peers)
    what = f"Growth of the controller's memory over {reports:,} reports"
    yield from compare(what, "growth_mib", "MiB", [flooded], target=Target("at most", 2))
    what, target = "The controller's CPU while workers compute", Target("under", 1)
    yield from compare(what, "percent", "% of a core", [ours], target=target, peers=peers)
