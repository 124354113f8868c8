import os

import pytest


@pytest.fixture
def lab(lab, monkeypatch, pytestconfig):
    """Its programs can import `tests.tune.kit`, and it has no GPU unless a test gives it one."""
    root = pytestconfig.rootpath
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(root), str(root / "tests")]))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return lab
