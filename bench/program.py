"""One program under measurement, with all its descendants. Only one runs at a time."""

import ctypes
import json
import os
import select
import subprocess
import time
from contextlib import suppress

import psutil

MIB = 2**20
_PR_SET_CHILD_SUBREAPER = 36


class Failed(Exception):
    """The program did not do all that it was meant to."""

    figures = {}
    """Those that it gave before it failed."""


class Notes:
    """What a program has noted in its folder: see `programs/probe.py`."""

    def __init__(self, folder):
        self.folder = folder

    def notes(self, key):
        *lines, _ = (self.folder / "notes.jsonl").read_text().split("\n")
        return [note for note in map(json.loads, lines) if key in note]

    def values(self, key):
        return [note[key] for note in self.notes(key)]


class Program(Notes):
    """Its folder is its working directory."""

    def __init__(self, argv, folder, env, timeout_s):
        # Orphans come to this process, so that none escapes being counted and then ended.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        super().__init__(folder)
        self._timeout_s = timeout_s
        (folder / "notes.jsonl").touch()
        with (folder / "output.txt").open("wb") as output:
            self._started = time.monotonic()
            self._process = subprocess.Popen(
                [str(argument) for argument in argv],
                cwd=folder,
                env=env | {"BENCH_FOLDER": str(folder)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.pid = self._process.pid
        self._exit = os.pidfd_open(self.pid)  # `Popen.wait` with a timeout polls, every 50 ms.

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        os.close(self._exit)
        until = time.monotonic() + 30
        while left := self.processes():
            if time.monotonic() > until:
                raise RuntimeError(f"these processes will not end: {left}")
            for process in left:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(left, timeout=1)

    @property
    def output(self):
        return (self.folder / "output.txt").read_text(errors="replace")

    def processes(self, *, but=()):
        return [each for each in psutil.Process().children(recursive=True) if each.pid not in but]

    def total(self, quantity, *, but=()):
        """The sum of `quantity(process)`, leaving out the pids in `but`."""
        found = 0
        for process in self.processes(but=but):
            with suppress(psutil.NoSuchProcess):
                found += quantity(process)
        return found

    def wait(self, expect=0):
        """Returns the seconds from its start to its exit."""
        if not self._has_ended(self._left_s()):
            raise self.failure(f"not done in {self._timeout_s} s")
        took_s = time.monotonic() - self._started
        if self._process.wait() != expect:
            raise self.failure(f"exit {self._process.returncode}")
        return took_s

    def await_hold(self, name, workers):
        """Wait until so many workers are in `probe.hold(name)`, and return their pids."""
        while len(pids := self.values(name)) < workers:
            if self._has_ended(0.05) or not self._left_s():
                raise self.failure(f"its workers never got to {name!r}")
        return pids

    def await_output(self, text):
        while text not in self.output:
            if self._has_ended(0.005) or not self._left_s():
                raise self.failure(f"it never printed {text!r}")

    def release(self, name):
        (self.folder / name).touch()

    def failure(self, what):
        lines = self.output.strip().splitlines()
        telling = [line for line in lines if "Error" in line] or lines or ["no output"]
        return Failed(f"{what}; {telling[-1].strip()[:120]}")

    def _left_s(self):
        return max(0, self._started + self._timeout_s - time.monotonic())

    def _has_ended(self, within_s):
        return bool(select.select([self._exit], [], [], within_s)[0])
