"""Searchers and schedulers that were written for Ray Tune."""

import random
from pathlib import Path

import pytest

from runward import runs, train, tune
from runward._model.errors import UsageError
from runward.tune.experiment import Trial
from runward.tune.schedulers import ASHAScheduler, FIFOScheduler, TrialScheduler
from runward.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Repeater, Searcher
from support import eventually
from tests.tune.kit import export, grid, load, mark, marks, save, statuses, sweep, tuner

pytestmark = pytest.mark.usefixtures("lab")

LOSS = {"metric": "loss", "mode": "min"}


class Climber(Searcher):
    """Tries one point at a time, near the best so far."""

    def __init__(self):
        self.best, self.live = (99.0, 0.0), {}

    def suggest(self, trial_id):
        if self.live:
            return None
        self.live[trial_id] = self.best[1] + random.uniform(0, 1)
        return {"x": self.live[trial_id]}

    def on_trial_result(self, trial_id, result):
        assert result["config"]["x"] == self.live[trial_id]

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.best = min(self.best, (result[self.metric], self.live.pop(trial_id)))


def distance(config):
    if train.get_context().get_trial_name() == "trial_00003" and Path("hold").exists():
        mark("held")
        eventually(lambda: not Path("hold").exists())
    return {"loss": abs(config["x"] - config.get("goal", 0))}


def test_a_searcher_is_rebuilt_after_an_abort_and_goes_on_as_it_would_have(lab):
    def start(**run):
        return tuner(
            distance, {"goal": 2}, search_alg=Climber(), num_samples=7, seed=1, run=run, **LOSS
        )

    expected = [result.config for result in start().fit()]
    assert len({config["x"] for config in expected}) == 7
    Path("hold").touch()
    run = start(fresh=True).start()
    eventually(lambda: marks("held"))
    run.abort()
    Path("hold").unlink()
    run.resume()
    assert [result.config for result in run.result()] == expected


class Unseeded(Searcher):
    def suggest(self, trial_id):
        return {"x": random.SystemRandom().random()}

    def on_trial_complete(self, trial_id, result=None, error=False):
        mark("told", error)

    def add_evaluated_point(self, parameters, value):
        mark("added", parameters["x"] == value)


def test_a_result_is_never_credited_to_another_config():
    for count in (2, 3):
        sweep(distance, search_alg=Unseeded(), num_samples=count, **LOSS)
    assert marks("told") == ["False", "False", "True", "True", "False"]
    assert marks("added") == ["True", "True"]


class Listed(Searcher):
    def set_search_properties(self, metric, mode, config, **spec):
        self.left = list(config["x"].categories)
        return True

    def suggest(self, trial_id):
        if len(self.left) == 1 and Path("hold").exists():
            eventually(lambda: marks("past the verdicts"))
        return {"x": self.left.pop(0)} if self.left else Searcher.FINISHED


def test_a_slow_searcher_holds_up_no_verdict():
    def trial(config):
        for _ in range(3):
            tune.report({"loss": 1})
        mark("past the verdicts")

    Path("hold").touch()
    space, scheduler = {"x": tune.choice([1, 2])}, ASHAScheduler()
    results = sweep(trial, space, search_alg=Listed(), scheduler=scheduler, num_samples=-1, **LOSS)
    assert [result.config["x"] for result in results] == [1, 2]


def test_a_slow_scheduler_holds_up_no_new_trial():
    class Slow(FIFOScheduler):
        def on_trial_result(self, tune_controller, trial, result):
            eventually(lambda: len(marks("silent")) == 3)
            return self.CONTINUE

    def trial(config):
        return mark("silent") if config["x"] else {"loss": 1}

    assert sweep(trial, grid(x=range(4)), scheduler=Slow(), **LOSS).num_terminated == 4


class Halving(FIFOScheduler):
    """Waits for every trial at each second report, and stops the worst."""

    def __init__(self):
        super().__init__()
        self.released = []

    def on_trial_result(self, tune_controller, trial, result):
        if result["training_iteration"] % 2:
            return TrialScheduler.CONTINUE
        live = tune_controller.get_live_trials()
        reached = [each.last_result.get("training_iteration") for each in live]
        if reached == [result["training_iteration"]] * len(live):
            *self.released, worst = sorted(live, key=lambda each: each.last_result[self.metric])
            tune_controller.stop_trial(worst)
        return TrialScheduler.PAUSE

    def choose_trial_to_run(self, tune_controller):
        for trial in tune_controller.get_trials():
            is_due = trial in self.released and trial.status == Trial.PAUSED
            if is_due or trial.status == Trial.PENDING:
                self.released = [each for each in self.released if each is not trial]
                return trial
        return None


def counting(config):
    for step in range(load(train.get_checkpoint(), 0) + 1, 99):
        mark("step", (config["x"], step))
        save(step, {"loss": config["x"]})


def test_a_scheduler_pauses_chooses_and_stops_trials():
    results = sweep(
        counting, grid(x=[2, 3, 1]), scheduler=Halving(), max_concurrent_trials=1, **LOSS
    )
    assert [result.metrics["training_iteration"] for result in results] == [4, 2, 6]
    assert len(marks("step")) == 12
    assert export(1)["detail"] == "stopped early: Halving said so"


def test_a_scheduler_that_lets_nobody_go_on_ends_the_sweep():
    class Stuck(TrialScheduler):
        def on_trial_result(self, tune_controller, trial, result):
            return self.PAUSE

        def choose_trial_to_run(self, tune_controller):
            return None

    with pytest.raises(train.TrainingFailedError, match="paused 2 trials, and chooses none"):
        sweep(counting, grid(x=[1, 2]), scheduler=Stuck())


