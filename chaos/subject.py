"""One run of the model, seen from outside: its export, its folder and its processes."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from runward import runs

MARK = "RUNWARD_CHAOS_MARK"
REPOSITORY = Path(__file__).parent.parent


class Subject:
    module = "chaos.model"

    def __init__(self, site, home, name):
        self.site = site
        self.name, self.path, self.log = name, home / name, home / f"{name}.txt"
        self.scratch = home / "tmp"
        self.scratch.mkdir(exist_ok=True)
        self._env = {
            "RUNWARD_STORAGE": str(home),
            "TMPDIR": str(self.scratch),
            MARK: str(self.path),
        }
        self.controller = None

    @property
    def exists(self):
        return (self.path / "journal" / "000001.jsonl").exists()

    @property
    def is_committing(self):
        with suppress(FileNotFoundError):
            return any(self.path.glob("staging/*/*"))
        return False

    def export(self):
        if self.exists:
            return runs.get(self.path).export()
        return {"status": None, "detail": "", "attempts": [], "checkpoints": []}

    def fit(self):
        self.controller = self._start(self.module, self.site.name, self.name)

    def resume(self):
        self.controller = self.command("resume")

    def command(self, verb):
        return self._start("runward", verb, self.name)

    def wake(self):
        runs.get(self.path).resume()

    def note(self, text):
        with self.log.open("a") as log:
            print(f"chaos, at {time.strftime('%X')}: {text}", file=log)

    def _start(self, module, *arguments):
        self.note(" ".join([module, *arguments]))
        with self.log.open("ab") as log:
            return psutil.Popen(
                [sys.executable, "-m", module, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=REPOSITORY,
                env=os.environ | self._env,
                start_new_session=True,
            )

    def cast(self, ranks):
        """The processes that go by each name. `ranks` has the pid of each rank, if it is known.

        "group" is no victim: it is the ranks with all their ancestors.
        """
        agents = self.site.agents(self)
        servers = [server for agent in agents for server in children(agent)]
        workers = [worker for server in servers for worker in children(server)]
        lineages = {
            rank: _lineage(worker)
            for worker in workers
            for rank, pid in ranks.items()
            if worker.pid == pid
        }
        return {
            "rank": [worker for worker in workers if worker.pid in ranks.values() or not ranks],
            "validation": [each for each in workers if ranks and each.pid not in ranks.values()],
            "fork server": servers,
            "agent": agents,
            "lead agent": [agent for agent in agents if agent in lineages.get(0, ())],
            "follower agent": [agent for agent in agents if agent in lineages.get(2, ())],
            "actor": [
                parent for agent in agents for parent in _lineage(agent)[1:2] if _acts(parent)
            ],
            "controller": [self.controller],
            "everything": [self.controller, *agents, *servers, *workers],
            "every process": [self.controller, *self.others()] if self.site.is_cluster else [],
            "group": [process for lineage in lineages.values() for process in lineage],
        }

    def others(self):
        """Every live process of this run but its controller, whoever its parent now is."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(MARK) == str(self.path):
                    found.append(process)
        return [process for process in found if process.pid != self.controller.pid]

    def clear_up(self):
        kill([self.controller])
        self.controller.wait()
        while left := self.others():
            kill(left)


def kill(processes):
    """Returns how many were still there to be killed."""
    killed = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                process.kill()
                killed += 1
    return killed


def stop_for(processes, seconds, meanwhile):
    """Suspend the processes, and return what `meanwhile()` gives, or False if one had gone."""
    try:
        for process in processes:
            process.suspend()
        outcome = meanwhile()
        time.sleep(seconds if processes else 0)
        return outcome
    except psutil.NoSuchProcess:
        return False
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def agents_among(processes):
    """srun has the agent's command among its arguments too."""
    found = []
    for process in processes:
        with suppress(psutil.Error):
            command = " ".join(process.cmdline())
            if command.startswith(sys.executable) and "runward._agent.main" in command:
                found.append(process)
    return found


def _lineage(process):
    with suppress(psutil.NoSuchProcess):
        return [process, *process.parents()]
    return []


def _acts(process):
    with suppress(psutil.Error):
        return process.name().startswith("ray::AgentActor")
    return False


def children(process):
    with suppress(psutil.NoSuchProcess):
        return [child for child in process.children() if child.name() != "sleep"]
    return []
