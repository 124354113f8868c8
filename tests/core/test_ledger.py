"""Where the time went, from made-up journals."""

import pytest

from runward._core.ledger import Ledger
from runward._core.timeline import timeline, totals
from runward._core.tree import RunTree
from runward._model import records as r
from runward._model.checkpoints import Manifest
from runward._model.faults import OUT_OF_TIME, Failure
from runward._model.jobs import Submission
from runward._model.reports import Row
from runward._model.retry import Backoff, Decision, Spent, Verdict
from runward._model.spec import (
    ClusterSpec,
    Function,
    JobSpec,
    Origin,
    Resources,
    SweepSpec,
    TrainSpec,
    TrialSpec,
)
from runward._model.states import State
from runward._model.timing import Overhead, Timing

SPEC = TrainSpec(Function("code"), Origin("/", (), "python", "3.11"), Resources(2, gpus=1))
WORKERS = (r.Worker(0, "n1", 1), r.Worker(1, "n1", 2))
FAILED = r.AttemptFailed(Failure((OUT_OF_TIME,)), Decision(Verdict.RESTART, Spent()))
RETURNED = r.AttemptEnded(returned=True)


def row(time):
    return Row(1, 1, time, 0.0, {})


def saved(time):
    return time, r.CheckpointCommitted(Manifest(0, "checkpoint", "here", row(time)))


def attempt(time, number=1, job=None):
    """Its workers are ready 2 s later."""
    ready = [(time + 2, r.WorkersReady(WORKERS)), (time + 2, r.Moved(State.RUNNING))]
    return [(time, r.AttemptStarted(number, allocation=job)), *ready]


def job(submitted_at, started_at, gpus):
    spec = JobSpec(ClusterSpec("slurm", Backoff(1, 1), 1), "job", None, (), {"gpus": gpus})
    held = Submission(1, "token", id="1", submitted_at=submitted_at, started_at=started_at)
    opened = r.Opened(spec, parent=r.ROOT, role=r.Role.ALLOCATION)
    return [(submitted_at, each) for each in (opened, r.AttemptStarted(1), r.JobChanged(held))]


def entries(root, **children):
    runs = {r.ROOT: root, **children}
    return [r.Entry(name, time, record) for name in runs for time, record in runs[name]]


def fold(root, now=None, is_queued=False, **children):
    tree = RunTree()
    for entry in entries(root, **children):
        tree.apply(entry)
    return Ledger(tree, r.ROOT, now, {}, is_queued=is_queued)


def parts(seconds):
    return {part.value: round(value, 6) for part, value in seconds.items() if value}


def test_a_restart_is_accounted_for_as_in_the_timeline():
    first = [*attempt(1), saved(30), (50, FAILED), (50, r.Moved(State.RESTARTING))]
    second = [*attempt(53, 2), (100, r.Timed(Timing(47, 2, Overhead(9, 4.5)))), (100, RETURNED)]
    records = [(0, r.Opened(SPEC)), *first, (51, r.AttemptEnded()), *second]
    ledger = fold(records)
    lost = {"steps_made_again": 20, "restarting": 5}
    kept = {"training": 58.5, "waiting_for_data": 9, "saving": 4.5}
    assert parts(ledger.seconds) == {"queued": 1, "starting": 2} | kept | lost
    assert sum(ledger.gpu_seconds.values()) == pytest.approx(2 * 99)
    assert ledger.goodput == pytest.approx(58.5 / 99)
    spent = totals(timeline(entries(records), r.ROOT, now=100, attended=True))
    assert spent == {"queued": 3, "working": sum(kept.values()), "lost": sum(lost.values())}


def test_the_time_between_a_killed_controller_and_the_next_is_nobodys():
    killed = [(0, r.Opened(SPEC)), *attempt(0), saved(12)]
    assert parts(fold(killed).seconds) == {"starting": 2, "training": 10}
    found = [(1000, r.Opened(SPEC)), (1000, r.AttemptEnded(row(21), was_lost=True))]
    ledger = fold([*killed, *found, *attempt(1001, 2)], now=1013)
    assert parts(ledger.seconds) == {
        "queued": 1,
        "starting": 4,
        "training": 20,
        "steps_made_again": 9,
    }


