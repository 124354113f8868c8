import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from tests.docs.pages import ROOT
from tests.install.kit import UV, Environment


@pytest.fixture(scope="session")
def outside():
    """A folder away from the checkout, which a sandbox's user can read."""
    with tempfile.TemporaryDirectory(prefix="install-") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture(scope="session")
def dist(outside):
    """uv builds the wheel from the sdist."""
    build = [UV, "build", "--quiet", "--python", sys.executable, "--out-dir", outside / "dist"]
    subprocess.run([*build, ROOT], check=True)
    return outside / "dist"


@pytest.fixture(scope="session")
def wheel(dist):
    (path,) = dist.glob("*.whl")
    return path


@pytest.fixture(scope="session")
def sdist(dist):
    (path,) = dist.glob("*.tar.gz")
    return path


@pytest.fixture
def clone(lab, sdist):
    """A repository of what is in the sdist, so that it has changes that aren't committed yet."""
    with tarfile.open(sdist) as archive:
        archive.extractall(lab.path, filter="data")
    path = lab.path / sdist.name.removesuffix(".tar.gz")
    git = "git -c user.name=Ada -c user.email=ada@example.org"
    script = f"cd {path.name}; git init -q; git add .; {git} commit -qm All"
    lab.start("sh", "-ec", script, GIT_CONFIG_GLOBAL="/dev/null").wait(0)
    return path


@pytest.fixture
def environment(lab, outside):
    """A new virtual environment, with nothing in it."""
    path = Path(tempfile.mkdtemp(dir=outside))
    path.chmod(0o755)
    yield Environment(lab, path)
    shutil.rmtree(path)
