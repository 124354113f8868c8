"""One run of the model, seen from outside: its export, its folder and its processes."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from runward import runs

MARK = "RUNWARD_CHAOS_MARK"
_REPOSITORY = Path(__file__).parent.parent


class Subject:
    def __init__(self, home, name):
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

    def export(self):
        if self.exists:
            return runs.get(self.path).export()
        return {"status": None, "detail": "", "attempts": [], "checkpoints": []}

    def fit(self):
        self._start("chaos.model", self.name)

    def resume(self):
        self._start("runward", "resume", self.name)

    def wake(self):
        runs.get(self.path).resume()

    def note(self, text):
        with self.log.open("a") as log:
            print(f"chaos: {text}", file=log)

    def _start(self, module, *arguments):
        self.note(" ".join([module, *arguments]))
        with self.log.open("ab") as log:
            self.controller = psutil.Popen(
                [sys.executable, "-m", module, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=_REPOSITORY,
                env=os.environ | self._env,
                start_new_session=True,
            )

    def generations(self):
        """The controller, the agent, the fork server, and the workers and validations."""
        found = [[self.controller]]
        for _ in range(3):
            found.append([child for parent in found[-1] for child in _children(parent)])
        return found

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


def _children(process):
    with suppress(psutil.NoSuchProcess):
        return [child for child in process.children() if child.name() != "sleep"]
    return []
