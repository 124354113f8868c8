"""Who is named as a straggler, from made-up times."""

from random import Random

import pytest

from runward._core.attempts import AttemptLog
from runward._core.group import messages as m
from runward._core.group.outbox import Outbox
from runward._core.group.timekeeper import Timekeeper
from runward._core.instructions import StartGroup
from runward._model import records as r
from runward._model.retry import Spent
from runward._model.spec import Function, Origin, TrainSpec
from runward._model.timing import GpuUse

SPEC = TrainSpec(Function("code"), Origin("/", (), "python", "3.11"))


def keeper(size):
    outbox = Outbox(AttemptLog(StartGroup(SPEC, 1, Spent(), None, 0)), 0)
    return outbox, Timekeeper(outbox, size)


def stragglers(size, steps, lap):
    """What the controller is told, and after which step. `lap` takes a rank and a step."""
    (outbox, timekeeper), told = keeper(size), []
    for step in range(1, steps + 1):
        laps = [m.Lap(*lap(rank, step)) for rank in range(size)]
        step_s = max(each.data_s + each.compute_s for each in laps) + 0.01
        outbox.now += step_s
        timekeeper.complete_step(
            [m.Stepped(n, step, laps=(x,)) for n, x in enumerate(laps)], step_s
        )
        timed = (each.news for each in outbox.take() if isinstance(each.news, r.Timed))
        told += [(step, each.timing.straggler) for each in timed]
    return told


@pytest.mark.parametrize("size", [2, 3, 8, 64])
@pytest.mark.parametrize("is_data", [False, True])
@pytest.mark.parametrize("onset", [0, 200])
def test_a_rank_slowed_by_30_percent_is_named_within_50_steps(size, is_data, onset):
    random = Random(size)

    def lap(rank, step):
        extra = 0.015 * (rank == size - 1 and onset < step <= onset + 100)
        return 0.005 + extra * is_data, 0.045 * random.gauss(1, 0.05) + extra * (not is_data)

    told = stragglers(size, onset + 400, lap)
    step, named = next((step, slow) for step, slow in told if slow)
    assert onset < step <= onset + 50
    assert (named.rank, named.is_data) == (size - 1, is_data)
    assert 1.15 < named.ratio < 1.4
    assert told[-1][1] is None


@pytest.mark.parametrize("size", [2, 3, 16])
@pytest.mark.parametrize("spread", [0.05, 0.3, 1.0])
def test_noise_pauses_and_rank_0s_chores_accuse_nobody(size, spread):
    random = Random(size)

    def lap(rank, step):
        pause_s = random.expovariate(5) * (random.random() < 0.1)
        chores_s = 0.5 * (rank == 0 and step % 10 == 0)
        return pause_s, 0.05 * random.lognormvariate(0, spread) + chores_s

    told = stragglers(size, 3000, lap)
    assert {slow for _, slow in told} == {None}
    assert len(told) < 60


def test_a_hiccup_through_many_short_steps_accuses_nobody():
    told = stragglers(2, 2000, lambda rank, step: (0, 0.002 + 0.003 * (rank and 99 < step < 160)))
    assert {slow for _, slow in told} == {None}


def test_a_gpu_that_sits_idle_is_told_of_once():
    (outbox, timekeeper), told = keeper(2), []
    for minute in range(40):
        outbox.now = 60.0 * minute
        second = GpuUse(0.5 * (minute == 5), 0.1)
        timekeeper.read_gpus(m.GpusRead("n1", {"0": GpuUse(0.9, 0.7), "1": second}))
        told += [(minute, each.news) for each in outbox.take()]
    [(minute, noted)] = [each for each in told if isinstance(each[1], r.Noted)]
    assert (minute, noted.warning.facts["gpu"]) == (16, "1")
    use = told[-1][1].timing.gpus
    assert (round(use.busy, 2), use.memory) == (0.46, 0.7)


def test_workers_that_say_nothing_leave_signs_of_life():
    outbox, timekeeper = keeper(1)
    for outbox.now in range(120, 86_400, 120):
        timekeeper.read_gpus(m.GpusRead("n1", {}))
    told = [each.news.timing for each in outbox.take()]
    assert told[-1].age_s >= 86_400 - 720
    assert len(told) < 200
    assert {each.gpus for each in told} == {None}
