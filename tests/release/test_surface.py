import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["surface", "stored"])
def test_what_was_promised_still_holds(lab, pytestconfig, name):
    """To add to it on purpose: `python -m tests.release.NAME > tests/release/NAME.txt`."""
    root, pinned = str(pytestconfig.rootpath), Path(__file__).with_name(f"{name}.txt")
    listing = lab.start(sys.executable, "-m", f"tests.release.{name}", PYTHONPATH=root).wait(0)
    assert listing.output.splitlines() == pinned.read_text().splitlines()
