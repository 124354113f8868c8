"""Sweeps on Slurm, which pack their trials into few jobs."""

import sys

import pytest
from core.kit import Group

from backends.slurm_kit import count_submissions
from backends.test_contract import FINISHED, NOISE
from runward._core.group import messages as m
from runward._model.retry import Verdict
from support import eventually

_SWEEP = """
def trial(config):
    {body}
    note("done", config["number"])

try:
    tune.Tuner(
        trial,
        param_space={{"number": tune.grid_search(list(range({trials})))}},
        run_config=tune.RunConfig("run", backend=backend(**{cluster})),
    ).fit()
except train.TrainingFailedError:
    pass
"""


def sweep(trials, body="", **cluster):
    return _SWEEP.format(trials=trials, body=body, cluster=cluster)


@pytest.mark.parametrize(("trials", "qos"), [(200, "normal"), (24, "onejob")])
def test_short_trials_share_a_few_jobs(on_slurm, trials, qos):
    submissions = count_submissions(on_slurm)
    output = on_slurm.launch(sweep(trials, qos=qos)).wait(0).output
    assert on_slurm.ending() == FINISHED
    assert sorted(on_slurm.notes("done")) == list(range(trials))
    assert submissions() <= 10
    assert not NOISE.search(output), output
    assert not on_slurm.leftovers()


@pytest.mark.parametrize(
    ("cluster", "name", "jobs"),
    [({"queue": "nope"}, "INVALID_QUEUE", 1), ({"setup": "false"}, "SETUP_FAILED", 4)],
    ids=["queue", "setup"],
)
def test_what_no_job_gets_past_ends_a_sweep_once(on_slurm, cluster, name, jobs):
    submissions = count_submissions(on_slurm)
    output = on_slurm.launch(sweep(100, **cluster)).wait(0).output
    assert on_slurm.ending() == ("ERRORED", name)
    assert output.count("Not retried") == 1, output
    assert "Warning" not in output
    assert submissions() <= jobs
    assert not on_slurm.leftovers()


def test_trials_outlive_their_controller_and_none_runs_twice(on_slurm):
    site, submissions = on_slurm, count_submissions(on_slurm)
    controller = site.launch(
        sweep(6, "pass_gate('go')", workers_per_node=2, max_jobs=2, controllers_in_jobs=False)
    )
    site.at_gate("go", 4)
    controller.process.kill()
    controller.wait()
    site.open_gate("go")
    eventually(lambda: len(site.notes("done")) == 4, "the trials that had started to end")

    assert "adopting run, with its jobs" in site.cli("resume", "run").output
    assert site.ending() == FINISHED
    assert sorted(site.notes("done")) == list(range(6))
    assert len(site.lines("at-go")) == 6
    assert submissions() <= 4
    assert not site.leftovers()


@pytest.mark.parametrize(("held_s", "is_blamed"), [(105, True), (3600, False)])
def test_a_trial_that_had_little_of_its_job_s_time_is_not_blamed_for_the_limit(held_s, is_blamed):
    group = Group()
    group.wait(100)
    group.send(m.Vacate(10, held_s=held_s))
    group.wait(10)
    [decision] = group.decisions
    assert decision.verdict is Verdict.RESTART
    assert bool(decision.spent.since_progress) == is_blamed


def test_the_batches_of_a_hydra_sweeper_share_their_jobs(on_slurm):
    app = """
        import hydra

        @hydra.main(version_base=None)
        def main(cfg):
            return cfg.x ** 2

        main()
        """
    submissions = count_submissions(on_slurm)
    words = (
        "-m hydra/launcher=runward hydra.launcher.name=run hydra.launcher.backend=slurm"
        " hydra/sweeper=optuna hydra.sweeper.n_trials=9 hydra.sweeper.n_jobs=3 +x=interval(0,1)"
    )
    on_slurm.start(sys.executable, on_slurm.write("app.py", app), *words.split()).wait(0)
    trials = on_slurm.export()["trials"]
    assert [each["metrics"]["return_value"] for each in trials] == [
        each["config"]["x"] ** 2 for each in trials
    ]
    assert (on_slurm.ending(), len(trials), submissions()) == (FINISHED, 9, 1)
