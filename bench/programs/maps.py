"""So many tasks that do nothing. Imports, and the start of HyperQueue's server, are not timed."""

import os
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import probe

CORES = len(os.sched_getaffinity(0))


def count_right(values):
    """Each call is `abs` of its position."""
    return sum(value == position for position, value in enumerate(values))


def runward_calls(count, backend=None):
    from runward.jobs import Map

    return lambda: count_right(Map(abs, range(count), name="map", backend=backend).run())


def runward_commands(count):
    from runward.jobs import Map

    def run():
        values = Map(["true", "{}"], range(count), name="map").run()
        return sum(value.returncode == 0 for value in values)

    return run


def process_pool(count, **options):
    def run():
        with ProcessPoolExecutor() as pool:
            return count_right(pool.map(abs, range(count), **options))

    return run


def submitit_array(count):
    import submitit

    executor = submitit.AutoExecutor(folder="logs", cluster="slurm")
    executor.update_parameters(timeout_min=5)
    return lambda: count_right(job.result() for job in executor.map_array(abs, range(count)))


def with_hyperqueue(count, add_task):
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    cluster = LocalCluster(os.path.abspath("hq"), WorkerConfig(CORES))
    client = cluster.client()

    def run():
        job = Job()
        for item in range(count):
            add_task(job, item)
        client.wait_for_jobs([client.submit(job)])  # It raises if any has failed.
        return count

    run.cluster = cluster  # It stops once nothing refers to it.
    return run


def hyperqueue_calls(count):
    return with_hyperqueue(count, lambda job, item: job.function(abs, args=(item,)))


def hyperqueue_commands(count, **options):
    return with_hyperqueue(count, lambda job, item: job.program(["true", str(item)], **options))


config = probe.config()
run = globals()[config.pop("mapper")](**config)
started = time.perf_counter()
done = run()
took_s = time.perf_counter() - started
if done != config["count"]:
    raise RuntimeError(f"only {done} of {config['count']} values are right")
peak_kib = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
probe.note(took_s=took_s, rate=done / took_s, peak_mib=peak_kib / 1024)
