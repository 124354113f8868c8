import re
import tarfile
import zipfile
from importlib.metadata import PathDistribution

import pytest
from packaging.requirements import Requirement

from runward._values.words import needs_extra
from tests.docs.pages import PAGES, ROOT
from tests.install.kit import MARKS

pytestmark = MARKS


@pytest.fixture
def distribution(wheel):
    (info,) = (path for path in zipfile.Path(wheel).iterdir() if path.name.endswith(".dist-info"))
    return PathDistribution(info)


@pytest.fixture
def extras(distribution):
    """The packages that each adds."""
    requirements = [each for each in map(Requirement, distribution.requires) if each.marker]
    return {
        extra: {each.name for each in requirements if each.marker.evaluate({"extra": extra})}
        for extra in distribution.metadata.get_all("Provides-Extra")
    }


def test_the_wheel_has_every_file_of_the_package_and_no_other(distribution):
    source = (path for path in (ROOT / "src").rglob("*") if path.is_file())
    wanted = {str(path.relative_to(ROOT / "src")) for path in source if path.suffix != ".pyc"}
    assert {str(path) for path in distribution.files if ".dist-info/" not in str(path)} == wanted
    assert {"runward/py.typed", "runward/_dashboard/static/uplot/LICENSE"} < wanted


def test_the_wheel_has_the_licence_and_the_entry_points(distribution):
    assert distribution.read_text("licenses/LICENSE") == (ROOT / "LICENSE").read_text()
    select = distribution.entry_points.select
    assert select(group="console_scripts").names == {"runward"}
    plugins = {entry.name for entry in select(group="runward.schedulers") if entry.load()}
    assert plugins == {"direct", "lsf", "pbs", "sge", "slurm"}


def test_the_sdist_holds_no_environments_tools_or_caches(sdist):
    with tarfile.open(sdist) as archive:
        names = [name for name in archive.getnames() if "/tests/release/format-1/" not in name]
    parts = {part for name in names for part in name.split("/")}
    assert {p for p in parts if p.startswith(".")} == {".ci", ".gitattributes", ".gitignore"}
    assert not parts & {"__pycache__", "site-packages", "dist"}


def test_the_extra_all_is_the_others_and_asks_no_index_for_runward(extras):
    everything = extras.pop("all")
    assert everything == set().union(*extras.values())
    assert not everything & {"runward", "torch"}


def test_the_advice_names_the_packages_of_each_extra(extras):
    for extra in extras.keys() - {"all"}:
        named = re.search(r"pip install ([\w -]+)\)$", needs_extra("it", extra))[1]
        assert set(named.split()) == extras[extra]


def test_nothing_advises_fetching_runward_by_name():
    by_name = re.compile(r"""install\s+(-\S+\s+)*["']?runward(?![\w\[\],]* @)""")
    paths = [*(page.path for page in PAGES), *ROOT.glob("src/**/*.py"), *ROOT.glob("examples/*.py")]
    assert [path for path in paths if by_name.search(path.read_text())] == []
