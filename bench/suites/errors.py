"""The lines that reach the console, on stdout and stderr together, when workers raise.

The program catches nothing. The sweep has no peer, since Ray Tune does not take Ray Train 2's
trainers.
"""

from bench.harness import program, ray_train, runward_train, torchrun
from bench.table import Target, compare


def lines(bench, command, exit_code=1):
    with bench.start(command) as started:
        started.wait(exit_code)
        if "I am failing" not in started.output:
            raise started.failure("the workers' error was not shown")
        return {"lines": len(started.output.splitlines())}


def measure(bench):
    ours = bench.contender("runward", lines, runward_train("fail", workers=4), repeats=3)
    peers = [
        bench.contender("torchrun", lines, torchrun("fail", workers=4), peer=True),
        bench.contender("Ray Train", lines, ray_train("fail", workers=4), peer=True),
    ]
    sweep = bench.contender("runward", lines, program("failing_sweep", {}), 0)
    bench.interleave(ours, sweep, *peers)
    what, target = "Console lines when 4 workers raise", Target("at most", 20)
    yield from compare(what, "lines", "lines", [ours], target=target, peers=peers)
    what, target = "Console lines when 10 trials of 4 workers raise", Target("at most", 30)
    yield from compare(what, "lines", "lines", [sweep], target=target)
