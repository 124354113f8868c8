"""Each extra does its job with nothing else installed."""

import pytest

from tests.dashboard.kit import address_of, request
from tests.install.kit import MARKS, TRAIN
from workplace import Workplace

pytestmark = MARKS


@pytest.fixture
def with_extra(environment, wheel):
    def install(extra):
        environment.install(f"{wheel}[{extra}]")
        return environment

    return install


def run_inside(sandbox, environment, source, **env):
    """The sandbox's user can't write in the environment, so bytecode is kept elsewhere."""
    user = Workplace(environment.lab, sandbox, "run")
    env |= environment.env | {"PYTHONPYCACHEPREFIX": str(sandbox.folder())}
    env["PATH"] = f"{environment.path}/bin:{sandbox.env['PATH']}"
    program = user.start(environment.python, user.write("main.py", TRAIN + source), **env)
    return program.wait(0).output.splitlines()[-1]


def test_dashboard(with_extra):
    environment = with_extra("dashboard")
    environment.run("fit()")
    port, token = address_of(environment.start_cli("dashboard", "--port", "0"))
    for path, text in {
        "/runs/run": "FINISHED",
        "/static/uplot/uPlot.iife.min.js": "uPlot",
        "/metrics": 'runward_attempts_total{run="run"} 1',
    }.items():
        reply = request(port, path, Authorization=f"Bearer {token}")
        assert (reply.status, text in reply.text) == (200, True), reply.text


def test_mlflow(with_extra):
    printed = with_extra("mlflow").run("""
callback = train.MLflowCallback()
assert os.path.exists("mlflow.db")  # Before a worker can race the callback for it.
fit(callbacks=[callback])
import mlflow

(run,) = mlflow.MlflowClient().search_runs(["0"])
print(run.info.status, run.data.params, run.data.metrics)
""")
    assert printed == "FINISHED {'x': '6'} {'loss': 3.0}"


def test_optuna(with_extra):
    printed = with_extra("optuna").run("""
from optuna.samplers import TPESampler
from runward.tune.search.optuna import OptunaSearch

search = OptunaSearch(sampler=TPESampler(n_startup_trials=2))
config = tune.TuneConfig(
    metric="loss", mode="min", search_alg=search, num_samples=4, max_concurrent_trials=1
)
results = tune.Tuner(loop, param_space={"x": tune.uniform(0, 1)}, tune_config=config).fit()
print(len({result.config["x"] for result in results}), results.num_errors)
""")
    assert printed == "4 0"


def test_pandas(with_extra):
    assert with_extra("pandas").run("print(fit().metrics_dataframe.loss.tolist())") == "[6.0, 3.0]"


def test_ray(sandbox, with_extra):
    source = "print(fit(backend='ray').metrics['loss'], sys.modules['ray'].is_initialized())"
    assert run_inside(sandbox, with_extra("ray"), source) == "3.0 True"


def test_s3(s3, with_extra):
    url = s3.folder()
    source = f"""
with fit(storage_path={url!r}).checkpoint.as_directory() as folder:
    print(open(folder + "/weights").read())
"""
    assert run_inside(s3.sandbox, with_extra("s3"), source, **s3.env) == "step 2"
    assert sum(key.endswith("/weights") for key in s3.objects(url)) == 2


def test_tensorboard(with_extra):
    printed = with_extra("tensorboard").run("""
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

result = fit(callbacks=[train.TensorBoardCallback()])
events = EventAccumulator(f"{result.path}/tensorboard/train").Reload()
print([(point.step, point.value) for point in events.Scalars("loss")])
""")
    assert printed == "[(1, 6.0), (2, 3.0)]"


def test_wandb(with_extra, lab):
    assert with_extra("wandb").run("print(fit(callbacks=[train.WandbCallback()]).error)") == "None"
    (file,) = lab.path.glob("wandb/offline-run-*/*.wandb")
    assert b"runward/report" in file.read_bytes()
