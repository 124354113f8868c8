"""An elastic `State` under attack: resized, killed and warned at random moments, and all at once.

Each run must end with the weights of a fixed, undisturbed one, within 1e-5. A resize that nothing
else upsets may cost no step.
"""

import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path
from random import Random

from chaos.campaign import deal
from chaos.checks import Violation, require
from chaos.state import PATIENCE_S, SETTINGS, await_steps, strike
from chaos.subject import REPOSITORY
from tests.state.runs import elastic, fit, logged, trainer

DECK = {"resize": 12, "resize and rank": 4, "resize and warning": 2, "rank": 3, "agent": 1}
SIZES, FAULTS_IN_A_RUN = range(1, 5), 20


def campaign(count, seed):
    started, random, dealt = time.monotonic(), Random(seed), Counter()
    faults, runs, worst = deal(DECK, count, random), 0, 0.0
    os.environ["PYTHONPATH"] = os.pathsep.join([str(REPOSITORY), *sys.path])
    home = os.environ["RUNWARD_STORAGE"] = tempfile.mkdtemp(prefix="runward-chaos-")
    try:
        with chdir(home):
            while faults:
                own = [faults.popleft() for _ in range(min(FAULTS_IN_A_RUN, len(faults)))]
                worst = max(worst, _one_run(f"run-{runs}", own, random, dealt))
                runs += 1
    except Violation as violation:
        print(
            f"elastic: FAILED after {dealt.total()} faults: {violation}. See {home}",
            file=sys.stderr,
        )
        return False
    shutil.rmtree(home)
    listed = ", ".join(f"{name} {number}" for name, number in dealt.most_common())
    print(
        f"elastic: {dealt.total()} faults in {runs} runs (seed {seed}, "
        f"{time.monotonic() - started:.0f} s)\n  faults:  {listed}\n"
        f"  no weight differed from a fixed run's by more than {worst:.1e}"
    )
    return True


def _one_run(name, faults, random, dealt):
    """Returns the largest difference in the weights."""
    run = trainer(elastic, (SIZES[0], SIZES[-1]), name, SETTINGS, step_s=0.05).start()
    try:
        attempt = await_steps(run, name, 0, 0)
        for fault in faults:
            require(attempt, f"{name} ended {run.status}")
            time.sleep(random.uniform(0, 0.05))
            before = len(logged("begun", run=name))
            if fault.startswith("resize"):
                run.resize(size := random.choice([n for n in SIZES if n != attempt["size"]]))
            if fault != "resize":
                strike(fault.split()[-1], [worker["pid"] for worker in attempt["workers"]], random)
            attempt = await_steps(run, name, attempt["number"], before)
            while attempt and fault.startswith("resize") and attempt["size"] != size:
                attempt = await_steps(run, name, attempt["number"], before)
            steps = logged("begun", run=name)[before - 1 :]
            require(
                fault != "resize" or len({*steps}) == len(steps), f"{name}: a resize cost a step"
            )
            dealt[fault] += 1
        Path("end.gate").touch()
        require(run.wait(PATIENCE_S) == "FINISHED", f"{name} ended {run.status}")
    finally:
        run.abort()
    Path("end.gate").unlink()
    upset = run.result().return_value
    calm = fit(elastic, 2, f"calm-{name}", max_steps=upset["steps"]).return_value
    worst = max(abs(a - b) for a, b in zip(upset["weights"], calm["weights"], strict=True))
    require(worst <= 1e-5, f"{name} has weights that differ by {worst:.1e}")
    return worst
