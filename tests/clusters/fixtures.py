"""A cluster starts when a test first needs it, and is emptied after each test.

A test skips if this machine can't run its cluster, and fails if RUNWARD_REQUIRE_CLUSTERS is 1.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NoReturn

import pytest

from clusters.gridengine import GridEngine
from clusters.ray import Ray
from clusters.s3 import S3
from clusters.sandbox import Sandbox, Unavailable
from clusters.slurm import Slurm
from clusters.sshd import Sshd

WITH_RAY = pytest.mark.xdist_group("ray")
"""Keeps tests on one pytest worker, so that only one Ray cluster is started."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    for item in items:
        if "ray_cluster" in item.fixturenames:
            item.add_marker(WITH_RAY)


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item: pytest.Item, nextitem: pytest.Item | None) -> None:
    """An idle Ray uses the CPU, so it ends with its group, where xdist keeps that together."""
    goes_on = nextitem and WITH_RAY.mark in nextitem.iter_markers()
    if item.config.getoption("loadgroup", False) and not goes_on:
        _stop_ray()


@cache
def _shared_ray() -> Ray:
    with skip_if_unavailable():
        return Ray().__enter__()


def _stop_ray() -> None:
    if _shared_ray.cache_info().currsize:
        _shared_ray().__exit__()
        _shared_ray.cache_clear()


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


@pytest.fixture(scope="session")
def shared_ray() -> Iterator[Callable[[], Ray]]:
    yield _shared_ray
    _stop_ray()


@pytest.fixture(scope="session")
def s3_in() -> Callable[[Sandbox], S3]:
    """Gives a sandbox's S3 server, as in `s3_in(slurm)`. It lasts as long as the sandbox."""

    @cache
    def server(sandbox: Sandbox) -> S3:
        with skip_if_unavailable():
            return S3(sandbox)

    return server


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
def own_slurm() -> Iterator[Callable[..., Slurm]]:
    """Starts a cluster for this test alone, with `Slurm`'s arguments and no accounting."""
    with skip_if_unavailable(), ExitStack() as clusters:

        def start(kind: type[Slurm] = Slurm, **arguments: Any) -> Slurm:
            with skip_if_unavailable():
                return clusters.enter_context(kind(accounting=False, **arguments))

        yield start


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
def ray_cluster(shared_ray: Callable[[], Ray]) -> Iterator[Ray]:
    cluster = shared_ray()
    yield cluster
    cluster.reset()


@pytest.fixture
def s3(sandbox: Sandbox, s3_in: Callable[[Sandbox], S3]) -> S3:
    """The server in `sandbox`."""
    return s3_in(sandbox)


@pytest.fixture
def sandbox() -> Iterator[Sandbox]:
    """A machine with no scheduler, for this test alone."""
    with skip_if_unavailable(), Sandbox() as machine:
        yield machine
