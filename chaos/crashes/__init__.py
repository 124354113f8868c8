"""Cuts the power at every file operation of a run, or fails that operation, and recovers."""

import json
import subprocess
import sys
from pathlib import Path

SUBJECTS = ("run", "sweep", "job", "run_in_job", "mapped")


def report_on(subject, recoveries=None, failures=None, seed=0):
    """Run one subject's campaign, with mounts of its own. Violations go to the standard error."""
    limits = {"--recoveries": recoveries, "--failures": failures, "--seed": seed}
    options = [f"{name}={value}" for name, value in limits.items() if value is not None]
    command = ["unshare", "--mount", sys.executable, "-m", __name__, subject, *options]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE)
    return json.loads(ended.stdout)
