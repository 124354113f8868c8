import re

import pytest

from tests.docs.pages import PAGES, ROOT

_LINK = re.compile(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)")


def anchors(path):
    headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target, anchor in _LINK.findall(page.path.read_text()):
        yield (page.path.parent / target).resolve() if target else page.path, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), path.name


def test_the_readme_lists_every_page():
    (readme,) = (page for page in PAGES if page.name == "README.md")
    listed = {path for path, _ in links(readme)}
    assert [page.name for page in PAGES if page.path not in {*listed, ROOT / "README.md"}] == []
