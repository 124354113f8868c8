"""A user's workplace on each backend, with what a test may expect of that backend."""

import json
import sys
import textwrap
from pathlib import Path

from support import eventually
from workplace import Workplace

IMPORTS = """\
import json, os, signal, subprocess, sys, time

from project import *
from runward import train, tune
from runward.train.collective import all_gather, barrier, broadcast_from_rank_zero

"""


class Site(Workplace):
    """Its run is called `run`, and its programs have the names of `project`."""

    backend: str
    nodes = 2
    outlives_controller = False

    def __init__(self, lab, sandbox=None):
        super().__init__(lab, sandbox, "run")
        self.env["BACKEND"] = self.backend
        self.write("project.py", Path(__file__).with_name("project.py").read_text())

    def launch(self, source):
        return self.start(sys.executable, self.write("main.py", IMPORTS + textwrap.dedent(source)))

    def open_gate(self, name):
        self.write(name)

    def at_gate(self, name, count=1):
        """Wait until so many processes have come to the gate, and return their pids."""

        def arrived():
            export = self.export()
            assert not export.get("exit_code"), export
            return len(self.lines(f"at-{name}")) >= count

        eventually(arrived, f"{count} at the gate {name!r}")
        return self.notes(f"at-{name}")

    def notes(self, name):
        return [json.loads(line) for line in self.lines(name)]

    def checkpoints(self):
        """The step and status of each that is kept."""
        return [(kept["metrics"]["step"], kept["status"]) for kept in self.export()["checkpoints"]]

    def failures(self):
        """For each attempt that failed, the exit code's name, the ranks and the decision."""
        failures = filter(None, (attempt["failure"] for attempt in self.export()["attempts"]))
        return [(failure["name"], failure["ranks"], failure["decision"]) for failure in failures]

    def worker_pids(self):
        """Those of ranks 0 and 1, once the export has both."""

        def both():
            workers = self.until("RUNNING")["attempts"][-1]["workers"]
            pids = {worker["rank"]: worker["pid"] for worker in workers}
            return pids.keys() == {0, 1} and [pids[0], pids[1]]

        return eventually(both, "both workers to be in the export")

    def signal(self, pid, name):
        """A sandbox has pids of its own, so it is the user's shell that signals them."""
        self.shell(f"kill -s {name} {pid}")

    def alive(self, pids):
        table = (line.split() for line in self.shell("ps -A -o pid= -o stat=").splitlines())
        return [int(pid) for pid, state in table if int(pid) in pids and state[0] != "Z"]

    def reservations(self):
        """The jobs or placement groups that the backend itself says the user has."""
        return []

    def leftovers(self):
        return [*self.lab.processes(), *self.reservations()]


class OnLocal(Site):
    backend = "local"
    nodes = 1


class OnToy(OnLocal):
    """A backend from another package: one module, and the entry point that registers it."""

    backend = "toy"

    def __init__(self, lab):
        super().__init__(lab)
        package = lab.path / "site-packages"
        (package / "toy-1.dist-info").mkdir(parents=True)
        (package / "toy-1.dist-info/METADATA").write_text("Name: toy\nVersion: 1\n")
        (package / "toy-1.dist-info/entry_points.txt").write_text(
            "[runward._backends]\ntoy = toy:Toy"
        )
        (package / "toy.py").write_text(Path(__file__).with_name("toy.py").read_text())
        self.env["PYTHONPATH"] = str(package)


class OnSlurm(Site):
    backend = "slurm"
    outlives_controller = True

    def reservations(self):
        return self.shell("squeue -h -o '%i %j %T'").splitlines()


class OnHosts(OnSlurm):
    """The runs are on storage that each host mounts for itself. The test sees it as it truly is."""

    def __init__(self, lab, sandbox):
        super().__init__(lab, sandbox)
        self.storage = sandbox.folder(sandbox.shared)


class OnRay(Site):
    backend = "ray"

    def reservations(self):
        return self.sandbox.in_use()["placement_groups"]
