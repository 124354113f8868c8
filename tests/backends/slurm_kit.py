"""What the tests on Slurm ask of it, and the programs that they run there."""

_FIT = """
from runward.backends import Cluster

try:
    train.DataParallelTrainer(
        {loop},
        scaling_config=train.ScalingConfig(num_workers={workers}, **{scaling}),
        run_config=train.RunConfig({name!r}, backend=Cluster(**{cluster})),
        validation_config={validation},
    ).fit()
except train.TrainingFailedError:
    pass
"""

_HURRIED = {"scheduler": "slurm", "poll_interval_s": 0.5, "backoff_s": 0.2}


def fit(loop, *, name="run", workers=2, needs=None, validate=None, **cluster):
    """Lines that train. A failure is left for the test to find in the export."""
    return _FIT.format(
        loop=loop,
        workers=workers,
        scaling={"use_gpu": "GPU" in (needs or {}), "resources_per_worker": needs},
        name=name,
        cluster=_HURRIED | cluster,
        validation=validate and f"train.ValidationConfig({validate})",
    )


def job_ids(site):
    return [job.split()[0] for job in site.reservations()]


def fill_cluster(site, partition="main"):
    """Take both nodes with a job of no use, and return its id."""
    options = f"--parsable --partition={partition} --nodes=2 --exclusive --output=/dev/null"
    return site.shell(f"sbatch {options} --wrap 'exec sleep 500'")


def count_submissions(site):
    """Returns a function that says how often `sbatch` has been called since."""
    script = f'#!/bin/sh\necho >>{site.path}/submissions\nexec /usr/bin/sbatch "$@"'
    site.write("bin/sbatch", script).chmod(0o755)
    return lambda: len(site.lines("submissions"))
