"""The examples in the installed Ray, with only their imports changed. None starts Ray.

Those that need Ray Core, Ray Data, RLlib, a GPU, a download or another library are left out.
"""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

from runward import runs

RAY = Path(importlib.util.find_spec("ray").origin).parent
HELPERS = ("tune/examples/pbt_function.py", "tune/utils/mock_trainable.py")
EXAMPLES = [
    "train/examples/pytorch/torch_linear_example.py",
    *(
        f"tune/examples/{name}.py"
        for name in (
            *("async_hyperband_example", "custom_func_checkpointing", "hyperband_example"),
            *("hyperband_function_example", "logging_example", "optuna_define_by_run_example"),
            *("optuna_example", "optuna_multiobjective_example", "pb2_example", "pbt_example"),
            *("pbt_function", "tune_basic_example"),
        )
    ),
]


def run(lab, example):
    for name in (*HELPERS, example):
        text = (RAY / name).read_text()
        text = re.sub(r"from ray\.tune\.(examples|utils)\.(\w+) import", r"from \2 import", text)
        text = re.sub(r"(?m)^(\s*)import ray$", r"\1import runward as ray", text)
        text = re.sub(r"(?m)^(\s*(?:from|import)) ray\b", r"\1 runward", text)
        Path(Path(name).name).write_text(text.replace("time.sleep(0.1)", "pass"))  # They only wait.
    return lab.start(sys.executable, Path(example).name, "--smoke-test").wait()


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: Path(path).stem)
def test_it_runs(lab, example):
    program = run(lab, example)
    assert program.returncode == 0, program.output
    [exported] = (each.export() for each in runs.find())
    assert {each["status"] for each in (exported, *exported.get("trials", ()))} == {"FINISHED"}


def test_a_callback_that_asks_for_checkpoints_is_refused(lab):
    program = run(lab, "tune/examples/custom_checkpointing_with_callback.py")
    assert "No module named 'runward.tune.result'" in program.output
