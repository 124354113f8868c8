import math

import pytest
from msgspec.structs import replace

from runward._core import events as e
from runward._core import instructions as i
from runward._core.pool.faults import NO_AGENTS
from runward._core.retry import PLACEMENT_BACKOFF, PROGRESS_S
from runward._model import records as r
from runward._model.checkpoints import CheckpointStatus
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.retry import RetryPolicy, Spent, Verdict
from runward._model.spec import RetentionPolicy
from runward._model.states import State
from runward._present.reasons import exit_code_of, say
from tests.core.kit import (
    ABORT,
    AGENT_LOST,
    BUG,
    GRACE_S,
    KILLED,
    VALIDATION,
    Run,
    manifest,
    only,
    row,
)

CANNOT_START = e.GroupEnded("port 29500 is taken")
OUTAGE = Fault(Kind.OUTAGE, Exit.STORAGE_UNUSABLE, "s3://bucket is out of reach")
SIGTERM = e.Signalled("SIGTERM", fatal=True)


def running(validations=0, **settings):
    """Its workers run, and have asked for this many validations, one at a time."""
    run = Run(**{"validation": VALIDATION, **settings})
    run.start()
    for _ in range(validations):
        run.commit(validate=True)
    return run


def validated(index):
    return e.ValidationGone(index, {"acc": 0.5})


def statuses(run):
    return [kept.status for kept in run.history.checkpoints.values()]


# Endings.


def test_a_run_is_running_until_its_validations_settle():
    run = running(validations=2)
    run.end(returned=True)
    assert (run.history.status, exit_code_of(run.history.final_outcome)) == (State.RUNNING, None)
    assert run.detail == "workers done, 2 validations pending"
    run.send(validated(0), validated(1))
    assert (run.history.status, exit_code_of(run.history.final_outcome).status) == (
        State.FINISHED,
        0,
    )


def test_an_error_is_recorded_at_once_and_exported_after_validations():
    run = running(validations=1)
    assert only(r.AttemptFailed, run.fail(replace(BUG, ranks=(0, 1, 2))))
    assert run.detail == "stopping workers, 1 validation pending"
    run.end()
    assert run.history.status is State.RUNNING
    assert run.detail == "workers failed, 1 validation pending"
    run.send(validated(0))
    assert run.history.status is State.ERRORED
    assert run.detail == "ranks 0-2 raised ValueError: bad shape"


def test_a_run_is_not_terminal_until_it_is_tidied():
    run = Run(admitted=False)
    assert run.machine.handle(ABORT, 0.0)[-1] == i.Tidy()
    assert not run.history.is_terminal
    assert run.machine.handle(e.Tidied(), 0.0) == [r.Moved(State.ABORTED)]


def test_stopping_early_is_a_success_with_its_reason():
    run = running()
    assert i.StopGroup(GRACE_S) in run.send(e.StopRequested("below the median"))
    run.end()
    assert (run.history.status, run.detail) == (State.FINISHED, "stopped early: below the median")


@pytest.mark.parametrize("group_speaks", [True, False])
def test_code_that_fails_before_the_first_attempt_is_heard_of_ends_the_run(group_speaks):
    run = Run()
    assert i.StopGroup(GRACE_S) in run.send(e.FailedOutright(BUG))
    run.hear(*[r.AttemptStarted(1), r.AttemptEnded()] * group_speaks, e.GroupEnded())
    assert (run.history.status, run.history.fatal.cause) == (State.ERRORED, BUG)
    assert [(a.number, a.ended_at) for a in run.history.attempts] == [(1, 0.0)]


def test_code_that_fails_between_attempts_is_not_blamed_on_the_last():
    run = running()
    run.send(e.GroupLost(AGENT_LOST), e.FailedOutright(BUG))
    assert [attempt.failure.cause for attempt in run.history.attempts] == [AGENT_LOST, BUG]


def test_news_heard_twice_changes_nothing():
    run = running()
    assert run.send(e.FromGroup(1, r.AttemptStarted(1))) == []


# Abort.


