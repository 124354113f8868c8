import sys
from pathlib import Path

PINNED = Path(__file__).with_name("surface.txt")


def test_the_public_surface_is_what_was_promised(lab, pytestconfig):
    """To add to it on purpose: `python -m tests.release.surface > tests/release/surface.txt`."""
    root = str(pytestconfig.rootpath)
    listing = lab.start(sys.executable, "-m", "tests.release.surface", PYTHONPATH=root).wait(0)
    assert listing.output.splitlines() == PINNED.read_text().splitlines()
