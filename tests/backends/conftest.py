import pytest

from backends.kit import OnLocal, OnRay, OnSlurm, OnToy
from clusters.fixtures import WITH_RAY


@pytest.fixture
def on_local(lab):
    return OnLocal(lab)


@pytest.fixture
def on_toy(lab):
    return OnToy(lab)


@pytest.fixture
def on_slurm(slurm, lab):
    return OnSlurm(lab, slurm)


@pytest.fixture
def on_ray(ray_cluster, lab):
    return OnRay(lab, ray_cluster)


@pytest.fixture(params=["local", "slurm", pytest.param("ray", marks=WITH_RAY)])
def site(request):
    return request.getfixturevalue(f"on_{request.param}")
