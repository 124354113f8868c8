import subprocess
import sys

import pytest

from clusters.laptop import Laptop
from runward import runs
from runward._model.errors import RunNotFoundError
from support import MARK, Program, eventually


class OnLaptop(Program):
    def __init__(self, laptop, argv, log, env):
        self._log = log
        with log.open("wb") as file:
            self.process = laptop.popen(*argv, env=env, stdout=file, stderr=subprocess.STDOUT)


class Desk(Laptop):
    """The laptop, and the test's own view of the cluster."""

    def __init__(self, sshd, lab):
        super().__init__(sshd)
        self.sshd, self.lab = sshd, lab

    def start(self, *argv, **env):
        log = self.lab.path / f"output-{len(self.lab.programs)}.txt"
        self.lab.programs.append(OnLaptop(self, argv, log, env | {MARK: str(self.lab.path)}))
        return self.lab.programs[-1]

    def cli(self, *arguments, expect=0):
        return self.start(*self.runward(*arguments)).wait(expect).output

    def python(self, source):
        self.write("main.py", source)
        return self.start(sys.executable, "main.py").wait(0).output

    def export(self, name):
        try:
            return runs.get(self.workdir / "runs" / name).export()
        except RunNotFoundError:
            return {"status": None, "exit_code": None, "attempts": []}

    def until_ended(self, name):
        return eventually(lambda: (now := self.export(name))["exit_code"] and now)

    def queue(self):
        return self.sandbox.admin("squeue -h -o '%i %j %T'").splitlines()


@pytest.fixture
def desk(sshd, lab):
    return Desk(sshd, lab)
