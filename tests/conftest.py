import os
from contextlib import suppress

import psutil
import pytest
from hypothesis import settings

from support import MARK, Lab
from tests.trackers.offline import OFFLINE

pytest_plugins = ["clusters.fixtures"]

for _name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
    del os.environ[_name]  # They may lead to the developer's own tracker.
os.environ.update(OFFLINE)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """Runs go to a storage folder of the test's own, and nothing that it starts outlives it."""
    lab = Lab(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RUNWARD_STORAGE", str(lab.storage))
    monkeypatch.setenv(MARK, str(tmp_path))
    for name in ("RUNWARD_PRINT_ERRORS", "RUNWARD_FULL_TRACEBACKS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_PROFILE"):  # With these, readers ask a run's URL.
        monkeypatch.delenv(name, raising=False)
    yield lab
    while left := lab.processes():
        for process in left:
            with suppress(psutil.Error):
                process.kill()
    for program in lab.programs:
        program.process.wait()
