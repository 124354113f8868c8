from contextlib import suppress

import psutil
import pytest

from tests.dashboard.browsing import browser, page, tab  # noqa: F401
from tests.dashboard.kit import MARKUP, ODD_NAME, Site


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """Tests leave its ended runs as they are, and give new names to any that they add."""
    site = Site(tmp_path_factory.mktemp("site"))
    try:
        site.make("ended", ODD_NAME, MARKUP)
        (site.storage / "damaged/journal").mkdir(parents=True)
        (site.storage / "damaged/journal/000001.jsonl").write_text("not a journal\n")
        yield site
    finally:
        while left := site.lab.processes():
            for process in left:
                with suppress(psutil.Error):
                    process.kill()
        site.server.wait()
    assert "UNPICKLED" not in site.server.output
    assert "Traceback" not in site.server.output, site.server.output


@pytest.fixture(scope="session")
def crowded(site):
    """Adds the run "saver" and the sweep "wide"."""
    site.make("crowded")
