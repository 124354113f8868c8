import re
import sys

import pytest

from runward import runs


@pytest.mark.parametrize(("example", "times"), [("digits.py", 2), ("digits_torch.py", 1)])
def test_the_example_learns_digits(lab, pytestconfig, example, times):
    for _ in range(times):
        output = (
            lab.start(sys.executable, pytestconfig.rootpath / "examples" / example).wait(0).output
        )
        assert float(re.search(r"Held-out accuracy ([\d.]+)%", output)[1]) > 90
        assert output.count("runward: validated") == 5
    assert [run.status for run in runs.find()] == ["FINISHED"] * times
