"""Ray's programs, with only their imports changed, observe what they observed on Ray."""

import json
import re
from pathlib import Path

import pytest

from tests.from_ray.record import PROGRAMS, RECORDED, observed

PAGE = (Path(__file__).parents[2] / "docs/reference/from-ray.md").read_text()

IMPORTS = {
    r"^from ray\.train\.v2\.api\.data_parallel_trainer ": "from runward.train ",
    r"^from ray\b": "from runward",
    r"^import ray\..*": "import runward as ray",
}


def kept(epoch, accuracy):
    return [{"model.txt": f"epoch {epoch}"}, {"epoch": epoch, "accuracy": accuracy}]


# For each observation that differs on purpose: the page's row that says so, and what we observe.
DELIBERATE = {
    "train_checkpoints": {
        "kept": ("`Result.best_checkpoints`", [kept(4, 0.3), kept(2, 0.7), kept(1, 0.9)]),
        "folders": (
            "Checkpoint folders",
            ["checkpoints/by_ASYNC", "checkpoints/by_SYNC", "checkpoints/by_NO_UPLOAD"],
        ),
        "in the worker: left behind": (
            "NO_UPLOAD",
            {"ASYNC": False, "SYNC": True, "NO_UPLOAD": False},
        ),
    },
    "train_fault_tolerance": {
        "raised, with a budget": ("Exceptions in your code", {"failed ranks": [1]}),
        "the failure is an exception": ("`worker_failures`", False),
    },
    "train_results": {
        "metrics": ("`Result.metrics`", {"step": 3, "rank": 0, "loss": {"train": 38}}),
        "columns": (
            "`Result.metrics_dataframe`",
            ["attempt", "loss/train", "rank", "step", "time_total_s", "training_iteration"],
        ),
        "steps in the dataframe": ("`Result.metrics_dataframe`", [0, 1, 2, 3]),
        "in the caller's directory": ("Working directory", True),
    },
    "train_validation": {
        "kept": (
            "A checkpoint whose validation failed",
            [
                {"epoch": 3, "score": 0},
                {"epoch": 0, "score": 3, "split": "dev"},
                {"epoch": 1, "score": 9, "split": "test"},
                {"epoch": 2, "score": 0},
                {"epoch": 4, "score": 5, "by": 2},
            ],
        ),
        "scores in the dataframe": ("`Result.metrics_dataframe`", [0, 0, 0, 0, 0]),
    },
    "tune_results": {
        "its history has the config": ("A trial's `metrics_dataframe`", False),
        "columns": ("`get_dataframe`", ["trial_id", "time_total_s"]),
    },
}


def ported(source):
    for theirs, ours in IMPORTS.items():
        source = re.sub(theirs, ours, source, flags=re.MULTILINE)
    return source


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_observes_what_it_did_on_ray(lab, name):
    recording = json.loads((RECORDED / f"{name}.json").read_text())
    expected = recording["observed"]
    assert f"Ray {recording['ray'].rpartition('.')[0]}" in PAGE
    for key, (row, ours) in DELIBERATE.get(name, {}).items():
        assert f"\n| {row} |" in PAGE
        assert expected[key] != ours, f"{key!r} no longer differs"
        expected[key] = ours
    program = lab.python(ported(PROGRAMS[name].read_text()), TMPDIR=str(lab.path))
    assert observed(program.output) == expected
