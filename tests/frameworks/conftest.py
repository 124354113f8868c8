import os
import subprocess
import sys

import pytest

from clusters.fixtures import unavailable

FETCH = """
from huggingface_hub import snapshot_download

wanted = ["config.json", "model.safetensors", "tokenizer*.json", "special_tokens_map.json"]
snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=wanted)
"""


@pytest.fixture(autouse=True)
def _in_lab(lab, monkeypatch, pytestconfig):
    """Every test here runs in the lab, where workers can import the kit, and stays offline."""
    paths = [str(pytestconfig.rootpath), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(scope="session")
def hub_model():
    """The example's model, in the hub client's own cache."""
    fetch = subprocess.run([sys.executable, "-c", FETCH], capture_output=True, text=True)
    if fetch.returncode:
        unavailable(f"the model can't be fetched from the hub: {fetch.stderr.strip()[-300:]}")
