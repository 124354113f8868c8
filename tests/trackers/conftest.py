import os
import shutil
import subprocess
import sys

import pytest

from tests.trackers.kit import Store
from tests.trackers.wandb_server import Server


@pytest.fixture(autouse=True)
def _in_lab(lab, monkeypatch, pytestconfig):
    """Scripts can import the kit, and the clients find none of the developer's settings."""
    paths = [str(pytestconfig.rootpath), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
    for name in ("NETRC", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(lab.path / f".{name.lower()}"))


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """MLflow takes seconds to make its tables."""
    path = tmp_path_factory.mktemp("mlflow") / "empty.db"
    make = f"import mlflow; mlflow.MlflowClient('sqlite:///{path}').search_experiments()"
    subprocess.run([sys.executable, "-c", make], check=True, cwd=path.parent)
    return path


@pytest.fixture
def store(lab, empty_database, monkeypatch):
    path = shutil.copy(empty_database, lab.path / "store.db")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{path}")
    return Store(path)


@pytest.fixture
def server():
    with Server() as server:
        yield server
        server.shutdown()
