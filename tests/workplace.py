"""A user's folder and shell, in a sandbox or on this machine, and the runs that they start."""

import os
import subprocess
import sys
import textwrap

from clusters.sandbox import UID
from runward import runs
from runward._model.errors import RunNotFoundError
from support import MARK, Program, eventually


class Inside(Program):
    """A program that the user of a sandbox runs."""

    def __init__(self, sandbox, argv, log, cwd, env):
        self._log = log
        with log.open("wb") as file:
            self.process = sandbox.popen(
                *argv, cwd=cwd, env=env, stdout=file, stderr=subprocess.STDOUT
            )


class Workplace:
    """`name` is the run that is meant when a test names none."""

    def __init__(self, lab, sandbox, name):
        self.lab, self.sandbox, self.name = lab, sandbox, name
        self.path = sandbox.folder() if sandbox else lab.path
        self.storage = self.path / "runs"
        search_path = (sandbox.env if sandbox else os.environ)["PATH"]
        self.env = {
            "PATH": f"{self.path}/bin:{search_path}",
            "XDG_CONFIG_HOME": str(self.path),
            MARK: str(lab.path),
        }

    def write(self, name, content=""):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            content = textwrap.dedent(content).lstrip("\n").encode()
        path.write_bytes(content)
        if self.sandbox:
            for part in (path, *path.parents):
                if part.is_relative_to(self.path):
                    os.chown(part, UID, UID)
        return path

    def lines(self, name):
        path = self.path / name
        return path.read_text().splitlines() if path.exists() else []

    def start(self, *argv, **env):
        log = self.lab.path / f"output-{len(self.lab.programs)}.txt"
        env = self.env | {"RUNWARD_STORAGE": str(self.storage)} | env
        if self.sandbox:
            program = Inside(self.sandbox, argv, log, self.path, env)
        else:
            program = Program(argv, log, env)
        self.lab.programs.append(program)
        return program

    def shell(self, command):
        return self.start("sh", "-c", command).wait(0).output.strip()

    def python(self, source):
        return self.start(sys.executable, self.write("main.py", source)).wait(0)

    def start_cli(self, *arguments, **env):
        return self.start(sys.executable, "-m", "runward", *arguments, **env)

    def cli(self, *arguments, expect=0):
        return self.start_cli(*arguments).wait(expect)

    def export(self, name=None):
        try:
            return runs.get(self.storage / (name or self.name)).export()
        except RunNotFoundError:
            return {"status": None, "detail": "", "attempts": []}

    def until(self, status=None, detail="", name=None):
        def reached():
            export = self.export(name)
            if status in (None, export["status"]) and detail in export["detail"]:
                return export
            assert not export.get("exit_code"), export
            return None

        return eventually(reached)

    def ending(self, name=None):
        export = self.export(name)
        return export["status"], export["exit_code"]["name"]
