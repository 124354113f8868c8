import os

import pytest


@pytest.fixture(autouse=True)
def _in_lab(lab, monkeypatch, pytestconfig):
    """Every test here runs in the lab, where scripts can import the kit."""
    paths = [str(pytestconfig.rootpath), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
