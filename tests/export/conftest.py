import shutil

import pytest

from support import Lab

EVERY_KIND = """
import math, os, tempfile
from runward import train, tune
from runward.backends import Cluster
from runward.jobs import Job, Map
from runward.train.collective import barrier

def lost_once():
    first = train.get_checkpoint() is None
    saved = train.Checkpoint(tempfile.mkdtemp(dir="."))
    train.report({"loss": -0.5 if first else math.nan}, saved, validation=True)
    if first:
        barrier()
        if train.get_context().get_world_rank() == 1:
            os.kill(os.getpid(), 9)
        barrier()

def validate(checkpoint):
    return {"accuracy": 1 / checkpoint.path.endswith("0")}

def hostile():
    train.report({"=1+1": -2, "note": "@SUM(A1)", "time": 7, "a": {"b": "-x"}})
    train.report({"late": [1, -math.inf], "note": " +1,\\n2", "low": -math.inf})
    raise ValueError("a bug")

def fit(name, function, **settings):
    config = train.RunConfig(name=name)
    train.DataParallelTrainer(function, run_config=config, **settings).start().wait()

fit(
    "restarted",
    lost_once,
    scaling_config=train.ScalingConfig(2),
    validation_config=train.ValidationConfig(validate),
)
fit("=hostile", hostile)
tune.Tuner(
    lambda config: tune.report({"score": 1 / config["x"]}),
    param_space={"x": tune.grid_search([0, 1, 2])},
    tune_config=tune.TuneConfig(metric="score", mode="max"),
    run_config=tune.RunConfig(name="sweep"),
).fit()
Map(lambda x: 1 / (x % 2), range(5), name="map", max_workers=1).start().wait()
Job(["true"], name="job", backend=Cluster("direct", poll_interval_s=0.1)).run()
"""


@pytest.fixture(scope="session")
def every_kind(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("every-kind"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(lab.path)
        lab.python(EVERY_KIND, RUNWARD_STORAGE=str(lab.storage))
    return lab.storage


@pytest.fixture
def storage(lab, every_kind):
    """The lab's storage, with runs that have ended: restarted, =hostile, sweep, map and job."""
    return shutil.copytree(every_kind, lab.storage)