def test_a_pause_is_no_wait_in_the_queue():
    paused = [(0, r.Opened(SPEC)), (0, r.Moved(State.PAUSED))]
    assert parts(fold(paused, now=500).seconds) == {}
    assert parts(fold([*paused, (900, r.Moved(State.SCHEDULING))], now=905).seconds) == {
        "queued": 5
    }


def test_a_job_waits_with_no_controller_and_holds_gpus_that_are_not_used():
    adopted = [(0, r.Opened(SPEC)), (600, r.Opened(SPEC))]
    held = [*job(0, 600, gpus=4), (720, r.AttemptEnded())]
    ledger = fold([*adopted, *attempt(608, job="a"), (710, RETURNED)], a=held)
    assert parts(ledger.seconds) == {
        "queued": 600,
        "starting": 10,
        "training": 100,
        "held_idle": 10,
    }
    assert parts(ledger.gpu_seconds) == {"starting": 20, "training": 200, "held_idle": 260}


def test_a_job_whose_end_was_noticed_late_was_not_held_until_then():
    held = job(0, 0, gpus=2)
    held += [(9000, held[0][1]), (9001, r.AttemptEnded())]
    ledger = fold([(0, r.Opened(SPEC)), *attempt(0, job="a"), (100, RETURNED)], a=held)
    assert parts(ledger.gpu_seconds) == {"starting": 4, "training": 196}


def test_a_sweep_sums_its_trials_and_its_gpus_add_up_to_its_jobs():
    def trial(start, end):
        opened = r.Opened(TrialSpec(0, {}, b"", SPEC.resources), parent=r.ROOT, role=r.Role.TRIAL)
        return [(start, opened), *attempt(start, job="a"), (end, RETURNED)]

    trials = {"x": trial(0, 50), "y": trial(0, 30), "z": trial(60, 90)}
    held = [*job(0, 0, gpus=4), (100, r.AttemptEnded())]
    ledger = fold([(0, r.Opened(SweepSpec(SPEC, "code", 3, 3, 0)))], a=held, **trials)
    assert parts(ledger.seconds) == {"starting": 6, "training": 104, "held_idle": 20}
    assert sum(ledger.gpu_seconds.values()) == 4 * 100


@pytest.mark.parametrize("is_requeued", [True, False])
def test_no_gpu_is_held_while_a_job_that_has_gone_waits_to_be_followed(is_requeued):
    records = [(0, r.Opened(SPEC)), *attempt(0, job="a"), (100, r.Timed(Timing(100)))]
    records += [(100, r.Moved(State.SCHEDULING))] * is_requeued
    ledger = fold(records, now=1000, is_queued=not is_requeued, a=job(0, 0, gpus=2))
    assert parts(ledger.seconds) == {"queued": 900, "starting": 2, "training": 98}
    assert sum(ledger.gpu_seconds.values()) == 200


def test_the_save_after_a_warning_is_no_lost_work():
    warned = [(90, r.Moved(State.PREEMPTING)), (120, saved(92)[1]), (120, FAILED)]
    records = [(0, r.Opened(SPEC)), *attempt(0), *warned, (120, r.AttemptEnded()), *attempt(120, 2)]
    expected = {"starting": 2, "training": 90, "saving": 28, "restarting": 2}
    assert parts(fold(records).seconds) == expected


def test_data_that_was_waited_for_before_the_checkpoint_is_not_lost_with_what_followed():
    timed = r.Timed(Timing(100, 10, Overhead(data_s=35), saved_overhead=Overhead(data_s=30)))
    first = [*attempt(0), saved(50), (100, timed), (100, FAILED), (100, r.AttemptEnded())]
    ledger = fold([(0, r.Opened(SPEC)), *first, *attempt(100, 2)])
    kept = {"starting": 10, "waiting_for_data": 30, "training": 10}
    assert parts(ledger.seconds) == kept | {"steps_made_again": 50, "restarting": 2}
