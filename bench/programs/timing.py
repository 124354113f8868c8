"""Prints the seconds that timing adds to a step, on a worker and on the lead agent together."""

import statistics
import time

import msgspec
import torch

from runward._core.attempts import AttemptLog
from runward._core.group.messages import Stepped
from runward._core.group.outbox import Outbox
from runward._core.group.timekeeper import Timekeeper
from runward._core.instructions import StartGroup
from runward._model.retry import Spent
from runward._model.spec import Function, Origin, TrainSpec
from runward.train._state.stopwatch import Stopwatch

RANKS, STEP_S = 8, 0.05

spec = TrainSpec(Function("code"), Origin("/", (), "python", "3"))
outbox = Outbox(AttemptLog(StartGroup(spec, 1, Spent(), None, 0)), 0)
timekeeper, stopwatch = Timekeeper(outbox, RANKS), Stopwatch()
plain, hooked = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)
stopwatch.begin_loop(list(hooked.parameters()), ends_at_gradient=True)


def took(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def begin():
    stopwatch.start()
    stopwatch.opened(1)


def end(step):
    stopwatch.end_step(1)
    with stopwatch.saving():
        laps, data_s, saving_s = stopwatch.take()
    msgspec.msgpack.decode(msgspec.msgpack.encode(laps))
    marks = [Stepped(x, step, laps=laps, data_s=data_s, saving_s=saving_s) for x in range(RANKS)]
    outbox.now += STEP_S
    timekeeper.complete_step(marks, STEP_S)


def backward(model):
    time.sleep(STEP_S)
    return took(model(torch.ones(4)).backward)


costs = [took(begin) - backward(plain) + backward(hooked) + took(end, n) for n in range(160)]
print(statistics.mean(costs[40:]))
