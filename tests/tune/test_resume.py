"""Carrying a sweep on: after `kill -9`, and with corrected code."""

import sys
from collections import Counter

import pytest

from runward import train, tune
from runward._model.errors import UsageError
from support import eventually
from tests.tune.kit import export, grid, load, mark, marks, save, statuses, sweep, wait_for

pytestmark = pytest.mark.usefixtures("lab")


def kill_at(lab, source, stuck=1):
    """Run a sweep until so many trials have marked "stuck", then kill its controller."""
    program = lab.start_python(source)
    eventually(lambda: len(marks("stuck")) >= stuck or program.process.poll() is not None)
    assert program.process.poll() is None, program.output
    program.process.kill()
    program.wait()
    eventually(lambda: not lab.processes())
    assert export()["status"] == "UNATTENDED"
    mark("killed")


def restore(lab, *arguments, **options):
    return tune.Tuner.restore(lab.storage / "sweep", *arguments, **options)


@pytest.mark.parametrize(
    "carry_on",
    [
        lambda lab: lab.cli("resume", "sweep"),
        lambda lab: restore(lab).fit(),
        lambda lab: lab.start(sys.executable, "main.py").wait(0),
    ],
    ids=["resume", "restore", "fit again"],
)
def test_after_a_kill_exactly_the_planned_steps_are_done(lab, carry_on):
    source = """
        from runward import tune
        from tests.tune.kit import grid, load, mark, marks, save, sweep, wait_for

        def trial(config):
            for step in range(load(tune.get_checkpoint(), 0), 3):
                if step == 2 and config["x"] >= 2 and not marks("killed"):
                    mark("stuck")
                    wait_for("never")
                mark("steps", f"{config['x']} {step}")
                save(step + 1, {"lr": config["lr"]})

        space = {**grid(x=range(6)), "lr": tune.uniform(0, 1)}
        sweep(tune.with_resources(trial, {"cpu": 0.1}), space, max_concurrent_trials=2)
    """
    kill_at(lab, source, stuck=2)
    before = [trial["config"] for trial in export()["trials"]]
    assert statuses() == ["FINISHED"] * 2 + ["UNATTENDED"] * 2
    carry_on(lab)
    assert sorted(marks("steps")) == [f"{x} {step}" for x in range(6) for step in range(3)]
    results = restore(lab).get_results()
    assert [result.config for result in results][:4] == before
    assert [(r.status, r.metrics["training_iteration"]) for r in results] == [("FINISHED", 3)] * 6


def test_the_scheduler_and_the_searcher_keep_their_history(lab):
    source = """
        from runward import tune
        from runward.tune.search.optuna import OptunaSearch
        from tests.tune.kit import mark, marks, sweep, wait_for

        def space(trial):
            trial.suggest_float("x", 0, 1)
            told = [(t.params["x"], t.value) for t in trial.study.trials if t.value is not None]
            return {"acc": 9 - trial.number, "told": told}

        def trial(config):
            if config["acc"] == 8 and not marks("killed"):
                mark("stuck")
                wait_for("never")
            for _ in range(5):
                tune.report({"acc": config["acc"]})

        sweep(trial, metric="acc", mode="max", num_samples=3, max_concurrent_trials=1,
              search_alg=OptunaSearch(space), scheduler=tune.schedulers.ASHAScheduler())
    """
    kill_at(lab, source)
    first, second, third = restore(lab).fit()
    assert [r.metrics["training_iteration"] for r in (first, second, third)] == [5, 1, 1]
    assert third.config["told"] == [(first.config["x"], 9), (second.config["x"], 8)]


def test_a_validation_cut_short_is_done_again_and_its_training_is_not(lab):
    source = """
        from runward import train
        from support import eventually
        from tests.tune.kit import export, load, mark, marks, save, sweep, wait_for

        def loop():
            mark("trained")
            save(7, validation=True)

        def validate(checkpoint):
            if not marks("killed"):
                eventually(lambda: export(0)["detail"].startswith("workers done"))
                mark("stuck")
                wait_for("never")
            return {"val": load(checkpoint)}

        validation = train.ValidationConfig(validate)
        trainer = train.DataParallelTrainer(loop, validation_config=validation)
        sweep(trainer, metric="val", mode="max")
    """
    kill_at(lab, source)
    assert restore(lab).fit().get_best_result().metrics["val"] == 7
    assert len(marks("trained")) == 1


