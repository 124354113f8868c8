"""A power cut after every file operation, with a sample of the recoveries and failed calls.

`make chaos ARGS=crashes` does all of those.
"""

import os
import re
import shutil
from functools import cache
from pathlib import Path

import pytest

import runward
from chaos.crashes import SUBJECTS, report_on
from clusters.fixtures import unavailable

pytestmark = [pytest.mark.xdist_group("crash points"), pytest.mark.timeout(900)]

LONG = ("run", "run_in_job", "sweep")
SOURCE = Path(runward.__file__).parent
FLUSHES = re.compile(r"(?<!def )\b(os\.fsync|sync|sync_up_to|seal_tree|seal_file)\(|durably=True\)")


@cache
def report(subject):
    if os.geteuid() != 0 or not (os.path.exists("/dev/fuse") and shutil.which("unshare")):
        unavailable("needs root and FUSE, to record a disk")
    return report_on(subject, recoveries=8, failures=5)


@pytest.mark.parametrize(
    "subject", [pytest.param(x, marks=[pytest.mark.campaign] * (x in LONG)) for x in SUBJECTS]
)
def test_what_was_confirmed_is_whole_and_nothing_runs_twice(subject):
    assert report(subject)["violations"] == 0
    assert report(subject)["cuts"] > 50


@pytest.mark.campaign
def test_leaving_out_any_one_flush_breaks_a_promise():
    reports = list(map(report, SUBJECTS))
    needed = {site for each in reports for site in {*each["flushes"]} - {*each["needless"]}}
    assert {site for each in reports for site in each["flushes"]} == needed
    in_source = {
        f"{path.relative_to(SOURCE)}:{number}"
        for path in SOURCE.rglob("*.py")
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if FLUSHES.search(line) and path.name != "trying.py"  # It only tries the call out.
    }
    assert sorted(in_source - {line for site in needed for line in site.split()}) == []
