"""A sweep of this same script, which prints a score that stops it, and times the SIGTERM."""

import signal
import sys
import time

import probe


def sweep(trials):
    from runward import tune

    tune.Tuner(
        tune.Command([__file__, '{"trials": 0}']),
        tune_config=tune.TuneConfig(
            metric="score", mode="max", num_samples=trials, max_concurrent_trials=1
        ),
        run_config=tune.RunConfig(stop={"score": 1}),
    ).fit()


def trial():
    def stopped(*_):
        probe.note(verdict_s=time.perf_counter() - printed_at)
        sys.exit()

    signal.signal(signal.SIGTERM, stopped)
    print("score: 0")
    time.sleep(0.2)
    printed_at = time.perf_counter()
    print("score: 1")
    time.sleep(60)


if trials := probe.config()["trials"]:
    sweep(trials)
else:
    trial()