def test_abort_waits_for_workers_and_validations_and_leaves_them_pending():
    run = running(validations=2)
    orders = only(i.Instruction, run.send(ABORT))
    assert orders == [i.StopGroup(GRACE_S), i.CancelValidation(0, GRACE_S)]
    run.end()
    assert (run.history.status, run.detail) == (State.RUNNING, "aborting, 2 validations pending")
    assert not only(i.StartValidation, run.send(e.ValidationGone(0)))
    assert run.history.status is State.ABORTED
    assert statuses(run) == [CheckpointStatus.PENDING_VALIDATION] * 2


def test_a_forced_abort_skips_the_grace_period():
    run = running(validations=1)
    run.send(ABORT)
    assert run.send(replace(ABORT, force=True)) == [i.StopGroup(0.0), i.CancelValidation(0, 0.0)]


# Placement and pausing.


def test_a_group_that_cannot_start_backs_off_and_then_pauses():
    run = Run()
    for failures in range(PLACEMENT_BACKOFF.tries - 1):
        run.hear(CANNOT_START)
        assert (run.history.state, run.history.status) == (State.RESCHEDULING, State.SCHEDULING)
        assert run.detail.startswith("port 29500 is taken; trying again in ")
        assert 0.75 * 2**failures <= run.machine.deadline - run.now <= 2**failures
        assert run.wait(0.5) == []
        assert only(i.StartGroup, run.wait())
    run.hear(CANNOT_START)
    assert (run.history.status, run.machine.deadline) == (State.PAUSED, math.inf)
    assert run.detail == "could not start in 6 tries: port 29500 is taken"
    assert run.history.spent == Spent()


def test_resume_starts_the_backoff_afresh():
    run = Run()
    run.hear(CANNOT_START)
    run.wait()
    run.hear(CANNOT_START)
    assert only(i.StartGroup, run.send(e.ResumeRequested()))
    run.hear(CANNOT_START)
    assert run.machine.deadline - run.now <= PLACEMENT_BACKOFF.first_s


def test_a_pause_shows_only_in_the_detail_while_workers_run():
    run = running()
    assert only(i.Instruction, run.send(e.PauseRequested())) == [i.HoldRestarts(True)]
    assert run.history.status is State.RUNNING
    assert run.detail == "attempt 1, 1 worker, pause requested"


def test_a_pause_holds_the_restart_until_resume():
    run = running()
    run.commit()
    run.send(e.PauseRequested())
    run.fail(KILLED)
    assert not only(i.StartGroup, run.end())
    assert (run.history.status, run.detail) == (State.PAUSED, "paused on request")
    [order] = only(i.StartGroup, run.send(e.ResumeRequested()))
    assert (order.attempt, order.latest, order.spent.failures) == (2, manifest(0), 1)


def test_a_pause_does_not_keep_a_run_from_finishing():
    run = running()
    run.send(e.PauseRequested())
    run.end(returned=True)
    assert run.history.status is State.FINISHED


def test_time_spent_paused_or_unattended_is_not_counted():
    run = Run()
    run.wait(10)
    run.send(e.PauseRequested())
    run.hear(e.GroupEnded())
    run.wait(100)
    run.send(e.ResumeRequested())
    run.now += 1000
    run.reopen()
    assert run.history.attended_s == 10


# Preemption.


def test_a_warning_is_passed_on_and_hidden():
    run = running()
    assert run.send(e.Signalled("SIGUSR1", fatal=False)) == [i.WarnGroup("SIGUSR1")]
    run.hear(e.Preempting("SIGUSR1"))
    assert (run.history.status, run.detail) == (
        State.RUNNING,
        "warned by SIGUSR1, workers may save",
    )


def test_sigterm_gives_workers_the_grace_period_to_save_and_then_aborts():
    run = running()
    assert only(i.Instruction, run.send(SIGTERM)) == [i.WarnGroup("SIGTERM"), i.HoldRestarts(True)]
    assert (run.detail, run.machine.deadline) == ("aborting, workers may save", GRACE_S)
    run.commit()
    assert only(i.StopGroup, run.wait())
    run.end()
    assert (run.history.status, run.detail) == (State.ABORTED, "the controller got SIGTERM")
    assert only(i.StartGroup, run.reopen())[0].latest == manifest(0)


def test_sigterm_before_workers_are_ready_stops_them_at_once():
    assert only(i.Instruction, Run().send(SIGTERM)) == [i.StopGroup(GRACE_S)]


