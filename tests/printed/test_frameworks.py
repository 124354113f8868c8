"""Real frameworks, unchanged. Each program also writes down the values that it had."""

import json
import sys
from pathlib import Path

import pytest

from runward import runs

PROGRAMS = Path(__file__).with_name("programs")


@pytest.mark.parametrize(
    ("program", "metric", "variants"),
    [
        ("lightning_bar.py", "val_loss", "rich,tqdm"),
        ("transformers_trainer.py", "eval_loss", None),
        ("keras_fit.py", "val_loss", "1,2"),
        ("xgboost_train.py", "eval-rmse", None),
    ],
)
def test_each_evaluation_is_one_report(lab, program, metric, variants):
    script = lab.write((PROGRAMS / program).read_text(), program)
    options = ["--param", f"variant={variants}"] if variants else []
    command = [sys.executable, script, *["{variant}"] * bool(variants), "{trial_dir}"]
    lab.cli("sweep", "--name", "s", "--metric", metric, "--mode", "min", *options, "--", *command)
    for result in runs.get("s").result():
        truth = json.loads(Path(result.path, "outputs", "truth.json").read_text())
        assert len(truth) == 4
        assert list(result.metrics_dataframe[metric]) == pytest.approx(truth, abs=6e-4, rel=5e-3)
        assert result.metrics["training_iteration"] == 4
