"""Sweeps that are launched over SSH and then left to their jobs, while both halves are upset.

Each trial adds its steps up through checkpoints. Whatever happens, a sweep must end FINISHED with
every sum right, no trial run twice at once or again after its end, and nothing left behind.
"""

import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from chaos.checks import Violation, require
from runward import runs
from runward._store.folder import Folder, is_run
from runward._store.journal.segments import last_holder

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from clusters.laptop import Laptop
from clusters.slurm import Slurm
from clusters.sshd import Sshd

TRIALS, STEPS, PATIENCE_S = 24, 20, 240
SCRIPT = f"""
    import fcntl, json, pathlib, sys, tempfile, time
    from runward import train

    rate, folder = int(sys.argv[1]), pathlib.Path(sys.argv[2])
    lock = open(folder / "lock", "w")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        (folder / "twice").touch()
    last = train.get_checkpoint()
    step, total = json.loads(pathlib.Path(last.path, "state").read_text()) if last else (0, 0)
    for step in range(step + 1, {STEPS} + 1):
        time.sleep(0.2)
        total += rate * step
        with tempfile.TemporaryDirectory() as saved:
            pathlib.Path(saved, "state").write_text(json.dumps([step, total]))
            train.report({{"total": total}}, train.Checkpoint(saved))
"""


class Sweep:
    """One sweep, with the faults that can befall it. Each returns whether it happened."""

    def __init__(self, laptop, sshd, name, rng):
        self._laptop, self._sshd, self._name, self._rng = laptop, sshd, name, rng
        self._slurm, self._path = laptop.sandbox, laptop.workdir / "runs" / name
        self.faults = {
            "launch killed": self._kill_launch,
            "connection cut in a launch": self._cut_launch,
            "controller killed": self._kill_controller,
            "time limit": lambda: self._to_a_job("scancel --batch --signal=USR1"),
            "node down": self._take_node_down,
            "preemption": self._preempt,
            "scheduler outage": self._stop_scheduler,
            "paused and resumed": self._pause,
        }

    def launch(self):
        values = ",".join(map(str, range(TRIALS)))
        options = f"--on lab --name {self._name} --metric total --mode max --param rate={values}"
        words = (*options.split(), "--max-restarts", "-1", "--detach")
        command = self._laptop.runward("sweep", *words, "train.py", "{rate}", "{trial_dir}")
        return self._laptop.popen(*command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    @property
    def export(self):
        return runs.get(self._path).export() if is_run(self._path) else {"exit_code": None}

    def check(self):
        self._await(lambda: self.export["exit_code"], "the sweep to end")
        export = self.export
        require(export["status"] == "FINISHED", f"{export['status']}: {export['detail']}")
        totals = [(x["config"]["rate"], x["metrics"]["total"]) for x in export["trials"]]
        right = [(rate, rate * STEPS * (STEPS + 1) // 2) for rate in range(TRIALS)]
        require(totals == right, f"the totals are {totals}")
        require(not list(self._path.glob("*/outputs/twice")), "a trial ran twice at once")
        require(not list(self._path.parent.glob(f"{self._name}.*")), "the sweep was started twice")
        self._await(lambda: not self._slurm.admin("squeue -h"), "the chain of jobs to end")
        self._await(lambda: not self._laptop.on_login_node(), "the login node to be left")

    def _await(self, condition, what):
        until = time.monotonic() + PATIENCE_S
        while not condition():
            require(time.monotonic() < until, f"waited in vain for {what}: {self.export}")
            time.sleep(0.2)

    def _kill_launch(self):
        with self.launch() as client:
            time.sleep(self._rng.uniform(0.3, 1.5))
            client.kill()
        return True

    def _cut_launch(self):
        with self.launch():
            time.sleep(self._rng.uniform(0.3, 1.5))
            self._sshd.hang_up()
        return True

    def _kill_controller(self):
        holder = last_holder(Folder(self._path).journal)
        is_ours = f"grep -qa runward /proc/{holder.pid}/cmdline"
        return self._slurm.run("sh", "-c", f"{is_ours} && kill -9 {holder.pid}").returncode == 0

    def _running(self, column):
        found = self._slurm.admin(f"squeue -h -p main -t RUNNING -o {column}").split()
        return self._rng.choice(found) if found else None

    def _to_a_job(self, command):
        job = self._running("%i")
        return job and self._slurm.run("sh", "-c", f"{command} {job}").returncode == 0

    def _take_node_down(self):
        if node := self._running("%N"):
            with self._slurm.node_down(node):
                time.sleep(self._rng.uniform(0, 2))
        return node

    def _preempt(self):
        intrude = "sbatch -p urgent -N 2 --exclusive -o /dev/null --wrap true"
        return self._running("%i") and self._slurm.admin(intrude)

    def _stop_scheduler(self):
        with self._slurm.controller_stopped():
            time.sleep(self._rng.uniform(1, 5))
        return True

    def _pause(self):
        for words in (["pause"], ["resume", "--detach"]):
            command = self._laptop.runward(*words, f"lab:{self._name}")
            with self._laptop.popen(*command, stdout=subprocess.DEVNULL) as client:
                require(client.wait(PATIENCE_S) == 0, f"{words[0]} has failed")
            time.sleep(self._rng.uniform(0, 2))
        return True


def campaign(faults, seed):
    rng, tally, started, deck = random.Random(seed), Counter(), time.monotonic(), []
    with Slurm() as slurm:
        sshd = Sshd(slurm)
        laptop = Laptop(sshd, max_jobs=2, workers_per_node=2, grace_period_s=1)
        laptop.write("train.py", SCRIPT)
        while tally.total() - tally["sweeps"] < faults:
            sweep = Sweep(laptop, sshd, f"s{tally['sweeps']}", rng)
            tally["sweeps"] += 1
            try:
                _upset(sweep, deck, tally, rng)
                sweep.check()
            except Violation as violation:
                log = (laptop.workdir / f"runs/s{tally['sweeps'] - 1}/controller.log").read_text()
                print(f"{log[-6000:]}\nlaptop: seed {seed} FAILED: {violation}", file=sys.stderr)
                return False
    counts = ", ".join(f"{count} {name}" for name, count in tally.most_common())
    print(f"laptop: {counts} ({time.monotonic() - started:.0f} s)")
    return True


def _upset(sweep, deck, tally, rng):
    """A launch is upset, and made again as a person would. After it, nobody resumes anything."""
    of_launch = [name for name in sweep.faults if "launch" in name]
    fault = rng.choice(of_launch)
    tally[fault] += sweep.faults[fault]()
    with sweep.launch() as client:
        require(client.wait(PATIENCE_S) == 0, "the launch has failed")
    for _ in range(8):
        time.sleep(rng.uniform(2, 6))
        if sweep.export["exit_code"]:
            return
        if not deck:
            deck += rng.sample([name for name in sweep.faults if name not in of_launch], 6)
        if sweep.faults[deck[-1]]():
            print(time.strftime("%X"), deck[-1], file=sys.stderr)
            tally[deck.pop()] += 1
