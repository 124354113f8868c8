"""`State` under attack: real DDP on three and four ranks, killed and warned at random moments.

Each run must end with the bits of an undisturbed one, on every rank. A fault that leaves survivors
may cost one step, and a warning none.
"""

import itertools
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir, suppress
from random import Random

import psutil

from chaos.campaign import deal
from chaos.checks import Violation, require
from chaos.subject import REPOSITORY, kill
from tests.state.runs import fit, logged, trainer

DECK = {"rank": 40, "two ranks": 6, "warning": 6, "every rank": 3, "agent": 1}
MAY_COST = {"rank": 1, "two ranks": 1, "warning": 0}
SHAPES = [
    {"workers": 3, "loader_workers": 1, "report_every": 17},
    {"workers": 4},
    {"workers": 3, "width": 768, "has_own": False},  # Too large to be copied after each step.
]
COMMON = {"epochs": 60, "save_every": None}
SETTINGS = {"max_preemption_failures": -1}
PATIENCE_S = 120


def campaign(count, seed):
    started, random, dealt = time.monotonic(), Random(seed), Counter()
    faults, runs, again = deal(DECK, count, random), 0, 0
    os.environ["PYTHONPATH"] = os.pathsep.join([str(REPOSITORY), *sys.path])
    home = os.environ["RUNWARD_STORAGE"] = tempfile.mkdtemp(prefix="runward-chaos-")
    try:
        with chdir(home):
            calm = [fit(name=f"calm-{at}", **COMMON, **shape) for at, shape in enumerate(SHAPES)]
            while faults:
                name, at = f"run-{runs}", runs % len(SHAPES)
                run = trainer(name=name, settings=SETTINGS, **COMMON, **SHAPES[at]).start()
                try:
                    again += _attack(run, name, faults, random, dealt)
                    run.wait(PATIENCE_S)
                    result = run.result()
                finally:
                    if run.status not in ("FINISHED", "ERRORED"):
                        run.abort()
                require(result.status == "FINISHED", f"{name} ended {result.status}")
                require(result.return_value == calm[at].return_value, f"{name} has other bits")
                runs += 1
    except Violation as violation:
        print(
            f"state: FAILED after {dealt.total()} faults: {violation}. See {home}", file=sys.stderr
        )
        return False
    shutil.rmtree(home)
    listed = ", ".join(f"{name} {number}" for name, number in dealt.most_common())
    print(
        f"state: {dealt.total()} faults in {runs} runs (seed {seed}, "
        f"{time.monotonic() - started:.0f} s)\n  faults:  {listed}\n"
        f"  {again} steps were begun again after the faults that left survivors"
    )
    return True


def _attack(run, name, faults, random, dealt):
    """Returns the steps that were made again after the faults that have a limit."""
    total, attempt = 0, await_steps(run, name, 0, 0)
    while faults and attempt:
        time.sleep(random.uniform(0, 0.05))
        fault, before = faults[0], len(logged("begun", run=name))
        if not strike(fault, [worker["pid"] for worker in attempt["workers"]], random):
            break
        dealt[faults.popleft()] += 1
        attempt = await_steps(run, name, attempt["number"], before)
        steps = logged("begun", run=name)[before - 1 :]
        again = sum(one + 1 - two for one, two in itertools.pairwise(steps) if two <= one)
        require(again <= MAY_COST.get(fault, again), f"{name}: {fault} cost {again} steps")
        total += again * (fault in MAY_COST)
    return total


def await_steps(run, name, after_attempt, after_steps):
    """Wait until a later attempt has made a few steps. Returns it, or None at the run's end."""
    until = time.monotonic() + PATIENCE_S
    while (export := run.export())["status"] not in ("FINISHED", "ERRORED"):
        require(time.monotonic() < until, f"{name} is stuck: {export['detail']}")
        attempt = (export["attempts"] or [{"workers": []}])[-1]
        steps = logged("begun", run=name)
        if not (attempt["workers"] and attempt["number"] > after_attempt):
            after_steps = len(steps)
        elif len(steps) > after_steps + 2 and steps[-1] == max(steps):
            return attempt
        time.sleep(0.02)
    return None


def strike(fault, pids, random):
    with suppress(psutil.NoSuchProcess):
        ranks = [psutil.Process(pid) for pid in random.sample(pids, len(pids))]
        if fault == "warning":
            ranks[0].send_signal(signal.SIGUSR1)
            return True
        if fault == "agent":
            return kill(ranks[0].parents()[1:2])
        return kill(ranks[: {"rank": 1, "two ranks": 2}.get(fault)])
    return False
