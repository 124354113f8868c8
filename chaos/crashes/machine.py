"""A machine with a disk that can be recorded, failed and restored. It needs root, for FUSE."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from chaos.checks import Violation, require
from chaos.crashes import power, promises
from chaos.subject import MARK, REPOSITORY, kill
from runward._store.folder import is_run

HERE = Path(__file__).parent
PATIENCE_S = 100


class Machine:
    def __init__(self, home: Path, subject):
        self.subject, self._home, self.disk = subject, home, home / "disk"
        self.log = home / "output.txt"
        for folder in ("disk", "project", "bin", "tmp"):
            (home / folder).mkdir(parents=True)
        shutil.copy(HERE / "subjects.py", home / "project")
        for name in ("sbatch", "squeue", "sacct", "scancel", "scontrol", "sinfo", "srun"):
            (home / "bin" / name).symlink_to(HERE / "bin/slurm")
        self._boot = 0

    @contextmanager
    def recording(self, **settings):
        """Yields a list, which afterwards has the changes and the count of each operation."""
        back, log, recorded = self._home / "back", self._home / "changes", []
        shutil.rmtree(back, ignore_errors=True)
        back.mkdir()
        self.restore(())
        settings = json.dumps({"has_links": self.subject != "run", **settings})
        command = [sys.executable, "-m", "chaos.crashes.disk", back, self.disk, log, settings]
        with subprocess.Popen(command, cwd=REPOSITORY) as server:
            while not self.disk.is_mount():
                require(server.poll() is None, "the disk can't be mounted")
                time.sleep(0.01)
            try:
                (self.disk / power.OUTSIDE).mkdir()
                yield recorded
            finally:
                self._end_processes()
                subprocess.run(["umount", "--lazy", self.disk], check=True)
        recorded += pickle.loads(log.read_bytes())

    def restore(self, found):
        """Start again with these files. The jobs that were running have lost their node."""
        self._boot += 1
        shutil.rmtree(self.disk)
        self.disk.mkdir()
        power.restore(found, self.disk)
        self.log.write_text("")

    def run_subject(self):
        """The first controller of `run` is killed, so that a takeover is among the changes."""
        if self.subject == "run":
            self._python("subjects.py", self.subject, "doomed")
        return self._python("subjects.py", self.subject)

    def recover(self):
        """`resume` is the harder way, since it has only the run's own copy of the code."""
        if is_run(self.disk / promises.RUN):
            self._python("-m", "runward", "resume", "r")
        else:
            self._python("subjects.py", self.subject)
        self._end_processes()

    def _python(self, *arguments):
        env = os.environ | {
            "PATH": f"{self._home}/bin:{os.environ['PATH']}",
            "PYTHONPATH": f"{HERE}/site:{REPOSITORY}/src",
            "RUNWARD_STORAGE": str((self.disk / promises.RUN).parent),
            "OUTSIDE": str(self.disk / power.OUTSIDE),
            "BOOT": str(self._boot),
            "TMPDIR": str(self._home / "tmp"),
            MARK: str(self._home),
        }
        with self.log.open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            command, cwd = [sys.executable, *arguments], self._home / "project"
            try:
                return subprocess.call(command, cwd=cwd, env=env, timeout=PATIENCE_S, **streams)
            except subprocess.TimeoutExpired:
                self._end_processes()
                raise Violation("it is stuck") from None

    def _end_processes(self):
        while True:
            ours = []
            for process in psutil.process_iter():
                with suppress(psutil.Error):
                    ours += [process] * (process.environ().get(MARK) == str(self._home))
            if not kill(ours):
                return
