"""Running out of memory is called that, and isn't retried unless asked."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from survival.kit import export, failures, fit, program

from support import eventually

LIMIT_BYTES = 300 * 1024 * 1024
GREEDY = """
    def loop():
        if rank() == 1 and first_time("grew"):
            hoard = [b"x" * 2**24 for _ in range(64)]
        barrier()
    """


@pytest.fixture
def cgroup(lab):
    """The file that admits a process to a small memory cgroup, inside the one that we are in."""
    try:
        lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        own = {controllers: group.lstrip("/") for _, controllers, group in lines}
        old = "memory" in own
        parent = Path("/sys/fs/cgroup", *(["memory", own["memory"]] if old else [own[""]]))
        path = parent / f"runward-test-{os.getpid()}"
        path.mkdir()
    except (OSError, KeyError) as error:
        pytest.skip(f"no memory cgroup can be made here: {error!r}")
    try:
        (path / ("memory.limit_in_bytes" if old else "memory.max")).write_text(str(LIMIT_BYTES))
    except OSError as error:
        path.rmdir()
        pytest.skip(f"a new cgroup can't limit memory here: {error!r}")
    with suppress(OSError):
        (path / ("memory.swappiness" if old else "memory.swap.max")).write_text("0")
    yield path / "cgroup.procs"
    for process in lab.processes():
        process.kill()
    eventually(lambda: not (path / "cgroup.procs").read_text())
    path.rmdir()


def fit_in(cgroup, lab, source, expect):
    script = lab.write(program(source))
    enter = 'echo $$ > "$0" && exec "$@"'
    return lab.start("sh", "-c", enter, cgroup, sys.executable, script).wait(expect).output


def test_the_kernels_kill_is_called_out_of_memory(lab, cgroup):
    output = fit_in(cgroup, lab, GREEDY + "\n    trainer(loop).fit()", expect=1)
    assert "rank 1 was killed by the kernel for running out of memory" in output
    assert "retry_on=[MemoryError]" in output
    assert export()["exit_code"]["status"] == 110
    assert failures() == [("OUT_OF_MEMORY", "not_retried")]
    assert "Use less memory" in lab.cli("why", "r").output


def test_the_advice_makes_it_retried_and_a_later_kill_is_not_taken_for_it(lab, cgroup):
    source = """
    def twice():
        loop()
        if rank() == 1 and first_time("killed"):
            die()

    trainer(twice, retry_on=[MemoryError]).fit()
    """
    fit_in(cgroup, lab, GREEDY + source, expect=0)
    assert failures() == [("OUT_OF_MEMORY", "restart"), ("WORKER_LOST", "restart")]


@pytest.mark.parametrize("error", ["MemoryError()", 'RuntimeError("CUDA out of memory. Tried")'])
def test_an_exception_can_say_so_too(lab, error):
    fit(lab, f"def loop(): raise {error}\ntrainer(loop, workers=1).fit()", expect=1)
    assert failures() == [("OUT_OF_MEMORY", "not_retried")]