def test_kills_at_arbitrary_moments_lose_no_trial_and_rerun_no_finished_one(lab):
    lab.write("""
        from tests.tune.kit import grid, mark, sweep

        sweep(lambda config: mark("ran", config["x"]), grid(x=range(150)))
    """)
    settled = {}
    for count in (10, 45, 80):
        program = lab.start(sys.executable, "main.py")
        wait_for("ran", count)
        program.process.kill()
        program.wait()
        eventually(lambda: not lab.processes())
        ran = Counter(marks("ran"))
        done = [str(x) for x, status in enumerate(statuses()) if status == "FINISHED"]
        settled = {x: ran[x] for x in done} | settled
    results = restore(lab).fit()
    assert [(r.config["x"], r.status) for r in results] == [(x, "FINISHED") for x in range(150)]
    ran = Counter(marks("ran"))
    assert len(ran) == 150
    assert {x: ran[x] for x in settled} == settled


def versions():
    """A trial with a bug that strikes after its first checkpoint, and the same without it."""

    def fixed(config):
        mark("ran", config["x"])
        save("saved", {"start": load(tune.get_checkpoint())})

    def buggy(config):
        fixed(config)
        assert config["x"] == 0

    return buggy, fixed


@pytest.mark.parametrize(
    ("option", "start"), [("resume_errored", "saved"), ("restart_errored", None)]
)
def test_errored_trials_run_again_with_corrected_code(lab, option, start):
    buggy, fixed = versions()
    assert sweep(buggy, grid(x=[0, 1])).num_errors == 1
    results = restore(lab, fixed, **{option: True}).fit()
    assert (results.num_errors, results[1].metrics["start"]) == (0, start)
    assert sorted(marks("ran")) == ["0", "1", "1"]
    assert "failed" not in lab.cli("status", "sweep").output


def test_errored_trials_stay_so_unless_asked(lab):
    buggy, fixed = versions()
    sweep(buggy, grid(x=[0, 1]))
    assert restore(lab, fixed).fit().num_errors == 1
    assert len(marks("ran")) == 2


def test_fit_under_the_same_name_retries_errored_trials_and_can_add_more(capsys):
    buggy, fixed = versions()
    sweep(buggy, grid(x=[0, 1]))
    capsys.readouterr()
    allowed = {"allow_changes": ["function"]}
    assert sweep(fixed, grid(x=[0, 1]), num_samples=2, run=allowed).num_terminated == 4
    assert sorted(marks("ran")) == ["0", "0", "1", "1", "1"]
    assert capsys.readouterr().err.startswith("runward: continuing sweep (4 trials: 1 finished")


def test_a_corrected_trainer_replaces_the_stored_one(lab):
    buggy, fixed = (train.DataParallelTrainer(loop) for loop in versions())
    sweep(buggy, {"train_loop_config": grid(x=[0, 1])})
    assert restore(lab, fixed, resume_errored=True).fit().num_terminated == 2


def test_a_restored_tuner_can_be_fitted_twice(lab):
    buggy, _ = versions()
    sweep(buggy, grid(x=[1]))
    tuner = restore(lab, buggy, resume_errored=True)
    assert [tuner.fit().num_errors, tuner.fit().num_errors] == [1, 1]
    assert len(marks("ran")) == 3


def test_a_changed_grid_under_an_old_name_is_refused_and_harms_nothing(lab):
    _, fixed = versions()
    sweep(fixed, grid(x=[1, 2]))
    with pytest.raises(UsageError, match=r"x was grid_search\(\[1, 2\]\) and is now"):
        sweep(fixed, grid(x=[0, 1]))
    with pytest.raises(UsageError, match=r"is now grid_search\(\[1, 3\]\)"):
        restore(lab, param_space=grid(x=[1, 3])).fit()
    assert [result.config["x"] for result in sweep(fixed, grid(x=[1, 2, 0]))] == [1, 2, 0]


def test_only_a_sweep_can_be_restored(lab):
    train.DataParallelTrainer(lambda: None, run_config=train.RunConfig(name="single")).fit()
    sweep(lambda config: None)
    names = ("sweep", "single", "sweep/trial_00000", "nothing")
    assert [tune.Tuner.can_restore(lab.storage / name) for name in names] == [True] + [False] * 3
    with pytest.raises(UsageError, match="not a sweep"):
        tune.Tuner.restore(lab.storage / "single")
    with pytest.raises(UsageError, match="not both"):
        restore(lab, resume_errored=True, restart_errored=True)
    with pytest.raises(UsageError, match="storage_filesystem"):
        restore(lab, storage_filesystem=object())


def test_best_so_far_counts_the_trials_from_before(lab, capsys):
    def trial(config):
        assert config["x"] == 9 or marks("mended")
        tune.report({"score": config["x"]})

    settings = tune.TuneConfig(metric="score", mode="max")
    space, named = {"x": tune.grid_search([9, 1])}, tune.RunConfig(name="sweep")
    tuner = tune.Tuner(trial, param_space=space, tune_config=settings, run_config=named)
    assert tuner.fit().num_errors == 1
    assert "best so far, score=9" in capsys.readouterr().err
    mark("mended")

    assert tuner.fit().num_errors == 0
    assert "best so far" not in capsys.readouterr().err
