"""A map under attack, on this machine or on the tests' Slurm.

Each run must end ERRORED with just its bad tasks failed and, once they are mended, FINISHED. No
task that has a value may be begun again, and no value may change.
"""

import shutil
import socket
import sys
import time
from collections import Counter
from pathlib import Path
from random import Random

import msgspec

from chaos import sites
from chaos.campaign import deal
from chaos.checks import TERMINAL, Violation, require
from chaos.driver import PATIENCE_S
from chaos.subject import Subject, children, kill, stop_for
from chaos.tasks import BAD, ITEMS
from runward import runs
from runward._core.task_queue import positions
from runward._model import tasks as t
from runward._store.folder import Folder
from runward._store.snapshot import Snapshot
from runward.runs._values import results_of

STOPPED = "stopped "
TASKS_BETWEEN_FAULTS = 100
"""A task that meets fault after fault fails, as it should."""


class Local(sites.Local):
    faults = 300
    deck = {
        "executor": 6,
        "worker": 6,
        "every worker": 2,
        "stopped worker": 2,
        "stopped controller": 1,
        "stopped controller + worker": 2,
        "fork server": 1,
        "agent": 2,
        "controller": 3,
        "everything": 1,
        "pause": 1,
        "abort": 1,
    }


class Slurm(sites.Slurm):
    faults = 100
    deck = Local.deck | {
        "executor": 2,
        "worker": 2,
        "controller + worker": 2,
        "controller + agent": 1,
        "node down": 1,
        "preemption": 1,
        "time limit": 2,
        "scheduler outage": 1,
    }

    def _training(self):
        jobs = map(str.split, self.reservations())
        return next((job for job, *_, state in jobs if state == "RUNNING"), None)


SITES = {site.name: site for site in (Local, Slurm)}


