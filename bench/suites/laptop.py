"""Runs that are launched over a real sshd onto a real Slurm, which needs root.

A relay adds 50 ms to each round trip, and counts the bytes. The shared SSH connection is open. A
relaunch is the whole of `runward run --detach` after a one-line edit, in a git project of 2,000
Python files, beside `ssh HOST sbatch`. A command's round trips are how much longer it takes when
each lasts half a second more, and are given beyond those of `ssh HOST true`.

The sweep has real time limits of one minute. Its client is killed as soon as a job is submitted.
"""

import subprocess
import sys
import time

from bench.cluster import Laptop, Slurm, Sshd, Unavailable
from bench.harness import PROGRAMS
from bench.program import Failed
from bench.table import Row, Target, compare
from runward import runs

TRIAL = """
    import pathlib, sys, tempfile, time
    from runward import train

    last = train.get_checkpoint()
    for step in range(int(pathlib.Path(last.path, "step").read_text()) + 1 if last else 1, 10):
        time.sleep(1)
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "step").write_text(str(step))
            train.report({"loss": float(sys.argv[1]) / step}, train.Checkpoint(folder))
"""


def timed(laptop, *argv):
    started = time.perf_counter()
    with laptop.popen(*argv, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as command:
        said = command.stderr.readline()  # A new master connection may hold the pipe open.
        if command.wait(120):
            raise Failed(said)
    return time.perf_counter() - started


def sent_bytes(laptop):
    return sum(map(int, (laptop.project / ".sent").read_text().split()))


def relaunch(bench, laptop):
    laptop.write("package_0/module_0.py", f"VALUE = {time.time()}")
    before = sent_bytes(laptop)
    wall_s = timed(laptop, *laptop.runward("run", "--on", "lab", "--detach", "train.py"))
    sent_kb = (sent_bytes(laptop) - before) / 1000
    while laptop.sandbox.admin("squeue -h") or laptop.on_login_node():
        time.sleep(0.2)
    return {"wall_s": wall_s, "sent_kb": sent_kb}


def bare(bench, laptop):
    return {"wall_s": timed(laptop, "ssh", "cluster", "sbatch -o /dev/null --wrap true")}


def round_trips(bench, laptop):
    took_s = []
    for delay_s in (0.55, 0.05):
        laptop.write(".delay", str(delay_s))
        status = timed(laptop, *laptop.runward("status", "lab:first"))
        took_s.append(status - timed(laptop, "ssh", "cluster", "true"))
    return {"trips": 1 + round((took_s[0] - took_s[1]) / 0.5)}


def over_a_slow_link(bench, sshd):
    laptop = Laptop(sshd)
    project = laptop.sandbox.home / "project"
    relay = f"{sys.executable} {PROGRAMS}/slow_link.py {project}/.delay {project}/.sent %p"
    shared = "ControlMaster auto\nControlPath ~/.ssh/shared\nControlPersist 10m"
    with (laptop.home / ".ssh/config").open("a") as config:
        config.write(f"\nProxyCommand {relay}\n{shared}\n")
    for name, text in {".delay": "0.05", ".gitignore": ".delay\n.sent", "train.py": ""}.items():
        laptop.write(name, text)
    for number in range(bench.size(2000, 100)):
        laptop.write(f"package_{number // 50}/module_{number % 50}.py", f"# {number}\n" * 300)
    timed(laptop, "git", "init", "-q")
    laptop.popen("ssh", "cluster", "true").wait()
    laptop.popen(*laptop.runward("run", "--on", "lab", "--name", "first", "train.py")).wait()
    ours = bench.contender("runward", relaunch, laptop, repeats=5)
    own = bench.contender("`ssh HOST sbatch`", bare, laptop, repeats=5)
    status = bench.contender("runward", round_trips, laptop, repeats=3)
    bench.interleave(ours, own, status)
    target = Target("at most", 3, above_baseline=True)
    yield from compare("A relaunch", "wall_s", "s", [ours], target=target, baseline=own)
    yield from compare("Sent for it", "sent_kb", "KB", [ours], target=Target("under", 100))
    yield from compare(
        "`runward status`", "trips", "round trips", [status], target=Target("at most", 1)
    )


def abandoned_sweep(bench, sshd, count):
    laptop = Laptop(sshd, time_limit="1m", max_jobs=2, workers_per_node=2)
    laptop.write("train.py", TRIAL)
    options = f"--name s --metric loss --mode min --samples {count} --seed 0 --scheduler asha"
    words = ("--on", "lab", *options.split(), "--param", "x=uniform(0,1)", "train.py", "{x}")
    with laptop.popen(*laptop.runward("sweep", *words), stderr=subprocess.DEVNULL) as client:
        while "s." not in laptop.sandbox.admin("squeue -h -o %j"):
            time.sleep(0.05)
        client.kill()
    run, began, last_on_login_s = runs.get(laptop.workdir / "runs/s"), time.monotonic(), 0.0
    while not (export := run.export())["exit_code"] and time.monotonic() < began + 1200:
        last_on_login_s = time.monotonic() - began if laptop.on_login_node() else last_on_login_s
        time.sleep(0.5)
    trials = [runs.get(laptop.workdir / "runs" / x["name"]).export() for x in export["trials"]]
    if export["status"] != "FINISHED" or [x["status"] for x in trials] != ["FINISHED"] * count:
        raise Failed(export["detail"])
    ends = [attempt["failure"] for trial in trials for attempt in trial["attempts"][:-1]]
    return {
        "limits": len(export["jobs"]) / 2 - 1,
        "controllers": len(export["attempts"]),
        "disturbed": sum(not end or end["name"] != "OUT_OF_WALLTIME" for end in ends),
        "login_s": last_on_login_s,
    }


def measure(bench):
    count = bench.size(200, 8)
    try:
        with Slurm() as cluster:
            sshd = Sshd(cluster)
            yield from over_a_slow_link(bench, sshd)
            bench.interleave(ours := bench.contender("runward", abandoned_sweep, sshd, count))
    except Unavailable as reason:
        yield Row("From a laptop", "runward", f"skipped: {reason}")
        return
    title, target = f"A sweep of {count}, left to its jobs", Target("at least", 3)
    yield from compare(title, "limits", "time limits", [ours], target=target)
    yield from compare("Held by", "controllers", "controllers", [ours])
    title, target = "Attempts ended by anything but a time limit", Target("at most", 0)
    yield from compare(title, "disturbed", "attempts", [ours], target=target)
    yield from compare("The login node is left after", "login_s", "s", [ours])
