"""The runs that the dashboard is tested on: `subjects.py FOLDER FUNCTION [ARGUMENT ...]`."""

import math
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from runward import train, tune
from runward.jobs import Map
from runward.train.collective import barrier


def trainer(function, name, workers=1, **settings):
    return train.DataParallelTrainer(
        function,
        scaling_config=train.ScalingConfig(workers),
        run_config=train.RunConfig(name=name),
        **settings,
    )


def restart_once():
    """Rank 0 saves at reports 2 and 6, and its first attempt dies after report 4."""
    rank, resumed = train.get_context().get_world_rank(), train.get_checkpoint() is not None
    print(f"\x1b[32mhello from rank {rank}\x1b[0m\n10%\r100%")
    for report in range(3 if resumed else 1, 7):
        metrics = {"loss": 10 * rank + report, "odd": math.nan if report == 5 else 0.0}
        if report in (2, 6):
            folder = train.get_context().get_staging_dir()
            Path(folder, f"rank-{rank}").write_text(str(report))
            train.report(metrics, train.Checkpoint(folder), validation=True)
        else:
            train.report(metrics)
        if report == 4 and not resumed:
            barrier()
            if rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            signal.pause()


def validate(checkpoint):
    with checkpoint.as_directory() as folder:
        return {"accuracy": int(Path(folder, "rank-0").read_text()) / 10}


def population():
    """The trial with the lower rate becomes a clone of the other."""

    def trial(config):
        last = train.get_checkpoint()
        for step in range(int(Path(last.path, "step").read_text()) + 1 if last else 1, 4):
            folder = train.get_context().get_staging_dir()
            Path(folder, "step").write_text(str(step))
            train.report(
                {"gain": config["lr"] * step, "cost": config["lr"]}, train.Checkpoint(folder)
            )

    scheduler = tune.schedulers.PopulationBasedTraining(
        "training_iteration", "gain", "max", 2, custom_explore_fn=lambda old: {"lr": old["lr"] + 1}
    )
    several = {"metric": ["gain", "cost"], "mode": ["max", "min"]}
    for name, ranking in {"population": {}, "front": several}.items():
        tune.Tuner(
            trial,
            param_space={"lr": tune.grid_search([1, 2])},
            tune_config=tune.TuneConfig(scheduler=scheduler, **ranking),
            run_config=train.RunConfig(name),
        ).fit()


def raise_markup(config):
    print(config["text"])
    train.report({config["text"]: 1})
    raise ValueError(config["text"])


def trial(config):
    if config["size"] == "huge":
        raise MemoryError("too large")
    for step in (1, 2, 3):
        odd = math.nan if config["rate"] == 9 else 0.0
        tune.report({"score": step * config["rate"], "steps": step, "odd": odd})


def save(metrics):
    folder = train.get_context().get_staging_dir()
    Path(folder, "weights").touch()
    train.report(metrics, train.Checkpoint(folder))


def save_often():
    """The best checkpoint is the third of 103, by a late digit of its last metric."""
    for step in range(1, 104):
        others = {f"m{number}": number for number in range(6)}
        save({"step": 10 * step, **others, "score": 0.9 - abs(step - 3) * 1e-7})


def wide_trial(config):
    """Only `weight` has a bearing on the loss."""
    if config["model"].endswith("broken"):
        raise ValueError("\x1b[31mno such\x1b[0m \x1b]8;;file:///model\x1b\\model\x1b]8;;\x1b\\")
    for extra in (2, 1, 0):
        save({"loss": config["weight"] + extra, "converged": not extra})


def crowded():
    """A run with many checkpoints, and a sweep with many parameters and failures."""
    ranking = train.CheckpointConfig(checkpoint_score_attribute="score")
    train.DataParallelTrainer(
        save_often,
        train_loop_config={"prompt": "word " * 100 + "\nthe end"},
        run_config=train.RunConfig("saver", checkpoint_config=ranking),
    ).fit()
    models = [f"an-organisation/a-family-of-language-models-{end}" for end in (*"abc", "broken")]
    tune.Tuner(
        wide_trial,
        param_space={
            **{f"noise{number}": tune.uniform(1, 2) for number in range(12)},
            "model": tune.grid_search(models),
            "bias": tune.choice([True, False]),
            "rate": tune.loguniform(1e-5, 1e-1),
            "weight": tune.uniform(0, 0.5),
        },
        tune_config=tune.TuneConfig(metric="loss", mode="min", num_samples=13, seed=1),
        run_config=tune.RunConfig("wide"),
    ).fit()


def eat(config):
    while True:
        for food in Path().glob(f"{config['name']}.*.food"):
            food.unlink()
            print("ate", food.name)
            save({"loss": int(food.name.split(".")[1])})
        time.sleep(0.02)


def ended(odd_name, markup):
    validation = train.ValidationConfig(validate)
    trainer(restart_once, "restarted", 2, validation_config=validation).fit()
    with suppress(train.TrainingFailedError):
        trainer(raise_markup, odd_name, train_loop_config={"text": markup}).fit()
    tune.Tuner(
        trial,
        param_space={
            "rate": tune.grid_search([1, 100, 9]),
            "size": tune.grid_search(["small", "huge"]),
            "constant": 0,
        },
        tune_config=tune.TuneConfig(metric="score", mode="max"),
        run_config=tune.RunConfig(name="sweep"),
    ).fit()


def waiting(name):
    trainer(eat, name, train_loop_config={"name": name}).start()


class Chatty:
    """Prints as a worker loads it, which is outside any task."""

    def __reduce__(self):
        return print, ("loading the model",)


def mapped(name, markup):
    """A map that holds at its last item until it is fed, and a run that comes after it."""

    chatty = Chatty()

    def task(item, model=chatty):
        if item in (markup, "bad"):
            raise ValueError("no good")
        while item == "last" and not Path(f"{name}.1.food").exists():
            time.sleep(0.02)

    Map(task, [1, markup, 2, "bad", 3, "last"], name=name, max_workers=1).start()
    after = train.RunConfig(f"after-{name}", after=[name])
    train.DataParallelTrainer(lambda: None, run_config=after).start()


if __name__ == "__main__":
    folder, function, *arguments = sys.argv[1:]
    os.chdir(folder)
    subjects = {each.__name__: each for each in (ended, waiting, population, crowded, mapped)}
    subjects[function](*arguments)
