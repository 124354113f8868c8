from contextlib import ExitStack
from functools import cache

import pytest

from backends.kit import OnHosts, OnLocal, OnRay, OnSlurm, OnToy
from clusters.fixtures import WITH_RAY, skip_if_unavailable
from clusters.hosts import SlurmOnHosts


@pytest.fixture
def on_local(lab):
    return OnLocal(lab)


@pytest.fixture
def on_toy(lab):
    return OnToy(lab)


@pytest.fixture
def on_slurm(slurm, lab):
    return OnSlurm(lab, slurm)


@pytest.fixture(scope="session")
def hosts_with_lag():
    """Gives a cluster of separate hosts for each length of their caches."""
    with ExitStack() as clusters:

        @cache
        def cluster(lag_s):
            with skip_if_unavailable():
                return clusters.enter_context(SlurmOnHosts(accounting=False, lag_s=lag_s))

        yield cluster


def _on_hosts(cluster, lab):
    yield OnHosts(lab, cluster)
    cluster.cancel_all()


@pytest.fixture
def on_lag_3(hosts_with_lag, lab):
    yield from _on_hosts(hosts_with_lag(3), lab)


@pytest.fixture
def on_lag_30(hosts_with_lag, lab):
    yield from _on_hosts(hosts_with_lag(30), lab)


@pytest.fixture
def on_ray(ray_cluster, lab):
    return OnRay(lab, ray_cluster)


@pytest.fixture(params=["local", "slurm", pytest.param("ray", marks=WITH_RAY)])
def site(request):
    return request.getfixturevalue(f"on_{request.param}")
