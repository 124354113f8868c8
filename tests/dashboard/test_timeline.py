import pytest

from runward._core.timeline import timeline, totals
from runward._model import records as r
from runward._model.checkpoints import Manifest
from runward._model.faults import Failure
from runward._model.reports import Row
from runward._model.retry import Decision, Spent, Verdict
from runward._model.spec import Function, Origin, Script, SweepSpec, TrainSpec
from runward._model.states import State

ORIGIN = Origin("/", (), "python", "3.11")
TRAINING = TrainSpec(Function("code"), ORIGIN)


def row(time):
    return Row(1, 1, time, 0.0, {})


def saved(time):
    return time, r.CheckpointCommitted(Manifest(0, "checkpoint", "here", row(time)))


def begin(time, attempt=1, spec=TRAINING):
    """It is RUNNING 2 s later."""
    return [
        (time, r.Opened(spec)),
        (time + 1, r.Moved(State.SCHEDULING)),
        (time + 1, r.AttemptStarted(attempt)),
        (time + 2, r.Moved(State.RUNNING)),
    ]


def restart(time):
    """It is RUNNING again 5 s later."""
    return [
        (time, r.Moved(State.RESTARTING)),
        (time, r.AttemptEnded()),
        (time + 3, r.AttemptStarted(2)),
        (time + 3, r.Moved(State.SCHEDULING)),
        (time + 5, r.Moved(State.RUNNING)),
    ]


def finish(time, state=State.FINISHED):
    return [
        (time, r.AttemptEnded(returned=state is State.FINISHED)),
        (time, r.Moved(State.SHUTTING_DOWN)),
        (time + 4, r.Moved(state)),
    ]


def fold(records, *, attended=False, others=(), **options):
    entries = [r.Entry(r.ROOT, time, record) for time, record in records]
    return timeline([*entries, *others], r.ROOT, now=1000, attended=attended, **options)


def outline(spans):
    return [(span.state, span.use, span.start, span.end) for span in spans]


def test_a_restart_loses_the_work_since_the_last_checkpoint():
    spans = fold([*begin(0), saved(30), *restart(50), *finish(100)])
    assert outline(spans) == [
        ("INITIALIZING", "queued", 0, 1),
        ("SCHEDULING", "queued", 1, 2),
        ("RUNNING", "working", 2, 30),
        ("RUNNING", "lost", 30, 50),
        ("RESTARTING", "lost", 50, 53),
        ("SCHEDULING", "lost", 53, 55),
        ("RUNNING", "working", 55, 100),
        ("SHUTTING_DOWN", "draining", 100, 104),
    ]
    assert totals(spans) == {"queued": 2, "working": 73, "lost": 25, "draining": 4}


@pytest.mark.parametrize(
    ("spec", "saves", "lost_s"),
    [
        (TRAINING, [], 53),
        (TrainSpec(Script(("train.py",)), ORIGIN), [], 5),
        (TrainSpec(Script(("train.py",)), ORIGIN), [saved(40)], 15),
        (SweepSpec(TRAINING, "code", 1, 1, 0), [], 5),
    ],
)
def test_work_counts_as_lost_only_where_that_is_known(spec, saves, lost_s):
    spans = fold([*begin(0, spec=spec), *saves, *restart(50), *finish(100)])
    assert totals(spans)["lost"] == lost_s


def test_hidden_states_have_spans_with_their_reasons():
    spans = fold([*begin(0), (10, r.Moved(State.PREEMPTING, "SIGUSR1"))], attended=True)
    assert (*outline(spans)[-1], spans[-1].reason) == ("PREEMPTING", "working", 10, 1000, "SIGUSR1")


def test_a_dead_controller_leaves_a_gap_from_the_last_sign_of_life():
    assert outline(fold(begin(0), seen_at=70))[-2:] == [
        ("RUNNING", "working", 2, 70),
        ("UNATTENDED", "unattended", 70, 1000),
    ]
    of_a_trial = [r.Entry("trial_00000", 80, r.Moved(State.RUNNING))]
    assert outline(fold(begin(0), others=of_a_trial))[-1] == ("UNATTENDED", "unattended", 80, 1000)


def test_the_gap_stays_where_it_was_after_a_resume():
    opened, *rest = begin(500, attempt=2)
    records = [*begin(0), saved(30), opened, (500.5, r.AttemptEnded(row(70))), *rest]
    assert outline(fold(records, attended=True, seen_at=990))[2:6] == [
        ("RUNNING", "working", 2, 30),
        ("RUNNING", "lost", 30, 70),
        ("UNATTENDED", "unattended", 70, 500),
        ("INITIALIZING", "queued", 500, 501),
    ]


IN_A_JOB = [
    (0, r.Opened(TRAINING)),
    (1, r.Moved(State.SCHEDULING)),
    (2, r.Waiting("job 7 is waiting (Priority)")),
]


def test_a_job_that_starts_with_no_controller_trains_until_its_last_report():
    spans = fold(IN_A_JOB, in_jobs={r.ROOT: Row(1, 9, 400, 300.0, {})})
    assert spans[1].reason == "job 7 is waiting (Priority)"
    assert outline(spans)[2:] == [
        ("UNATTENDED", "queued", 2, 100),
        ("UNATTENDED", "working", 100, 400),
        ("UNATTENDED", "unattended", 400, 1000),
    ]


def test_what_a_job_did_with_no_controller_is_counted_once_it_is_on_record():
    late = [
        r.Moved(State.SCHEDULING),
        r.AttemptStarted(1, at=100, allocation="job_001"),
        r.Moved(State.RUNNING),
        saved(200)[1],
        r.AttemptFailed(Failure(()), Decision(Verdict.RESTART, Spent())),
        r.AttemptEnded(at=230),
        r.AttemptStarted(2, at=240, allocation="job_001"),
    ]
    records = [*IN_A_JOB, (500, r.Opened(TRAINING)), *((505, record) for record in late)]
    adopted = totals(fold(records, attended=True, in_jobs={r.ROOT: None}))
    assert adopted == {"queued": 100, "working": 860, "lost": 40}

    vanished = [*records, (505, r.AttemptEnded(row(300))), (505, r.Moved(State.ABORTED))]
    spent = totals(fold(vanished, in_jobs={r.ROOT: None}))
    assert spent == {"queued": 105, "working": 160, "lost": 40, "unattended": 200}


def test_a_run_that_is_paused_or_has_ended_needs_no_controller():
    paused = fold([*begin(0), (10, r.Moved(State.PAUSED))])
    assert outline(paused)[-1] == ("PAUSED", "paused", 10, 1000)
    continued = totals(fold([*begin(0), *finish(10), *begin(100, attempt=2), *finish(110)]))
    assert continued == {"queued": 4, "working": 16, "draining": 8, "ended": 86}


def test_a_clock_that_steps_back_makes_no_negative_span():
    spans = fold([*begin(100), *restart(50), *finish(200)])
    assert min(span.length_s for span in spans) == 0
    assert sum(totals(spans).values()) == 104
