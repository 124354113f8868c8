"""How long the dashboard takes to answer, over HTTP. A browser's time to draw is not included.

Each repeat starts a server, and asks it for a view as soon as it prints its address. By then it has
listed the runs once, which is timed as its start, and has read no metrics. The view is then asked
for again, as an open page does every 2 s. The plotted run has three metrics, and a spike in one
report. All files are in the page cache.
"""

import json
import random
import re
import time
from http.client import HTTPConnection

from bench.harness import runward_cli
from bench.suites.reading import fill_storage, finished_run
from bench.table import Target, compare

SPIKE = 1000.0


def write_metrics(run, count):
    numbers = random.Random(0)
    with (run / "metrics" / "rank-0.jsonl").open("w") as file:
        for report in range(1, count + 1):
            loss = SPIKE if report == count // 3 else numbers.random()
            metrics = {"loss": loss, "accuracy": numbers.random(), "step": report}
            row = {"attempt": 1, "report": report, "time": time.time(), "elapsed_s": report / 7}
            print(json.dumps(row | {"metrics": metrics}, separators=(",", ":")), file=file)


def connect(started):
    until = time.monotonic() + 60
    while not (address := re.search(r"http://(\S+)/\?token=(\S+)\n", started.output)):
        if time.monotonic() > until:
            raise started.failure("no address was printed")
        time.sleep(0.005)
    return HTTPConnection(address[1], timeout=60), {"Authorization": f"Bearer {address[2]}"}


def view(bench, home, paths, expected):
    command = runward_cli("dashboard", home, "--port", "0")
    command.needs = "starlette"
    began = time.monotonic()
    with bench.start(command) as started:
        connection, headers = connect(started)
        figures = {"start_s": time.monotonic() - began}
        for key in ("first_s", "again_s"):
            began = time.monotonic()
            for path in paths:
                connection.request("GET", path, headers=headers)
                body = connection.getresponse().read().decode()
            figures[key] = time.monotonic() - began
            if expected not in body:
                raise started.failure(f"{paths[-1]} did not have {expected!r}")
    return figures


def rows(what, ours):
    for key, when in (("first_s", "at first"), ("again_s", "refreshed")):
        yield from compare(f"{what}, {when}", key, "s", [ours], target=Target("under", 1))


def measure(bench):
    run, count = finished_run(bench), bench.size(10_000, 200)
    home = fill_storage(run, count)
    ours = bench.contender("runward", view, home, ["/"], f"of {count:,}", repeats=5)
    bench.interleave(ours)
    yield from compare(f"Starting the dashboard on {count:,} runs", "start_s", "s", [ours])
    yield from rows("Its list page", ours)

    count = bench.size(1_000_000, 20_000)
    write_metrics(run, count)
    paths = [f"/runs/{run.name}", f"/api/runs/{run.name}/plots"]
    ours = bench.contender("runward", view, run.parent, paths, f",{SPIKE},", repeats=5)
    bench.interleave(ours)
    yield from rows(f"A run's page and plots, with {count:,} reports", ours)
