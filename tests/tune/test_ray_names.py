"""What Ray Tune's programs use besides functions: classes, callbacks, stoppers and `init`."""

import os
import pickle
import signal
from pathlib import Path

import pytest

import runward
from runward import tune
from runward._model.errors import UsageError
from runward.tune import stopper
from runward.tune.logger import LoggerCallback
from runward.tune.schedulers import PopulationBasedTraining
from support import eventually
from tests.tune.kit import export, grid, mark, marks, sweep

pytestmark = pytest.mark.usefixtures("lab")


class Counter(tune.Trainable):
    def setup(self, config, last=99):
        self.total, self.last = 0, last

    def step(self):
        mark("step", self.iteration)
        if self.iteration == 3 and self.config.get("dies") and not marks("died"):
            mark("died")
            os.kill(os.getpid(), signal.SIGKILL)
        self.total += self.config["x"]
        return {"total": self.total, "done": self.iteration + 1 == self.last}

    def save_checkpoint(self, checkpoint_dir):
        return {"total": self.total}

    def load_checkpoint(self, checkpoint):
        self.total = checkpoint["total"]

    def cleanup(self):
        mark("cleaned")


def total_in(checkpoint):
    [file] = Path(checkpoint.path).iterdir()
    return pickle.loads(file.read_bytes())["total"]


def test_a_class_is_stepped_until_it_is_stopped_and_is_saved_then():
    [result] = sweep(Counter, {"x": 2}, run={"stop": {"training_iteration": 5}})
    assert (result.metrics["total"], total_in(result.checkpoint)) == (10, 10)
    assert (len(marks("step")), marks("cleaned")) == (5, ["x"])


def test_a_class_goes_on_from_its_checkpoint_until_it_is_done():
    kept = tune.CheckpointConfig(checkpoint_frequency=2)
    trainable = tune.with_parameters(Counter, last=5)
    [result] = sweep(trainable, {"x": 1, "dies": True}, run={"checkpoint_config": kept})
    assert marks("step")[-2:] == ["3", "4"]
    assert [total_in(saved) for saved, _ in result.best_checkpoints] == [2, 4]
    assert (total_in(result.checkpoint), export(0)["detail"]) == (5, "all workers returned")


def test_a_class_is_saved_when_a_population_pauses_it():
    scheduler = PopulationBasedTraining(
        "training_iteration", perturbation_interval=3, hyperparam_mutations={"x": [10]}
    )
    run = {"stop": stopper.MaximumIterationStopper(6)}
    results = sweep(
        Counter, grid(x=[1, 2]), metric="total", mode="max", scheduler=scheduler, run=run
    )
    assert ([result.metrics["total"] for result in results], len(marks("step"))) == ([36, 12], 12)


def test_a_callback_hears_of_each_trial_in_rays_terms():
    class Log(LoggerCallback):
        def __init__(self):
            self.heard = []

        def log_trial_result(self, iteration, trial, result):
            self.heard.append((str(trial), result["config"]["x"], result["training_iteration"]))

        def log_trial_end(self, trial, failed=False):
            self.heard.append((trial.status, failed))

        def on_experiment_end(self, trials, **info):
            self.heard.append(len(trials))

    log, name = Log(), lambda trial: f"{trial.trainable_name}-{trial.config['x']}"
    settings = {"max_concurrent_trials": 1, "trial_dirname_creator": name, "reuse_actors": True}
    results = sweep(inverse, grid(x=[1, 0]), run={"callbacks": [log]}, **settings)
    assert log.heard == [("inverse-1", 1, 1), ("TERMINATED", False), ("ERROR", True), 2]
    assert [Path(result.path).name for result in results] == ["inverse-1", "inverse-0"]


def inverse(config):
    print("working")
    return {"y": 1 / config["x"]}


@pytest.mark.parametrize(
    ("name", "told"), [("same", "two trials would be named"), ("journal", "needs that")]
)
def test_a_trials_name_must_be_free(name, told):
    with pytest.raises(runward.train.TrainingFailedError, match=told):
        sweep(inverse, grid(x=[1, 2]), trial_name_creator=lambda _: name)


def test_verbose_0_leaves_only_failures(capfd):
    sweep(inverse, {"x": 1}, run={"verbose": False})
    assert capfd.readouterr() == ("", "")
    sweep(inverse, {"x": 0}, run={"verbose": 0, "fresh": True})
    assert "ZeroDivisionError" in capfd.readouterr().err


def test_init_sets_how_many_trials_run_at_once():
    def trial(config):
        mark("began")
        eventually(lambda: len(marks("began")) == config["all"])

    count = os.cpu_count() + 1
    runward.init(num_cpus=count, configure_logging=False)
    try:
        with pytest.raises(UsageError, match="called already"):
            runward.init()
        assert sweep(trial, {"all": count}, num_samples=count).num_terminated == count
    finally:
        runward.shutdown()
    with pytest.raises(UsageError, match="only Ray could act on"):
        runward.init(object_store_memory=1)


def first_stop(rule, values):
    results = (
        {"training_iteration": n, **({} if x is None else {"m": x})}
        for n, x in enumerate(values, 1)
    )
    return next((result["training_iteration"] for result in results if rule("a", result)), None)


def test_the_plateau_stoppers():
    flat = [9, 5, None, 5, 5, 1, 1, 1]
    assert first_stop(stopper.TrialPlateauStopper("m", num_results=3, grace_period=0), flat) == 5
    assert first_stop(stopper.TrialPlateauStopper("m", 0.01, 3, 0, 2, "min"), flat) == 8
    assert first_stop(stopper.TrialPlateauStopper("m"), [float("nan")] * 9) is None
    whole = stopper.ExperimentPlateauStopper("m", top=2, patience=2)
    either = stopper.CombinedStopper(stopper.MaximumIterationStopper(99), whole)
    assert (first_stop(either, flat), either.stop_all()) == (5, True)


def test_a_timeout_ends_trials_that_never_report():
    results = sweep(lambda _: eventually(lambda: False), run={"stop": stopper.TimeoutStopper(1.0)})
    assert (len(results), "the time budget of 1" in export()["detail"]) == (1, True)


def test_lightning_reports_for_a_trial(lab):
    lab.python(
        """
        import lightning, torch
        from runward import tune
        from runward.train.torch import enable_reproducibility
        from runward.tune.integration.pytorch_lightning import TuneReportCheckpointCallback


        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, batch):
                return self.layer(batch).square().mean()

            def validation_step(self, batch):
                self.log("ptl/loss", self.training_step(batch))

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)


        def trial(config):
            enable_reproducibility(7)
            data = torch.utils.data.DataLoader(torch.randn(8, 1), shuffle=True)
            callback = TuneReportCheckpointCallback({"loss": "ptl/loss"})
            trainer = lightning.Trainer(max_epochs=2, logger=False, callbacks=[callback])
            trainer.fit(Model(), data, data)


        first, second = tune.Tuner(trial, tune_config=tune.TuneConfig(num_samples=2)).fit()
        assert first.metrics["loss"] == second.metrics["loss"]
        assert first.metrics["training_iteration"] == 2
        assert torch.load(f"{first.checkpoint.path}/checkpoint")["epoch"] == 1
        """
    )
