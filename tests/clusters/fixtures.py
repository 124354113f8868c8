"""A cluster starts when a test first needs it, and its queue is emptied after each test.

A test skips if this machine can't run its cluster, and fails if RUNWARD_REQUIRE_CLUSTERS is 1.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import pytest

from clusters.gridengine import GridEngine
from clusters.sandbox import Sandbox, Unavailable
from clusters.slurm import Slurm
from clusters.sshd import Sshd


def unavailable(reason: str) -> NoReturn:
    if os.environ.get("RUNWARD_REQUIRE_CLUSTERS") == "1":
        pytest.fail(f"RUNWARD_REQUIRE_CLUSTERS is set, but: {reason}", pytrace=False)
    pytest.skip(reason)


@contextmanager
def skip_if_unavailable() -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        unavailable(str(error))


@pytest.fixture(scope="session")
def shared_slurm() -> Iterator[Slurm]:
    with skip_if_unavailable(), Slurm() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def shared_sge() -> Iterator[GridEngine]:
    with skip_if_unavailable(), GridEngine() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def shared_sshd(shared_slurm: Slurm) -> Sshd:
    with skip_if_unavailable():
        return Sshd(shared_slurm)


@pytest.fixture
def slurm(shared_slurm: Slurm) -> Iterator[Slurm]:
    yield shared_slurm
    shared_slurm.cancel_all()


@pytest.fixture
def slurm_with_memory_limits(slurm: Slurm) -> Slurm:
    if not slurm.limits_memory:
        unavailable("Slurm's memory limits need a writable cgroup v1 memory controller")
    return slurm


@pytest.fixture
def slurm_without_accounting() -> Iterator[Slurm]:
    """A cluster for this test alone, which may do to it what it likes."""
    with skip_if_unavailable(), Slurm(accounting=False) as cluster:
        yield cluster


@pytest.fixture
def sge(shared_sge: GridEngine) -> Iterator[GridEngine]:
    yield shared_sge
    shared_sge.cancel_all()


@pytest.fixture
def sshd(slurm: Slurm, shared_sshd: Sshd) -> Iterator[Sshd]:
    """The login node of `slurm`."""
    yield shared_sshd
    shared_sshd.hang_up()


@pytest.fixture
def sandbox() -> Iterator[Sandbox]:
    """A machine with no scheduler, for this test alone."""
    with skip_if_unavailable(), Sandbox() as machine:
        yield machine
