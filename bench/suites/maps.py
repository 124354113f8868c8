"""Maps of tasks that do nothing: calls of `abs`, and the command `true`.

Each is timed from the making of its map until every value has been read and checked. runward's
start is in that time, and so is flushing every result. HyperQueue's start is not, and it keeps no
journal and gives no values. Slower mappers get fewer tasks. Memory is the peak resident set of the
process that calls `run()`, and `runward status` is timed whole.

The Slurm is a real one of two nodes, and needs root. Its times include the queue. Each task of an
array counts as a job. Files are the most files and folders seen at once, in four looks a second.

HyperQueue's wheel has no `hq` program, so its server and a worker for all cores run inside Python.
Its client looks for the end once a second. On Slurm all three share one job, and only the time
inside that job counts.
"""

import os
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec

from bench.cluster import Slurm, Unavailable, run_on
from bench.harness import Skipped, noted, program, runward_cli, wall_time
from bench.table import Row, Target, compare


def tasks(mapper, count, needs=None, **options):
    config = {"mapper": mapper, "count": count, **options}
    return program("maps", config, needs=needs, isolated=needs == "hyperqueue")


def measure(bench):
    yield from calls(bench)
    yield from commands(bench)
    try:
        with Slurm() as cluster:
            yield from on_slurm(bench, cluster)
    except Unavailable as reason:
        yield Row("A map on Slurm", "runward", f"skipped: {reason}")


def rate_of(bench, name, command, **options):
    return bench.contender(name, noted, command, "rate", "took_s", repeats=3, **options)


def large_map(bench, count):
    with bench.start(tasks("runward_calls", count), timeout_s=300) as started:
        started.wait()
        figures = {key: started.values(key) for key in ("took_s", "peak_mib")}
    status = runward_cli("status", started.folder / "runs" / "map")
    return figures | {"status_s": [wall_time(bench, status)["wall_s"] for _ in range(3)]}


def calls(bench):
    few, many = bench.size(100_000, 2000), bench.size(1_000_000, 20_000)
    ours = rate_of(bench, "runward", tasks("runward_calls", few))
    pool = rate_of(bench, "ProcessPoolExecutor.map", tasks("process_pool", few // 5))
    chunked = tasks("process_pool", few, chunksize=1000)
    peer = rate_of(bench, "the same, in chunks of 1,000", chunked, peer=True)
    large = bench.contender("runward", large_map, many, repeats=3)
    bench.interleave(ours, pool, peer, large)
    target = Target("at least", 1, relative=True)
    yield from compare(
        "No-op calls", "rate", "a second", [ours], target=target, baseline=pool, peers=[peer]
    )
    ours.name, target = f"runward, {few:,} tasks", Target("at most", 12, relative=True)
    yield from compare(f"{many:,} tasks", "took_s", "s", [large], target=target, baseline=ours)
    yield from compare("Their controller", "peak_mib", "MiB", [large], target=Target("under", 200))
    target = Target("under", 0.5)
    yield from compare("`runward status` on them", "status_s", "s", [large], target=target)


def commands(bench):
    count = bench.size(5000, 100)
    ours = rate_of(bench, "runward", tasks("runward_commands", count))
    dropped = tasks("hyperqueue_commands", count, "hyperqueue", stdout=None, stderr=None)
    baseline = rate_of(bench, "HyperQueue, dropping the output", dropped)
    bench.interleave(ours, baseline)
    target = Target("at least", 1, relative=True)
    yield from compare("Commands", "rate", "a second", [ours], target=target, baseline=baseline)


def in_cluster(bench, cluster, command):
    if command.needs and not find_spec(command.needs):
        raise Skipped(f"{command.needs} is not installed")
    folder, ended = cluster.folder(), threading.Event()

    def jobs():
        """Accounting lags, and the queue remembers a job for five minutes."""
        return set(cluster.admin("squeue --states=all --array --noheader -o %i").split())

    def files():
        return sum(len(folders) + len(names) for _, folders, names in os.walk(folder))

    def most_files():
        most = 0
        while not ended.wait(0.25):
            most = max(most, files())
        return max(most, files())

    before = jobs()
    with ThreadPoolExecutor() as threads:
        most = threads.submit(most_files)
        try:
            notes = run_on(cluster, command, timeout_s=300, folder=folder)
        finally:
            ended.set()
            cluster.cancel_all()
    return {"rate": notes.values("rate"), "jobs": len(jobs() - before), "files": most.result()}


def on_slurm(bench, cluster):
    count, few = bench.size(100_000, 2000), bench.size(100, 4)
    mapped = tasks("runward_calls", count, backend="slurm")
    ours = bench.contender("runward", in_cluster, cluster, mapped, repeats=3)
    array = tasks("submitit_array", few, "submitit")
    inner = tasks("hyperqueue_calls", 2 * few, "hyperqueue")
    sbatch = ["sbatch", "--wait", "--exclusive", "--wrap", shlex.join(map(str, inner.argv))]
    others = {
        f"submitit, {few} tasks": array,
        f"HyperQueue, {2 * few}": replace(inner, argv=sbatch),
    }
    peers = [
        bench.contender(name, in_cluster, cluster, command, peer=True)
        for name, command in others.items()
    ]
    bench.interleave(ours, *peers)
    for what, key, unit, target in (
        (f"{count:,} calls on Slurm", "rate", "a second", Target("at least", 1000)),
        ("Their batch jobs", "jobs", "jobs", Target("at most", 4)),
        ("Their files", "files", "files", Target("at most", 1000)),
    ):
        yield from compare(what, key, unit, [ours], target=target, peers=peers)
