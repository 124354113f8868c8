"""Clean virtual environments. They fetch packages, which no other test does."""

import os
import sys
from pathlib import Path

import pytest

UV = Path(sys.executable).with_name("uv")
FETCH_S = 400
MARKS = [pytest.mark.xdist_group("install"), pytest.mark.timeout(2 * FETCH_S)]
"""One pytest worker builds the wheel, and a slow network fails nothing."""
KEEP_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}
"""Nothing is compiled as it is installed, and every process would do it again."""

TRAIN = """
import os, sys, tempfile
import runward
from runward import train, tune

assert runward.__file__.startswith(sys.prefix), runward.__file__

def loop(config):
    for step in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            with open(f"{folder}/weights", "w") as file:
                file.write(f"step {step}")
            train.report({"loss": config["x"] / step}, train.Checkpoint(folder))

def fit(workers=1, **settings):
    return train.DataParallelTrainer(
        loop,
        train_loop_config={"x": 6},
        scaling_config=train.ScalingConfig(num_workers=workers),
        run_config=train.RunConfig("run", **settings),
    ).fit()

"""


class Environment:
    def __init__(self, lab, path):
        self.lab, self.path = lab, path
        self.python, self.runward = path / "bin/python", path / "bin/runward"
        self.env = {"PATH": f"{path}/bin:{os.environ['PATH']}", "PYTHONPATH": ""}
        self.env |= KEEP_BYTECODE
        lab.start(UV, "venv", "--python", sys.executable, path).wait(0)

    def install(self, requirement):
        self.lab.start(UV, "pip", "install", "--python", self.python, requirement).wait(0, FETCH_S)

    def shell(self, script, cwd="."):
        """Its `pip` is lent from outside, which spares installing and compiling one."""
        pip = f'pip() {{ "{sys.executable}" -m pip --python "{self.python}" "$@"; }}'
        script = f'{pip}\ncd "{cwd}"\n{script}'
        # Setting this one to 0 is how pip's environment spells --no-compile.
        self.lab.start("bash", "-ec", script, PIP_COMPILE="0", **self.env).wait(0, FETCH_S)

    def run(self, source):
        """The last line that a program prints. It has the names of TRAIN."""
        program = self.lab.start(self.python, self.lab.write(TRAIN + source), **self.env)
        return program.wait(0).output.splitlines()[-1]

    def start_cli(self, *arguments):
        return self.lab.start(self.runward, *arguments, **self.env)

    def packages(self):
        found = self.path.glob("lib/*/site-packages/*.dist-info")
        return {path.name.partition("-")[0].lower().replace("_", "-") for path in found}
