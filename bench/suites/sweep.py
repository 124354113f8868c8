"""Trials that draw a number at random and report it.

Only `fit()` or `optimize()` is timed, so the peers' imports and Ray's start are free. runward gives
each trial a fresh process and a durable record. Ray Tune reuses its actors, and Optuna runs every
trial inside one process. Slower tuners get fewer trials. Memory is the peak resident set of the
process that calls `fit()`, and `runward status` is timed whole, on the finished sweep.
"""

from bench.harness import noted, program, runward_cli, wall_time
from bench.table import Target, compare


def trials(tuner, count, **options):
    return program("sweeps", {"tuner": tuner, "trials": count}, **options)


def large_sweep(bench, count):
    with bench.start(trials("runward", count), timeout_s=600) as started:
        started.wait()
        figures = {key: started.values(key) for key in ("took_s", "peak_mib")}
    status = runward_cli("status", started.folder / "runs" / "sweep")
    return figures | {"status_s": [wall_time(bench, status)["wall_s"] for _ in range(3)]}


def measure(bench):
    few, many = bench.size(1000, 50), bench.size(10_000, 500)
    ours = bench.contender("runward", noted, trials("runward", few), "rate", "took_s", repeats=3)
    large = bench.contender("runward", large_sweep, many)
    ray = trials("ray_tune", bench.size(60, 6), isolated=True, needs="ray")
    sqlite = trials("optuna_sqlite", bench.size(100, 20), needs="optuna")
    journal = trials("optuna_journal", few, needs="optuna")
    peers = [
        bench.contender("Ray Tune, reusing actors", noted, ray, "rate", peer=True),
        bench.contender("Optuna on SQLite", noted, sqlite, "rate", repeats=3, peer=True),
        bench.contender("Optuna on its journal", noted, journal, "rate", repeats=3, peer=True),
    ]
    bench.interleave(ours, large, *peers)
    target = Target("at least", 200)
    yield from compare("No-op trials", "rate", "a second", [ours], target=target, peers=peers)
    ours.name, target = f"runward, {few:,} trials", Target("at most", 12, relative=True)
    yield from compare(f"{many:,} trials", "took_s", "s", [large], target=target, baseline=ours)
    yield from compare("Their controller", "peak_mib", "MiB", [large], target=Target("under", 200))
    target = Target("under", 1)
    yield from compare("`runward status` on them", "status_s", "s", [large], target=target)
