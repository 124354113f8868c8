"""Looking at runs from a prompt. Times are those of the whole process.

The run has ended, and has 20 checkpoints. The full storage folder holds copies of its journal,
which is all that `ls` reads. They are in the page cache, and runward keeps no index of its own.
"""

import shutil

from bench.harness import python, runward_cli, runward_train, wall_time
from bench.table import Target, compare


def finished_run(bench):
    with bench.start(runward_train("report", reports=100, checkpoints=20)) as started:
        started.wait()
        (run,) = (started.folder / "runs").iterdir()
    return run


def fill_storage(run, count):
    home = run.parent.with_name("full")
    for number in range(count):
        shutil.copytree(run / "journal", home / f"run-{number}" / "journal")
    return home


def listing(bench, home, count):
    with bench.start(runward_cli("ls", home)) as started:
        wall_s = started.wait()
        if started.output.count("FINISHED") != count:
            raise started.failure("not every run was listed")
    return {"wall_s": wall_s}


def measure(bench):
    run, count = finished_run(bench), bench.size(10_000, 200)
    ours = bench.contender("runward", listing, fill_storage(run, count), count, repeats=5)
    bench.interleave(ours)
    what = f"`runward ls` with {count:,} runs"
    yield from compare(what, "wall_s", "s", [ours], target=Target("under", 2))

    ours = bench.contender("runward", wall_time, runward_cli("status", run), repeats=15)
    asyncio = python("-c", "import asyncio")
    baseline = bench.contender('`python -c "import asyncio"`', wall_time, asyncio, repeats=15)
    bench.interleave(ours, baseline)
    what, target = "`runward status` on one run", Target("at most", 3, relative=True)
    yield from compare(what, "wall_s", "s", [ours], target=target, baseline=baseline)