# Losing the agent.


def test_a_lost_agent_spends_a_failure_and_restarts_from_what_is_on_disk():
    run = running()
    run.send(e.GroupLost(AGENT_LOST, e.StoredState((manifest(0),), row(7))))
    assert run.detail == "restarting after the agent was killed by signal 9"
    [order] = only(i.StartGroup, run.wait(0))
    assert (order.attempt, order.latest, order.next_index) == (2, manifest(0), 1)
    assert (order.spent.failures, run.history.last) == (1, row(7))


def test_an_agent_lost_before_any_attempt_spends_nothing():
    run = Run()
    run.send(e.GroupLost(AGENT_LOST))
    assert (run.history.state, run.history.spent) == (State.RESCHEDULING, Spent())


def test_an_agent_lost_after_a_warning_is_the_preemption():
    run = running(retry=RetryPolicy(max_failures=0))
    run.hear(e.Preempting("SIGTERM"))
    run.send(e.GroupLost(AGENT_LOST))
    assert (run.history.state, run.history.spent) == (State.RESTARTING, Spent(preemptions=1))


@pytest.mark.parametrize(
    ("lasts_s", "verdict"), [(PROGRESS_S - 1, Verdict.REPEATED), (PROGRESS_S, Verdict.RESTART)]
)
def test_long_attempts_are_progress_when_agents_are_lost(lasts_s, verdict):
    run = Run()
    for _ in range(3):
        run.wait(60)
        run.start()
        run.wait(lasts_s)
        run.send(e.GroupLost(AGENT_LOST))
    assert run.history.attempts[-1].decision.verdict is verdict


# Validation.


def test_validations_start_in_order_up_to_the_limit():
    run = running(validation=replace(VALIDATION, max_in_flight=2))
    started = [len(only(i.StartValidation, run.commit(validate=True))) for _ in range(4)]
    assert started == [1, 1, 0, 0]
    assert [o.manifest.index for o in only(i.StartValidation, run.send(validated(1)))] == [2]


@pytest.mark.parametrize(
    ("endings", "status"),
    [
        ([validated(0)], CheckpointStatus.VALIDATED),
        ([e.ValidationGone(0, {})], CheckpointStatus.VALIDATED),
        ([e.ValidationGone(0, fault=BUG)], CheckpointStatus.VALIDATION_FAILED),
        ([e.ValidationGone(0, fault=BUG, timed_out=True)], CheckpointStatus.VALIDATION_TIMEOUT),
        ([e.ValidationGone(0, fault=KILLED)] * 2, CheckpointStatus.PENDING_VALIDATION),
        ([e.ValidationGone(0, fault=KILLED)] * 3, CheckpointStatus.VALIDATION_FAILED),
    ],
)
def test_a_validation_marks_its_checkpoint_and_never_ends_training(endings, status):
    run = running(validations=1)
    run.send(*endings)
    assert (statuses(run), run.history.state) == ([status], State.RUNNING)


def test_a_validation_goes_on_across_a_restart():
    run = running(validations=1)
    assert only(i.Instruction, run.fail(KILLED) + run.hear(r.AttemptEnded()) + run.start()) == []
    run.send(validated(0))
    assert run.history.checkpoints[0].metrics == {"acc": 0.5}


def test_a_rank_that_wants_validated_checkpoints_waits_for_them():
    run = running(validations=1)
    assert run.hear(e.CheckpointsWanted(0, validated=True)) == []
    [answer] = only(i.ListCheckpoints, run.send(validated(0)))
    assert [kept.status for kept in answer.checkpoints] == [CheckpointStatus.VALIDATED]


def test_that_wait_ends_at_its_timeout():
    run = running(validations=1)
    run.hear(e.CheckpointsWanted(0, validated=True, timeout_s=30))
    [answer] = run.wait()
    assert (run.now, answer.checkpoints[0].is_pending) == (30, True)


# Reopening.


def test_resume_adopts_a_checkpoint_that_the_journal_missed():
    run = running()
    out = run.reopen(e.StoredState((manifest(0, validate=True),)))
    assert only(i.StartGroup, out)[0].latest.index == 0
    assert only(i.StartValidation, out)[0].manifest.index == 0


