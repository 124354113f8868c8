"""How the runs in `format-1` were made. They are never made again: a new format gets new ones.

Each run is started in a process of its own and, if it is to be interrupted, killed with all that it
started. Afterwards the names of the machine and of its folders are replaced.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec

from runward import __version__, backends, jobs, runs, train, tune
from runward._store.holder import Holder
from runward._store.journal import segments
from runward.tune.schedulers import ASHAScheduler, MedianStoppingRule
from runward.tune.search.optuna import OptunaSearch
from support import MARK, eventually, marked_processes
from tests.release import format_1_code as code

HERE = Path(__file__).parent
WORK = Path("/tmp/runward-format-1")
DATA = {"good": 3, "poor": 1, "long": 4}
SPACE = {
    "kind": tune.grid_search(["good", "poor", "broken", "long", "good"]),
    "uniform": tune.uniform(0, 1),
    "derived": tune.sample_from(code.double),
    "others": [
        tune.choice(["a", "b"]),
        tune.loguniform(1e-4, 1),
        tune.quniform(0, 1, 0.25),
        tune.qloguniform(0.25, 4, 0.25),
        tune.randint(0, 9),
        tune.lograndint(1, 99),
        tune.qrandint(0, 8, 2),
        tune.qlograndint(2, 64, 2),
        tune.randn(),
        tune.qrandn(0, 1, 0.5),
    ],
}


def training(name, **settings):
    train.DataParallelTrainer(
        code.loop,
        train_loop_config={"lr": 0.6},
        scaling_config=train.ScalingConfig(num_workers=2),
        validation_config=train.ValidationConfig(
            code.validate, train.ValidationTaskConfig({"offset": 1}, timeout_s=900)
        ),
        run_config=train.RunConfig(
            name=name,
            checkpoint_config=train.CheckpointConfig(2, "score"),
            failure_config=train.FailureConfig(retry_on=[OSError, 75, code.is_passing]),
            **settings,
        ),
    ).fit()


def sweeping(name, space, stop, **settings):
    tune.Tuner(
        tune.with_resources(tune.with_parameters(code.trial, data=DATA), {"cpu": 1}),
        param_space=space,
        tune_config=tune.TuneConfig(
            metric="score", mode="max", max_concurrent_trials=1, seed=1, **settings
        ),
        run_config=train.RunConfig(name=name, stop=stop),
    ).fit()


def finished():
    training("finished")


def interrupted():
    training("interrupted", stop=code.never, callbacks=[code.Diary()])


def in_a_job():
    training("in_a_job", backend=backends.Cluster("direct", snapshot=False, validation_jobs=False))


def sweep():
    sweeping("sweep", SPACE, {"score": 100}, scheduler=ASHAScheduler(reduction_factor=2))


def tuned():
    space = {"kind": tune.choice(["good", "long"]), "lr": tune.loguniform(1e-4, 1)}
    searcher = OptunaSearch(points_to_evaluate=[{"kind": "good"}, {"kind": "long"}])
    settings = {"search_alg": searcher, "scheduler": MedianStoppingRule(), "num_samples": 3}
    sweeping("tuned", space, code.Patient(), **settings)


def job():
    Path("job.sh").write_text("#!/bin/sh\necho working\necho 42 > answer.txt\n")
    jobs.Job("job.sh", backend="direct", name="job", outputs=["answer.txt"]).run()


def script():
    """It has had two controllers, and failed under both."""
    Path("train.py").write_text("print('starting')\nraise KeyError('label')\n")
    for command in (["run", "--name", "script", "train.py"], ["resume", "script"]):
        assert subprocess.run([sys.executable, "-m", "runward", *command]).returncode == 1


def aborted():
    """Its checkpoints are at a URL."""
    config = train.RunConfig("aborted", f"local://{WORK}/runs/bucket")
    os.environ[code.INTERRUPT] = "1"
    trainer = train.DataParallelTrainer(code.trial_alone, run_config=config)
    run = trainer.start()
    eventually(Path("trial.waiting").exists)
    run.pause()
    run.abort()
    Path("trial.waiting").unlink()


_IN_STEP_4 = ("rank-0", "rank-1", "validation")
WAITS = {
    finished: (),
    job: (),
    script: (),
    aborted: (),
    interrupted: _IN_STEP_4,
    in_a_job: _IN_STEP_4,
    sweep: ("trial",),
    tuned: ("trial",),
}


def make(function, waits):
    env = {"RUNWARD_STORAGE": str(WORK / "runs"), code.INTERRUPT: "1" * bool(waits), MARK: "1"}
    source = f"from tests.release.make_format_1 import {function.__name__} as f; f()"
    process = subprocess.Popen([sys.executable, "-c", source], cwd=WORK, env=os.environ | env)
    if waits:
        eventually(lambda: all((WORK / f"{name}.waiting").exists() for name in waits))
        run = runs.get(WORK / "runs" / function.__name__)
        eventually(lambda: run.export()["kind"] == "sweep" or run.export()["validation_failures"])
        doomed = marked_processes("1")
        for signal in ("suspend", "kill"):
            for each in doomed:
                getattr(each, signal)()
        for name in waits:
            (WORK / f"{name}.waiting").unlink()
    assert process.wait() == (-9 if waits else 0)


def make_anonymous(folder):
    places = {
        str(HERE.parents[1]): "/opt/project",
        sys.base_prefix: "/opt/python",
        os.uname().nodename: "node1",
        Holder.here().boot: "first-boot",
    }
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        if path.suffix == ".heartbeat":
            path.unlink()
        elif path.suffix != ".pickle":
            text = path.read_text()
            for real, stand_in in places.items():
                text = re.sub(rf"(?<!\w){re.escape(real)}(?!\w)", stand_in, text)
            path.write_text(text)


def rejoin(folder):
    """The second segment says how long the first is, and that has changed."""
    first, second = sorted(folder.glob("0*.jsonl"))
    length = f'"previous_end":{first.stat().st_size}'
    second.write_text(re.sub(r'"previous_end":\d+', length, second.read_text()))


def summarise(folder):
    read = segments.read_journal(folder)
    summary = segments.Summary(__version__, read.length, read.checksum, read.histories)
    segments.summary_path(folder).write_bytes(msgspec.json.encode(summary))


def main():
    WORK.mkdir()
    for function, waits in WAITS.items():
        make(function, waits)
    make_anonymous(WORK / "runs")
    rejoin(WORK / "runs/script/journal")
    for name in ("finished", "sweep"):
        summarise(WORK / "runs" / name / "journal")
    names = sorted(function.__name__ for function in WAITS)
    export = [sys.executable, "-m", "runward", "export", *(WORK / "runs" / name for name in names)]
    for flags, file in (([], "state.jsonl"), (["--metrics"], "metrics.jsonl")):
        (WORK / "runs" / file).write_bytes(subprocess.check_output([*export, *flags]))
    shutil.move(WORK / "runs", HERE / "format-1")
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main()
