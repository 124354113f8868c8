"""Run COUNT jobs that each sleep SECONDS, and count the queries that reach Slurm."""

import json
import os
import resource
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runward.jobs import Job

count, seconds = int(sys.argv[1]), sys.argv[2]
_, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

counters, calls = Path("bin").resolve(), Path("calls").resolve()
counters.mkdir()
for name in ("squeue", "sacct", "scontrol"):
    (counters / name).write_text(f'#!/bin/sh\necho >>{calls}\nexec {shutil.which(name)} "$@"\n')
    (counters / name).chmod(0o755)
os.environ["PATH"] = f"{counters}:{os.environ['PATH']}"

jobs = [Job(["sleep", seconds], backend="slurm", name=f"job-{n}-of-{count}") for n in range(count)]
started = time.perf_counter()
with ThreadPoolExecutor(count) as pool:
    list(pool.map(Job.run, jobs))
span_s = time.perf_counter() - started
print(json.dumps({"span_s": span_s, "queries": len(calls.read_text())}))
