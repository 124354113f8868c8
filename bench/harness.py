"""Starting programs, and taking turns among those that are compared."""

import importlib.util
import itertools
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from bench import loopback
from bench.program import Failed, Program

PROGRAMS = Path(__file__).resolve().parent / "programs"


class Skipped(Exception):
    """The program can't be run here."""


@dataclass
class Command:
    argv: list
    env: dict = field(default_factory=dict)
    isolated: bool = False
    """It must run in a network namespace of its own."""
    needs: str | None = None
    """The package without which it is skipped."""


def python(*arguments, **options):
    return Command([sys.executable, *arguments], **options)


def program(name, config, **options):
    """One of `programs/`."""
    return python(PROGRAMS / f"{name}.py", json.dumps(config), **options)


def runward_cli(*arguments):
    return Command([Path(sysconfig.get_path("scripts"), "runward"), *arguments])


# The four launchers. Each runs a function of `programs/workloads.py`, which is given `config`.


def runward_train(workload, workers=2, **config):
    return program("runward_train", config | {"workload": workload, "workers": workers})


def ray_train(workload, workers=2, env=None, **config):
    config |= {"workload": workload, "workers": workers}
    return program("ray_train", config, env=env or {}, isolated=True, needs="ray")


def runward_run(workload, workers=2, **config):
    return runward_cli("run", *_script(workload, workers, config | {"api": "runward.train"}))


def torchrun(workload, workers=2, **config):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return python(*launcher, *_script(workload, workers, config), isolated=True, needs="torch")


def _script(workload, workers, config):
    options = [f"--nproc-per-node={workers}", f"--max-restarts={config.get('restarts', 0)}"]
    return [*options, PROGRAMS / "script.py", json.dumps(config | {"workload": workload})]


@dataclass
class Contender:
    """`take()` returns figures by name: each a number, or a list of samples."""

    name: str
    take: Callable
    repeats: int = 1
    is_peer: bool = False
    samples: dict = field(default_factory=lambda: defaultdict(list))
    failures: list = field(default_factory=list)
    skipped: str = ""


class Bench:
    def __init__(self, scratch, *, quick, peers):
        self._scratch, self._quick, self._peers = scratch, quick, peers
        self._numbers = itertools.count()

    def size(self, full, quick):
        return quick if self._quick else full

    def contender(self, name, take, *arguments, repeats=1, peer=False):
        """One whose figures come from `take(bench, *arguments)`."""
        return Contender(name, lambda: take(self, *arguments), self.size(repeats, 1), peer)

    def interleave(self, *contenders):
        """Spread each one's repeats over the same span, so that drift in the machine hits all."""
        turns = [
            ((repeat + 0.5) / contender.repeats, contender)
            for contender in contenders
            if self._peers or not contender.is_peer
            for repeat in range(contender.repeats)
        ]
        for _, contender in sorted(turns, key=lambda turn: turn[0]):
            _take_turn(contender)

    @contextmanager
    def start(self, command, timeout_s=120):
        """Yields the `Program`, and afterwards ends whatever is left of it."""
        if command.needs and importlib.util.find_spec(command.needs) is None:
            raise Skipped(f"{command.needs} is not installed")
        if command.isolated and (obstacle := loopback.obstacle()):
            raise Skipped(f"no loopback-only network namespace can be made ({obstacle})")
        folder = self._scratch / str(next(self._numbers))
        folder.mkdir()
        argv, env = command.argv, _environment(folder) | command.env
        with ExitStack() as stack:
            if command.isolated:
                argv, env = [*loopback.PREFIX, *argv], env | loopback.environment(folder / "home")
                # Ray's sockets go here, and a socket's path must be short.
                env["RAY_TMPDIR"] = stack.enter_context(tempfile.TemporaryDirectory(prefix=""))
            yield stack.enter_context(Program(argv, folder, env, timeout_s))


def wall_time(bench, command):
    """A `take` for the seconds from a process's start to its exit."""
    with bench.start(command) as started:
        return {"wall_s": started.wait()}


def noted(bench, command, *keys):
    """A `take` for a program that does its own timing."""
    with bench.start(command, timeout_s=180) as started:
        started.wait()
        return {key: started.values(key) for key in keys}


def _take_turn(contender):
    figures = {}
    try:
        figures = contender.take()
    except Failed as failure:
        figures = failure.figures
        contender.failures.append(str(failure))
    except Skipped as reason:
        contender.skipped = str(reason)
    for key, value in figures.items():
        contender.samples[key] += value if isinstance(value, list) else [value]


def _environment(folder):
    """Without the caller's settings for those that are measured, such as a cluster's address."""
    unwanted = ("RAY_", "RUNWARD_", "PYTHON")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    return kept | {"RUNWARD_STORAGE": str(folder / "runs"), "PYTHONPATH": str(PROGRAMS)}


def compile_bytecode():
    """So that nobody is timed compiling. Some packages ship files that don't compile."""
    ours = importlib.util.find_spec("runward").submodule_search_locations
    folders = [sysconfig.get_path("purelib"), *ours, PROGRAMS]
    subprocess.run(
        [sys.executable, "-m", "compileall", "-qq", "-j0", *folders],
        capture_output=True,
        timeout=600,
    )
