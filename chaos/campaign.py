"""Run after run on one site, until all the faults are dealt."""

import shutil
import socket
import sys
import time
from collections import deque
from pathlib import Path
from random import Random

from chaos.checks import Reference, Violation
from chaos.driver import Driver, Tally
from chaos.sites import SITES, Local
from chaos.subject import Subject


def campaign(site, home, count, seed):
    """Returns whether nothing was found. On every site, the result to match is a local run's."""
    started, random, tally = time.monotonic(), Random(seed), Tally()
    faults = deal(site.deck, count, random)
    subject = Subject(Local(), home, "undisturbed")
    try:
        Driver(subject, None, random, Tally()).run(faults=())
        reference = Reference(subject)
        while faults:
            tally.counts["runs"] += 1
            subject = Subject(site, home, f"run-{tally.counts['runs']}")
            Driver(subject, reference, random, tally).run(faults)
            tally.counts["checkpoints read"] += reference.check_whole(subject)
            reference.check_result(subject)
            shutil.rmtree(subject.path)
            shutil.rmtree(subject.scratch)
            if sys.stderr.isatty():
                print(f"{tally.faults.total()} faults", end="\r", file=sys.stderr)
    except Violation as violation:
        print(
            f"{site.name}: FAILED after {tally.faults.total()} faults: {violation}\n"
            f"The run is in {subject.path}, and what was done to it in {subject.log}",
            file=sys.stderr,
        )
        return False
    print(f"{site.name}: {summary(tally, seed, time.monotonic() - started)}", flush=True)
    return True


def deal(deck, count, random):
    """From one shuffled deck after another, so that even a short campaign has every fault."""
    cards = []
    while len(cards) < count:
        cards += random.sample(list(deck), sum(deck.values()), counts=deck.values())
    return deque(cards[:count])


def summary(tally, seed, took_s):
    def listed(counter):
        return ", ".join(f"{name} {count}" for name, count in counter.most_common())

    counts = tally.counts
    return (
        f"{tally.faults.total()} faults in {counts['runs']} runs, with {counts['resumes']} "
        f"resumes (seed {seed}, {took_s:.0f} s)\n"
        f"  faults:  {listed(tally.faults)}\n"
        f"  when:    {listed(tally.moments)}\n"
        f"  checked: {counts['checkpoints read']} checkpoints whole, "
        f"{counts['statuses read']} statuses true\n"
        "Every run ended with the undisturbed run's weights and checkpoints, bit for bit, "
        "never ran a rank twice at once, and left nothing behind."
    )


if __name__ == "__main__":  # In a cluster's sandbox.
    name, home, count, seed, fd = sys.argv[1:]
    with socket.socket(fileno=int(fd)) as outside, outside.makefile("rw") as line:
        sys.exit(not campaign(SITES[name](line), Path(home), int(count), int(seed)))
