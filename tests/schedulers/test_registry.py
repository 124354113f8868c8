import importlib.metadata
from pathlib import Path

import pytest

from runward import schedulers
from runward._core.pool.placement import Node
from runward._model.errors import UsageError
from runward.schedulers._registry import allocations_of


@pytest.fixture
def plugins(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    (info := tmp_path / "site_plugins-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: site-plugins\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[runward.schedulers]\n"
        "flux = runward.schedulers._lsf:Lsf\n"
        "mine = site_slurm:Mine\n"
        "broken = no_such_module:Plugin\n"
        "wrong = pathlib:Path\n"
    )
    (tmp_path / "site_slurm.py").write_text(
        "from runward.schedulers._slurm import Slurm\nclass Mine(Slurm): ..."
    )
    monkeypatch.syspath_prepend(tmp_path)


def test_a_built_in_needs_no_scan(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delattr(importlib.metadata, "entry_points")
    assert schedulers.get("slurm").job_id_variable == "SLURM_JOB_ID"


@pytest.mark.usefixtures("plugins")
def test_a_plugin_is_found_by_its_entry_point() -> None:
    assert schedulers.get("flux").job_id_variable == "LSB_JOBID"


@pytest.mark.usefixtures("plugins")
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("SLRUM", "did you mean 'slurm'"),
        ("torque", "did you mean 'pbs'"),
        ("xyz", "there are: broken, direct, flux, lsf"),
        ("broken", "won't load: No module"),
        ("wrong", "not a subclass"),
    ],
)
def test_a_name_that_gives_no_scheduler_says_why(name: str, message: str) -> None:
    with pytest.raises(UsageError, match=message):
        schedulers.get(name)


@pytest.mark.usefixtures("plugins")
def test_a_plugin_that_subclasses_slurm_inherits_its_allocations() -> None:
    assert allocations_of("mine").spans_nodes
    assert "srun --nodes=2" in allocations_of("mine").on_each_node(2, {})
    assert not allocations_of("flux").spans_nodes


@pytest.mark.usefixtures("plugins")
@pytest.mark.parametrize("name", ["not-installed", "broken"])
def test_an_agent_whose_python_lacks_the_plugin_still_knows_its_node(name: str) -> None:
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2"}
    node = {"SLURM_NODEID": "1", "SLURMD_NODENAME": "b", "SLURM_CPUS_ON_NODE": "4"}
    assert allocations_of(name).place(job | node) == (1, "b", Node(4))
    assert allocations_of(name).place({}) == (0, None, None)
