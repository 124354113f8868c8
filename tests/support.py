"""Driving real programs from tests."""

import json
import os
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil

MARK = "RUNWARD_TEST_MARK"
PATIENCE_S = float(os.environ.get("RUNWARD_TEST_PATIENCE_S", 90))


def eventually(condition, what="a condition", timeout_s=PATIENCE_S):
    """Wait until `condition()` is true, and return what it gave."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        if waited > timeout_s:
            raise TimeoutError(f"waited {timeout_s:g} s for {what}")
        # Some conditions run a command, so a long wait asks less often.
        time.sleep(min(0.02 + waited / 50, 0.1))
    return value


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def marked_processes(mark):
    """The live processes that were started with this mark in their environment."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(MARK) == mark:
                found.append(process)
    return found


class Program:
    """A process in its own session, whose stdout and stderr go to one file."""

    def __init__(self, argv, log, env):
        self._log = log
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                [str(argument) for argument in argv],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                env=os.environ | env,
                start_new_session=True,
            )
        self.pid = self.process.pid

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def returncode(self):
        return self.process.returncode

    def wait(self, expect=None, timeout_s=PATIENCE_S):
        self.process.wait(timeout_s)
        assert expect in (None, self.returncode), f"exit {self.returncode}:\n{self.output}"
        return self

    def wait_for(self, text):
        eventually(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output, self.output


class Lab:
    """A test's working directory and storage, and the programs that it starts there."""

    def __init__(self, path: Path):
        self.path, self.storage = path, path / "runs"
        self.programs = []

    def write(self, source, name="main.py"):
        (self.path / name).write_text(textwrap.dedent(source).lstrip("\n"))
        return self.path / name

    def start(self, *argv, **env):
        program = Program(argv, self.path / f"output-{len(self.programs)}.txt", env)
        self.programs.append(program)
        return program

    def start_python(self, source, *arguments, **env):
        return self.start(sys.executable, self.write(source), *arguments, **env)

    def python(self, source, *arguments, expect=0, **env):
        return self.start_python(source, *arguments, **env).wait(expect)

    def start_cli(self, *arguments, **env):
        return self.start(sys.executable, "-m", "runward", *arguments, **env)

    def cli(self, *arguments, expect=0, **env):
        return self.start_cli(*arguments, **env).wait(expect)

    def export(self, run):
        return json.loads(self.cli("status", run, "--json").output)

    def processes(self):
        """Whatever this test started, however indirectly, that is still alive."""
        return marked_processes(str(self.path))
