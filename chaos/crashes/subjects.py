"""The programs whose disk fails: `python subjects.py NAME`. Each notes outside what it is told."""

import os
import signal
import sys
import tempfile
from pathlib import Path

from runward import backends, train, tune
from runward._controller import hosting
from runward._model.errors import RunwardError
from runward.jobs import Job, Map
from runward.train.collective import barrier

STEPS = 3
VALUE = "x" * 100_000
SLURM = {"scheduler": "slurm", "poll_interval_s": 0.1, "backoff_s": 0.1}


def note(*words):
    with open(f"{os.environ['OUTSIDE']}/notes", "a") as file:
        file.write(" ".join(map(str, words)) + "\n")


def files_of(rank, step):
    """Ranks 1 and 2 have one file in common, which differs from rank 0's."""
    return {"state": f"{step} {min(rank, 1)}", f"deep/rank-{rank}": f"{step} {rank}"}


def loop(config):
    context, done = train.get_context(), 0
    rank, who = context.get_world_rank(), config["who"] or context.get_trial_name()
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            done = int(Path(folder, "state").read_text().split()[0])
    rank or note("began", who, done)
    for step in range(done + 1, STEPS + 1):
        folder = context.get_staging_dir() if config.get("stages") else tempfile.mkdtemp()
        for name, text in files_of(rank, step).items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(text)
        barrier()
        is_left_to_rank_0 = rank and config.get("stages")
        train.report({"step": step}, None if is_left_to_rank_0 else train.Checkpoint(folder))
        rank or note("confirmed", who, step)
        if step == 1 and rank == 0 and (pid := os.environ.get("DOOMED")):
            train.get_all_reported_checkpoints()  # The controller has the commit on record.
            os.kill(int(pid), signal.SIGKILL)
            signal.pause()
    return VALUE


def fit(workers, *, stages=False, **settings):
    train.DataParallelTrainer(
        loop,
        train_loop_config={"who": ".", "stages": stages},
        scaling_config=train.ScalingConfig(num_workers=workers),
        run_config=train.RunConfig("r", checkpoint_config=train.CheckpointConfig(1), **settings),
    ).fit()


def run():
    fit(3)


def run_in_job():
    Path("start").mkdir(exist_ok=True)
    Path("start/state").write_text("0")
    cluster = backends.Cluster(**SLURM, controllers_in_jobs=False)
    fit(2, stages=True, backend=cluster, start_from="start")


def task(item):
    note("task", item)
    return [item] * 100


def mapped():
    Map(task, range(STEPS), name="r", max_workers=1).run()


def sweep():
    """Both trials are paused at their second step, and one goes on as a clone of the other."""
    population = tune.schedulers.PopulationBasedTraining(
        "training_iteration", perturbation_interval=2, hyperparam_mutations={"x": [1, 2]}
    )
    tuning = tune.TuneConfig(
        metric="step", mode="max", num_samples=2, scheduler=population, max_concurrent_trials=1
    )
    results = tune.Tuner(
        loop, param_space={"who": None}, tune_config=tuning, run_config=tune.RunConfig("r")
    ).fit()
    if results.num_errors:
        sys.exit("a trial has failed")


def job():
    script = 'echo began . $RUNWARD_ATTEMPT >>"$OUTSIDE/notes"; mkdir -p out; echo result >out/a'
    cluster = backends.Cluster(**SLURM, workdir=os.environ["OUTSIDE"])
    inputs = [__file__]  # With these, it runs in its own folder.
    Job(["sh", "-c", script], backend=cluster, name="r", inputs=inputs, outputs=["out"]).run()


async def _never_flush(*_):
    """The controller's flush every two seconds would hide, now and then, one that is missing."""


if __name__ == "__main__":
    hosting._keep_up = _never_flush
    if sys.argv[2:] == ["doomed"]:
        os.environ["DOOMED"] = str(os.getpid())
    try:
        globals()[sys.argv[1]]()
    except RunwardError as error:
        sys.exit(f"{type(error).__name__}: {error}")
    note("finished")
