"""So many trials that draw a number and report it. Only the sweep itself is timed."""

import os
import re
import time
from pathlib import Path

import probe


def with_tune(tune, trials, run_config, **settings):
    def trial(config):
        tune.report({"score": config["x"]})

    tuner = tune.Tuner(
        trial,
        param_space={"x": tune.uniform(0, 1)},
        tune_config=tune.TuneConfig(metric="score", mode="max", num_samples=trials, **settings),
        run_config=tune.RunConfig(name="sweep", **run_config),
    )
    return lambda: tuner.fit().num_terminated


def runward(trials):
    from runward import tune

    return with_tune(tune, trials, {})


def ray_tune(trials):
    import ray
    from ray import tune

    ray.init(address="local", num_cpus=len(os.sched_getaffinity(0)), include_dashboard=False)
    run_config = {"storage_path": os.path.join(probe.FOLDER, "runs"), "verbose": 0}
    return with_tune(tune, trials, run_config, reuse_actors=True)


def with_optuna(storage, trials):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(storage=storage, sampler=optuna.samplers.RandomSampler())
    finished = []

    def optimize():
        study.optimize(
            lambda trial: trial.suggest_float("x", 0, 1),
            n_trials=trials,
            callbacks=[lambda _, trial: finished.append(trial.number)],
        )
        return len(finished)

    return optimize


def optuna_sqlite(trials):
    return with_optuna("sqlite:///study.db", trials)


def optuna_journal(trials):
    from optuna.storages import JournalStorage
    from optuna.storages.journal import JournalFileBackend

    return with_optuna(JournalStorage(JournalFileBackend("study.log")), trials)


config = probe.config()
run = globals()[config["tuner"]](config["trials"])
started = time.perf_counter()
finished = run()
took_s = time.perf_counter() - started
if finished != config["trials"]:
    raise RuntimeError(f"only {finished} of {config['trials']} trials finished")
peak_kib = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
probe.note(took_s=took_s, rate=finished / took_s, peak_mib=peak_kib / 1024)
