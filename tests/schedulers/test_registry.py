import importlib.metadata
from pathlib import Path

import pytest

from runward import schedulers
from runward._model.errors import UsageError


@pytest.fixture
def plugins(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    (info := tmp_path / "site_plugins-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: site-plugins\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[runward.schedulers]\n"
        "flux = runward.schedulers._lsf:Lsf\n"
        "broken = no_such_module:Plugin\n"
        "wrong = pathlib:Path\n"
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
