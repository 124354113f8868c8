import pytest

from jobs.desk import Desk


@pytest.fixture
def on_direct(lab):
    return Desk(lab, "direct")


@pytest.fixture
def on_slurm(slurm, lab):
    return Desk(lab, "slurm", slurm)


@pytest.fixture
def on_sge(sge, lab):
    return Desk(lab, "sge", sge)


@pytest.fixture
def on_ssh(slurm, sshd, lab):
    return Desk(lab, "slurm", slurm, sshd.host)


@pytest.fixture(params=["direct", "slurm", "sge", "ssh"])
def desk(request):
    return request.getfixturevalue(f"on_{request.param}")
