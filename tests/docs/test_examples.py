import re
import sys

from tests.docs.desk import desk_for, marks_for
from tests.docs.pages import ROOT

EXAMPLES = sorted(path for path in (ROOT / "examples").rglob("*") if path.is_file())
TESTS = "\n".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))


def has_its_own_test(example):
    return re.search(rf"""["'/]{re.escape(example.name)}["']""", TESTS)


def test_every_example_is_run(request):
    """Here, unless another test names it."""
    examples = [path for path in EXAMPLES if path.suffix != ".pyc"]
    assert examples
    for example in examples:
        if not has_its_own_test(example):
            assert example.suffix == ".py", f"no test runs {example}"
            code = example.read_text()
            assert not marks_for(code), f"{example} uses Ray, so it needs a test of its own"
            desk_for(code, request).start(sys.executable, example).wait(0)