class MapSubject(Subject):
    module = "chaos.tasks"

    def cast(self):
        agents = self.site.agents(self)
        servers = [server for agent in agents for server in children(agent)]
        workers = [worker for server in servers for worker in children(server)]
        executors = [executor for worker in workers for executor in children(worker)]
        return {
            "executor": executors,
            "worker": workers,
            "every worker": workers,
            "fork server": servers,
            "agent": agents,
            "controller": [self.controller],
            "everything": [self.controller, *agents, *servers, *workers, *executors],
        }

    def begun(self):
        log = self.scratch / "begun"
        return [int(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    def values(self):
        """Those that are recorded by now, pickled, by item."""
        results = results_of(Snapshot.read(Folder(self.path)))
        return {at: results[at].value for at in results.order if at not in results.failed}

    def successes(self):
        """How often the task log has each item's."""
        counts, decoder = Counter(), msgspec.json.Decoder(t.LogHeader | t.LogLine)
        for file in self.path.glob("results/index-*.jsonl"):
            for line in map(decoder.decode, file.read_bytes().split(b"\n")[:-1]):
                if isinstance(line, t.Recorded) and line.chunk:
                    counts.update(positions(line.chunk.ranges))
                    counts.subtract(failure.position for failure in line.chunk.failures)
        return counts


class Driver:
    """Sees one map to its end."""

    def __init__(self, subject, random, dealt):
        self._subject, self._random, self._dealt = subject, random, dealt
        self._values, self._checked = {}, 0
        self._is_upset = False
        """The controller has been given a reason to end before the map does."""

    def run(self, faults):
        """Returns how many calls were made beyond one for each task that is not bad."""
        subject = self._subject
        subject.fit()
        try:
            while faults and self._await_tasks():
                if self._strike(faults[0].split(" + ")):
                    subject.note(faults[0])
                    self._dealt[faults.popleft()] += 1
                self._check_values()
            self._watch(lambda: False)
            self._check_end("ERRORED", BAD.keys())
            (subject.scratch / "mended").touch()
            before = len(subject.begun())
            subject.resume()
            self._watch(lambda: False)
            self._check_end("FINISHED", set())
            again = subject.begun()[before:]
            require(sorted(again) == sorted(BAD), f"the last resume ran {again}")
        finally:
            subject.clear_up()
        return sum(item not in BAD for item in subject.begun()) - (ITEMS - len(BAD))

    def _await_tasks(self):
        """Returns False if the map has ended first."""
        wanted = len({*self._subject.begun()}) + TASKS_BETWEEN_FAULTS
        goes_on = self._watch(lambda: len({*self._subject.begun()}) >= wanted)
        time.sleep(self._random.uniform(0, 0.5))
        return goes_on

    def _strike(self, blows):
        subject, cast, random = self._subject, self._subject.cast(), self._random
        if blows[0] in subject.site.upsets:
            return subject.site.upsets[blows[0]](random)
        if blows[0] in ("pause", "abort"):
            self._is_upset |= blows[0] == "abort"
            return subject.command(blows[0]).wait(PATIENCE_S) == 0
        doomed, sleepers = [], []
        for blow in blows:
            if not (found := cast[blow.removeprefix(STOPPED)]):
                return False
            chosen = found if blow.startswith("every") else [random.choice(found)]
            (sleepers if blow.startswith(STOPPED) else doomed).extend(chosen)
        has_landed = stop_for(sleepers, random.uniform(0, 1), lambda: not doomed or kill(doomed))
        if subject.controller in doomed:
            self._is_upset = True
            subject.controller.wait()
            if subject.site.outlives_controller:  # Its jobs go on alone for a while.
                time.sleep(random.uniform(0, subject.site.start_up_s))
        return has_landed

    def _watch(self, condition):
        """Keep the map going until the condition holds. Returns False if it has ended first."""
        subject, until, begun = self._subject, 0.0, None
        while True:
            has_left, export = subject.controller.poll() is not None, subject.export()
            if has_left and export["status"] in ("FINISHED", "ERRORED"):
                return False
            if has_left:
                require(self._is_upset, f"the controller has left the map {export['status']}")
                self._is_upset = False
                self._random.choice([subject.fit, subject.resume])()
            elif export["status"] == "PAUSED":
                subject.wake()
            elif export["status"] not in TERMINAL and condition():
                return True
            if begun != (begun := len(subject.begun())):
                until = time.monotonic() + PATIENCE_S
            require(time.monotonic() < until, f"the map is stuck: {export['detail']}")
            time.sleep(0.1)

    def _check_values(self):
        """What is begun after a look at the values is checked against them at the next look."""
        subject = self._subject
        values, begun = subject.values(), subject.begun()
        again = self._values.keys() & begun[self._checked :]
        require(not again, f"these had values, and were run again: {sorted(again)}")
        require(self._values.items() <= values.items(), "a value was lost or changed")
        twice = [mark.name.removeprefix("twice-") for mark in subject.scratch.glob("twice-*")]
        require(not twice, f"these tasks ran twice at once: {twice}")
        self._values, self._checked = values, len(begun)

    def _check_end(self, status, bad):
        subject, export = self._subject, self._subject.export()
        values, good = runs.get(subject.path).values(), {*range(ITEMS)} - bad
        require(export["status"] == status, f"it has not ended {status}: {export['detail']}")
        require(values.errors.keys() == bad, f"{[*values.errors]} failed: {export['detail']}")
        counts = export["tasks"]["done"], export["tasks"]["failed"]
        require(counts == (len(good), len(bad)), f"it counts {counts}: {export['detail']}")
        require(all(values[item][0] == item for item in good), "an item has another's value")
        require(subject.successes() == Counter(good), "a result was recorded twice")
        require(not (alive := subject.others()), f"{status}, while these were alive: {alive}")
        held = subject.site.reservations()
        require(not held, f"{status}, while the cluster still had {held}")
        self._check_values()


def campaign(site, home, count, seed):
    """Returns whether nothing was found."""
    started, random, dealt = time.monotonic(), Random(seed), Counter()
    faults, maps, again = deal(site.deck, count, random), 0, 0
    try:
        while faults:
            maps += 1
            subject = MapSubject(site, home, f"map-{maps}")
            again += Driver(subject, random, dealt).run(faults)
            shutil.rmtree(subject.path)
            shutil.rmtree(subject.scratch)
    except Violation as violation:
        print(
            f"map-{site.name}: FAILED after {dealt.total()} faults: {violation}\n"
            f"The run is in {subject.path}, and what was done to it in {subject.log}",
            file=sys.stderr,
        )
        return False
    listed = ", ".join(f"{name} {number}" for name, number in dealt.most_common())
    print(
        f"map-{site.name}: {dealt.total()} faults in {maps} maps of {ITEMS} tasks (seed {seed}, "
        f"{time.monotonic() - started:.0f} s)\n  faults:  {listed}\n"
        f"  {again} unrecorded tasks were run again, and no recorded one. Only the bad ones failed",
        flush=True,
    )
    return True


if __name__ == "__main__":  # In a cluster's sandbox.
    name, home, count, seed, fd = sys.argv[1:]
    with socket.socket(fileno=int(fd)) as outside, outside.makefile("rw") as line:
        sys.exit(not campaign(SITES[name](line), Path(home), int(count), int(seed)))
