"""`python -m chaos`: kill a run's processes at random, and check that nothing is lost."""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path
from random import Random

from chaos.checks import Reference, Violation
from chaos.driver import Driver, Tally
from chaos.subject import Subject


def main():
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, metavar="N")
    parser.add_argument("--seed", type=int, default=0, metavar="S")
    arguments = parser.parse_args()
    home, started = Path(tempfile.mkdtemp(prefix="runward-chaos-")), time.monotonic()
    random, tally = Random(arguments.seed), Tally()
    subject = Subject(home, "undisturbed")
    try:
        Driver(subject, None, random, Tally()).run(faults=0)
        reference = Reference(subject)
        while tally.victims.total() < arguments.faults:
            tally.counts["runs"] += 1
            subject = Subject(home, f"run-{tally.counts['runs']}")
            Driver(subject, reference, random, tally).run(arguments.faults)
            tally.counts["checkpoints read"] += reference.check_whole(subject)
            reference.check_result(subject)
            shutil.rmtree(subject.path)
            shutil.rmtree(subject.scratch)
            if sys.stderr.isatty():
                print(f"{tally.victims.total()} faults", end="\r", file=sys.stderr)
    except Violation as violation:
        sys.exit(
            f"FAILED after {tally.victims.total()} faults: {violation}\n"
            f"The run is in {subject.path}, and what was done to it in {subject.log}"
        )
    shutil.rmtree(home)
    print(summary(tally, arguments.seed, time.monotonic() - started))


def summary(tally, seed, took_s):
    def listed(counter):
        return ", ".join(f"{name} {count}" for name, count in counter.most_common())

    counts = tally.counts
    return (
        f"{tally.victims.total()} faults in {counts['runs']} runs, with {counts['resumes']} "
        f"resumes (seed {seed}, {took_s:.0f} s)\n"
        f"  killed:  {listed(tally.victims)}\n"
        f"  when:    {listed(tally.moments)}\n"
        f"  checked: {counts['checkpoints read']} checkpoints whole, "
        f"{counts['statuses read']} statuses true\n"
        "Every run ended with the undisturbed run's weights and checkpoints, bit for bit, "
        "and left no process."
    )


if __name__ == "__main__":
    main()
