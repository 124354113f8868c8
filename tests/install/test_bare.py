"""With no extra, in each of the ways that the docs give."""

import re

import pytest

from tests.dashboard.kit import address_of
from tests.docs.pages import ROOT, Page
from tests.install.kit import FETCH_S, KEEP_BYTECODE, MARKS

pytestmark = MARKS

BASE = {"runward", "click", "cloudpickle", "msgspec", "psutil", "rich"}
FOR_RICH = {"markdown-it-py", "mdurl", "pygments"}
NEEDS = {
    "tune.search.optuna.OptunaSearch()": 'pip install ".[optuna]"',
    "fit(backend='ray')": 'pip install ".[ray]"',
    "fit(storage_path='s3://bucket/runs')": 'pip install ".[s3]"',
    "train.TensorBoardCallback()": 'pip install ".[tensorboard]"',
    "train.MLflowCallback()": 'pip install ".[mlflow]"',
    "train.WandbCallback()": 'pip install ".[wandb]"',
    "TorchTrainer(loop)": "pip install torch",
    "import runward.train.lightning": "pip install lightning",
    "import runward.train.huggingface.transformers": 'pip install "transformers[torch]"',
    "fit().metrics_dataframe": "pip install pandas",
    "tune.Tuner(loop, param_space={'x': 1}).fit().get_dataframe()": "pip install pandas",
}


def blocks_for_here(page):
    blocks = Page(ROOT / page).blocks
    return [block.text for block in blocks if "tests/install/test_bare.py" in (block.excuse or "")]


@pytest.mark.parametrize("way", blocks_for_here("docs/install.md"), ids=["clone", "wheel", "git"])
def test_a_bare_install_trains(lab, environment, clone, way):
    environment.shell(f"REPOSITORY={clone.as_uri()}\n{way}", cwd=clone)
    assert environment.packages() == BASE | FOR_RICH
    assert environment.run("print(fit(workers=2).metrics['loss'])") == "3.0"
    assert environment.start_cli("status", "run").wait(0).output.startswith("run  FINISHED")


def test_a_bare_wheel_runs_scripts_and_jobs_and_says_what_the_rest_needs(lab, environment, wheel):
    environment.install(wheel)
    lab.write("print('trained')", "train.py")
    assert "trained" in environment.start_cli("run", "train.py").wait(0).output
    environment.start_cli("submit", "--on", "direct", "--", "touch", "done").wait(0)
    assert (lab.path / "done").exists()

    for command, extra in {"dashboard": "dashboard", "run --on ray train.py": "ray"}.items():
        (line,) = environment.start_cli(*command.split()).wait(2).output.splitlines()
        assert f'pip install ".[{extra}]"' in line

    environment.run(f"""
import runward.tune.search.optuna
from runward.train.torch import TorchTrainer

for code, advice in {NEEDS!r}.items():
    try:
        exec(code)
    except (ImportError, ValueError) as error:
        assert advice in str(error) and "\\n" not in str(error), error
        assert error.__suppress_context__ or not error.__context__, error.__context__
    else:
        sys.exit(code + " needed nothing")
""")


def test_following_the_advice_in_a_checkout_brings_the_extra(environment, wheel, clone):
    environment.install(wheel)
    refusal = environment.start_cli("dashboard").wait(2).output
    environment.shell(re.search(r'run: (pip install ".+?")', refusal)[1], cwd=clone)
    assert address_of(environment.start_cli("dashboard", "--port", "0"))


def test_make_demo_learns_digits(lab, clone):
    (block,) = blocks_for_here("README.md")
    demo, tests = block.splitlines()
    make = lab.start("sh", "-ec", f"cd {clone.name}; {demo}", MAKEFLAGS="", **KEEP_BYTECODE)
    output = make.wait(0, FETCH_S).output
    assert float(re.search(r"Held-out accuracy ([\d.]+)%", output)[1]) > 90
    assert f" {tests}\n" in (ROOT / ".ci/run").read_text()
