"""Searchers, driven by real sweeps."""

import statistics

import pytest

from runward import train, tune
from runward.tune.search import BasicVariantGenerator, ConcurrencyLimiter
from runward.tune.search.optuna import OptunaSearch
from tests.tune.kit import export, grid, sweep

pytestmark = pytest.mark.usefixtures("lab")


def test_a_seed_repeats_a_nested_search_whatever_the_concurrency():
    space = {
        "net": {"depth": tune.grid_search([1, 2]), "act": tune.choice(["relu", "tanh"])},
        "lr": [tune.loguniform(1e-4, 1), tune.qloguniform(0.1, 10, 0.1)],
        "drop": (tune.uniform(0, 1), tune.quniform(0, 1, 0.25)),
        "batch": {"size": tune.randint(1, 99), "step": tune.qrandint(8, 64, 8)},
        "width": tune.sample_from(lambda config: 10 * config["net"]["depth"]),
    }

    def configs(**settings):
        config = tune.TuneConfig(num_samples=2, **settings)
        results = tune.Tuner(
            lambda config: tune.report({"got": repr(config)}), param_space=space, tune_config=config
        ).fit()
        assert [r.metrics["got"] for r in results] == [repr(r.config) for r in results]
        return [result.config for result in results]

    first = configs(seed=1)
    assert [(c["net"]["depth"], c["width"]) for c in first] == [(1, 10), (2, 20)] * 2
    assert configs(seed=1, max_concurrent_trials=1) == first
    assert configs(seed=2) != first


def test_a_choice_may_be_any_object():
    results = sweep(lambda config: tune.report({"y": config["f"](-2)}), grid(f=[abs, str]))
    assert [(r.config["f"], r.metrics["y"]) for r in results] == [(abs, 2), (str, "-2")]
    assert [trial["config"] for trial in export()["trials"]] == [{"f": "abs"}, {"f": "str"}]


def test_optuna_closes_in_on_the_best_value_and_stays_off_the_console(capfd):
    results = sweep(
        lambda config: tune.report({"loss": abs(config["x"] - 30)}),
        {"x": tune.uniform(-100, 100)},
        metric="loss",
        mode="min",
        search_alg=OptunaSearch(seed=0),
        num_samples=40,
        max_concurrent_trials=1,
    )
    losses = [result.metrics["loss"] for result in results]
    assert statistics.median(losses[20:]) < 25  # Random draws would give 50.
    assert all(line.startswith(("runward: ", "  ")) for line in capfd.readouterr().err.splitlines())


def test_a_sampler_that_runs_out_ends_an_unlimited_sweep():
    import optuna

    sampler = optuna.samplers.GridSampler({"x": [1, 2, 3]})
    results = sweep(
        lambda config: tune.report({"y": config["x"]}),
        {"x": tune.choice([1, 2, 3])},
        search_alg=OptunaSearch(sampler=sampler, metric="y", mode="max"),
        num_samples=-1,
    )
    assert sorted(result.config["x"] for result in results) == [1, 2, 3]
    assert results.get_best_result().config == {"x": 3}
    assert export()["detail"] == "3 of 3 trials finished; the searcher has no more to try"


def test_optuna_searches_a_trainer_by_a_function_and_outlives_failed_trials():
    def loop(config):
        train.report({"y": 1 / config["x"]})

    def space(trial):
        trial.suggest_int("train_loop_config/x", 0, 3)

    points = [{"train_loop_config": {"x": x}} for x in (0, 1)]
    searcher = OptunaSearch(space, "y", "max", points_to_evaluate=points, seed=0)
    results = sweep(train.DataParallelTrainer(loop), search_alg=searcher, num_samples=5)
    assert (len(results), results[0].status) == (5, "ERRORED")
    assert results.get_best_result().config == {"train_loop_config": {"x": 1}}


def test_an_error_in_the_search_ends_the_sweep_with_the_users_frame(lab, capsys):
    def width(config):
        return 1 / config["x"]

    with pytest.raises(train.TrainingFailedError, match="sweep ERRORED: raised ZeroDivisionError"):
        sweep(lambda config: None, {**grid(x=[1, 0, 2]), "width": tune.sample_from(width)})
    printed = capsys.readouterr().err
    assert printed.count("Traceback") == printed.count('File "') == 1
    assert 'return 1 / config["x"]' in printed
    assert not lab.processes()


@pytest.mark.parametrize(("own", "sweeps"), [(1, None), (1, 3), (3, 1)])
def test_the_lower_of_a_limiters_limit_and_the_sweeps_holds(own, sweeps):
    small = tune.with_resources(lambda config: None, {"cpu": 0.1})
    limiter = ConcurrencyLimiter(BasicVariantGenerator(), max_concurrent=own)
    sweep(small, num_samples=2, search_alg=limiter, max_concurrent_trials=sweeps)
    [first], [second] = export(0)["attempts"], export(1)["attempts"]
    assert first["ended_at"] <= second["started_at"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((BasicVariantGenerator(), 0), "max_concurrent must be"),
        ((BasicVariantGenerator(), 2, True), "leave batch out"),
        ((BasicVariantGenerator, 2), "an instance, not the class"),
        (("optuna", 2), "search_alg must be one of"),
    ],
)
def test_a_bad_limiter_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        ConcurrencyLimiter(*arguments)