@pytest.mark.parametrize(
    "hook", ["suggest", "on_trial_result", "on_trial_add", "on_trial_complete"]
)
def test_one_that_raises_ends_the_sweep_with_its_traceback_once(capfd, hook):
    def broken(self, *arguments, **keywords):
        raise KeyError("in my rule")

    is_searcher = hook in ("suggest", "on_trial_result")
    rule = type("Mine", (Climber if is_searcher else FIFOScheduler,), {hook: broken})()
    settings = {"search_alg": rule} if is_searcher else {"scheduler": rule}
    with pytest.raises(train.TrainingFailedError, match="in my rule"):
        sweep(distance, {"x": 1}, num_samples=4, **settings, **LOSS)
    assert capfd.readouterr().err.count('raise KeyError("in my rule")') == 1


def test_repeats_are_told_and_ranked_by_their_mean(lab):
    class Recording(Listed):
        def on_trial_complete(self, trial_id, result=None, error=False):
            mark("told", (result["config"]["x"], result["loss"]))

    def trial(config):
        return {
            "loss": {"lucky": [0, 9, 9], "sound": [3, 2, 4]}[config["x"]][config["__trial_index__"]]
        }

    searcher = Repeater(ConcurrencyLimiter(Recording(), 1), 3)
    results = sweep(
        trial, {"x": tune.choice(["lucky", "sound"])}, search_alg=searcher, num_samples=6, **LOSS
    )
    assert sorted(marks("told")) == ["('lucky', 6.0)", "('sound', 3.0)"]
    assert results.get_best_result().config == {"x": "sound", "__trial_index__": 1}
    assert "loss=3 over 3 repeats" in lab.cli("status", "sweep").output


def test_a_config_with_a_repeat_that_diverges_has_failed():
    class Recording(Listed):
        def on_trial_complete(self, trial_id, result=None, error=False):
            mark("told", error)

    def trial(config):
        return {"loss": [0, float("nan")][config["__trial_index__"]]}

    sweep(
        trial, {"x": tune.choice([1])}, search_alg=Repeater(Recording(), 2), num_samples=2, **LOSS
    )
    assert marks("told") == ["True"]


def test_a_front_is_of_the_repeats_means():
    def trial(config):
        cost = {"lucky": [0, 10], "steady": [1, 1]}[config["x"]][config["__trial_index__"]]
        return {"a": cost, "b": cost}

    searcher = Repeater(tune.search.BasicVariantGenerator(), 2)
    objectives = {"metric": ["a", "b"], "mode": ["min", "min"]}
    results = sweep(
        trial, grid(x=["lucky", "steady"]), search_alg=searcher, num_samples=2, **objectives
    )
    assert {result.config["x"] for result in results.pareto_front()} == {"steady"}


def test_several_objectives_give_a_front(lab):
    from runward.tune.search.optuna import OptunaSearch

    def trial(config):
        tune.report({"cost": config["x"] + config["waste"]})
        tune.report({"gain": config["x"]})

    space = {"x": tune.randint(0, 3), "waste": tune.choice([0, 5])}
    points = [{"x": x, "waste": waste} for x in range(3) for waste in (5, 0)]
    searcher = OptunaSearch(points_to_evaluate=points)
    results = sweep(
        trial,
        space,
        metric=["cost", "gain"],
        mode=["min", "max"],
        search_alg=searcher,
        num_samples=6,
    )
    assert [result.config for result in results.pareto_front()] == points[1::2]
    assert export()["pareto_front"] == [f"sweep/trial_0000{n}" for n in (1, 3, 5)]
    assert "trial_00003, cost=1 gain=1 with x=1 waste=0" in lab.cli("status", "sweep").output
    assert results.get_best_result("gain").config["x"] == 2
    with pytest.raises(UsageError, match="pareto_front"):
        results.get_best_result()


@pytest.mark.parametrize("target", ["sweep", "sweep/trial_00001"])
@pytest.mark.parametrize("is_live", [True, False])
def test_an_aborted_trial_can_be_resumed(lab, target, is_live):
    def trial(config):
        mark("began", load(train.get_checkpoint()))
        save(config["x"])
        mark("saved")
        eventually(Path(f"go-{config['x']}").exists)

    run = tuner(trial, grid(x=[0, 1])).start()
    eventually(lambda: len(marks("saved")) == 2)
    runs.get("sweep/trial_00001").abort()
    for x in (1,) if is_live else (0, 1):
        Path(f"go-{x}").touch()
    assert is_live or run.wait() == "FINISHED"
    lab.cli("resume", target)
    Path("go-0").touch()
    run.wait()
    assert (statuses(), marks("began")) == (["FINISHED"] * 2, ["None", "None", "1"])


class Hooked(BasicVariantGenerator):
    def suggest(self, trial_id):
        return {}


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"search_alg": Climber()}, "Climber has not taken the space"),
        ({"search_alg": Hooked()}, "Hooked.suggest would never be called"),
        ({"search_alg": Repeater(Listed(), 2), "num_samples": 3}, "a multiple of 2"),
        ({"scheduler": FIFOScheduler}, "an instance, not the class"),
        ({"metric": ["a", "b"], "mode": "min"}, "a mode for each metric"),
        (
            {"metric": ["a", "b"], "mode": ["min"] * 2, "scheduler": ASHAScheduler()},
            "give it its own",
        ),
    ],
)
def test_a_mistake_is_named(settings, told):
    with pytest.raises(UsageError, match=told):
        sweep(distance, {"x": tune.choice([1])}, **settings)
