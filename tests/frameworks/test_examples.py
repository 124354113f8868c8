"""Each example loses a rank, and must go on exactly as if it had not."""

import re
from pathlib import Path

import pytest

from runward import runs
from tests.frameworks.kit import recorded

pytestmark = pytest.mark.timeout(400)


def run_example(lab, example, *, saved_at, kill_at):
    """Returns the held-out accuracy, and the files of the last checkpoint."""
    source = f"""
        from tests.frameworks.kit import run_disturbed

        run_disturbed({str(example)!r}, {kill_at})
        """
    program = lab.start_python(source)
    program.process.wait()  # Seven processes import the framework, which may outlast the patience.
    output = program.wait(0).output
    (run,) = runs.find()
    lost, last = run.export()["attempts"]
    assert lost["failure"]["message"] == "rank 1 was killed by SIGKILL"
    assert (last["checkpoint"], last["failure"]) == ("checkpoint_000000", None)
    assert recorded("resumed") == recorded("undisturbed")[saved_at[0] :]
    assert len(recorded("undisturbed")) == saved_at[-1]

    checkpoints = run.export()["checkpoints"]
    assert [kept["metrics"]["step"] for kept in checkpoints] == saved_at
    assert {kept["status"] for kept in checkpoints} == {"VALIDATED"}
    assert checkpoints[1]["metrics"]["loss"] < checkpoints[0]["metrics"]["loss"]
    assert run.export()["warnings"] == []
    assert "Traceback" not in output
    assert "starts from step 0" not in output
    assert lab.processes() == []

    folder = Path(checkpoints[-1]["path"])
    large = [path for path in lab.path.rglob("*") if path.suffix in (".ckpt", ".safetensors")]
    assert [path.is_relative_to(folder.parent) for path in large] == [True, True]
    accuracy = float(re.search(r"Held-out accuracy ([\d.]+)%", output)[1])
    return accuracy, {str(path.relative_to(folder)) for path in folder.rglob("*")}


def test_lightning(lab, pytestconfig):
    example = pytestconfig.rootpath / "examples/digits_lightning.py"
    accuracy, files = run_example(lab, example, saved_at=[43, 86], kill_at=50)
    assert accuracy > 90
    assert files == {"checkpoint.ckpt"}


def test_transformers(hub_model, lab, pytestconfig):
    example = pytestconfig.rootpath / "examples/reviews_transformers.py"
    accuracy, files = run_example(lab, example, saved_at=[4, 8], kill_at=5)
    assert accuracy > 80
    names = ("model.safetensors", "optimizer.pt", "rng_state_0.pth", "rng_state_1.pth")
    assert {f"checkpoint/{name}" for name in names} <= files