def test_resume_numbers_attempts_past_those_that_the_journal_missed():
    run = running()
    assert only(i.StartGroup, run.reopen(e.StoredState(last=row(1, attempt=3))))[0].attempt == 4


def test_resume_finishes_a_deletion():
    run = running(retention=RetentionPolicy(keep=1))
    run.commit()
    run.commit()
    out = run.reopen(e.StoredState((manifest(0), manifest(1))))
    assert only(i.DeleteCheckpoint, out) == [i.DeleteCheckpoint(manifest(0))]


def test_resume_falls_back_when_the_latest_checkpoint_is_gone():
    run = running()
    run.commit()
    run.commit()
    [order] = only(i.StartGroup, run.reopen(e.StoredState((manifest(0),))))
    assert (order.latest, order.next_index) == (manifest(0), 2)
    assert list(map(say, run.history.warnings)) == ["c1 is gone from the run's folder"]


def test_resume_after_the_work_is_done_only_validates():
    run = running(validations=1)
    run.end(returned=True)
    run.send(ABORT, e.ValidationGone(0))
    assert [type(o) for o in only(i.Instruction, run.reopen())] == [i.StartValidation]
    run.send(validated(0))
    assert run.history.status is State.FINISHED


def test_a_controller_s_death_does_not_undo_a_verdict():
    run = running()
    run.fail(BUG)
    run.reopen()
    assert (run.history.status, len(run.history.attempts)) == (State.ERRORED, 1)


@pytest.mark.parametrize(("new_code", "failures"), [(False, 1), (True, 0)])
def test_only_new_code_renews_the_budget_of_an_unattended_run(new_code, failures):
    run = running()
    run.fail(KILLED)
    [order] = only(i.StartGroup, run.reopen(new_spec=run.spec if new_code else None))
    assert order.spent.failures == failures


def test_resume_renews_the_budget_of_a_run_that_errored():
    run = running(retry=RetryPolicy(max_failures=1))
    run.send(e.GroupLost(AGENT_LOST), e.Tick())
    run.start()
    run.send(e.GroupLost(AGENT_LOST))
    assert run.history.status is State.ERRORED
    assert only(i.StartGroup, run.reopen())[0].spent == Spent()


def test_pending_validations_fail_if_new_code_has_no_validation():
    run = running(validations=1)
    run.reopen(new_spec=replace(run.spec, validation=None))
    assert statuses(run) == [CheckpointStatus.VALIDATION_FAILED]


def test_a_storage_outage_pauses_the_run_until_a_probe_gets_through():
    run = running()
    run.fail(OUTAGE)
    run.end()
    assert (run.history.status, run.detail) == (State.PAUSED, OUTAGE.message)
    for is_back in (False, True):
        assert run.wait() == [i.ProbeStorage()]
        assert run.machine.deadline == math.inf
        assert bool(only(i.StartGroup, run.send(e.StorageProbed(is_back)))) == is_back
    assert run.history.spent == Spent()


def test_a_requested_pause_is_not_ended_by_the_storage_coming_back():
    run = running()
    run.fail(OUTAGE)
    run.end()
    run.wait()
    assert run.send(e.PauseRequested(), e.StorageProbed(True)) == [r.PauseChanged(True)]
    assert run.machine.deadline == math.inf


def test_a_validation_that_meets_an_outage_stays_pending_and_runs_afterwards():
    run = running(validations=1)
    run.end(returned=True)
    run.send(e.ValidationGone(0, fault=OUTAGE))
    assert (run.history.status, len(run.history.pending)) == (State.PAUSED, 1)
    run.wait()
    assert only(i.StartValidation, run.send(e.StorageProbed(True)))
    assert run.history.status is not State.PAUSED
    run.send(validated(0))
    assert run.history.status is State.FINISHED


@pytest.mark.parametrize(("fault", "kept"), [(BUG, [2]), (NO_AGENTS, [0, 1, 2])])
def test_a_checkpoint_whose_validation_could_not_start_is_not_deleted(fault, kept):
    run = Run(validation=VALIDATION, retention=RetentionPolicy(keep=1))
    run.start()
    for index in range(3):
        run.commit(validate=True)
        run.send(e.ValidationGone(index, fault=fault))
    assert list(run.history.checkpoints) == kept
