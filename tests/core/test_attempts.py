"""The records with which `AttemptLog.recover` closes what a lost agent has left open."""

from random import Random

import pytest

from runward._core import instructions as i
from runward._core.attempts import AttemptLog
from runward._core.events import StoredState
from runward._model import records as r
from runward._model.faults import Failure
from runward._model.retry import Decision, RetryPolicy, Spent, Verdict
from runward._model.spec import Script
from tests.core.kit import AGENT_LOST, KILLED, manifest, only, row, training

STARTED = r.AttemptStarted(1)
ENDED = r.AttemptEnded(was_lost=True)


def log_of(*news, **settings):
    log = AttemptLog(i.StartGroup(training(**settings), 1, Spent(), None, 0))
    for item in news:
        log.apply(item, 0.0)
    return log


def recover(log, *manifests, last=None, cause=AGENT_LOST):
    return log.recover(StoredState(manifests, last), cause, Random(0))


def test_with_no_open_attempt_there_is_nothing_to_record():
    log = log_of()
    assert (recover(log), log.goes_on) == ([], True)


def test_unsent_checkpoints_come_in_order_then_the_failure_and_then_the_end():
    log, stored = log_of(STARTED, r.CheckpointCommitted(manifest(0))), map(manifest, (2, 0, 1))
    *commits, failed, ended = recover(log, *stored, last=row(7))
    assert commits == [r.CheckpointCommitted(manifest(index)) for index in (1, 2)]
    assert (failed.failure.cause, failed.decision.restarts) == (AGENT_LOST, True)
    assert ended == r.AttemptEnded(row(7), was_lost=True)
    order = log.next
    assert (order.attempt, order.latest, order.next_index) == (2, manifest(2), 3)
    assert (order.spent.failures, log.goes_on) == (1, True)
    assert recover(log, manifest(2), last=row(7)) == []


def test_with_no_cause_the_attempt_ends_without_a_failure():
    log = log_of(STARTED)
    assert (recover(log, cause=None), log.next.spent) == ([ENDED], Spent())


@pytest.mark.parametrize("verdict", [Verdict.RESTART, Verdict.NOT_RETRIED])
def test_an_attempt_that_has_failed_is_not_judged_again(verdict):
    log = log_of(STARTED, r.AttemptFailed(Failure((KILLED,)), Decision(verdict, Spent())))
    assert (recover(log), log.goes_on) == ([ENDED], verdict is Verdict.RESTART)


def test_a_spent_budget_ends_the_group():
    log = log_of(STARTED, retry=RetryPolicy(max_failures=0))
    assert (recover(log)[0].decision.verdict, log.goes_on) == (Verdict.OUT_OF_FAILURES, False)


def test_an_attempt_that_only_its_reports_show_is_failed_like_any_other():
    log, last = log_of(STARTED), row(1, attempt=3)
    earlier, started, failed, ended = recover(log, last=last)
    assert (earlier, started, ended.last) == (ENDED, r.AttemptStarted(3), last)
    assert (failed.failure.cause, log.next.attempt, log.goes_on) == (AGENT_LOST, 4, True)


def test_an_earlier_attempt_s_report_is_not_given_to_the_lost_one():
    assert recover(log_of(r.AttemptStarted(2)), last=row(5, attempt=1))[-1] == ENDED


@pytest.mark.parametrize(
    ("news", "verdict"),
    [
        ([], Verdict.RESTART),
        ([r.WorkersReady(())], Verdict.CANNOT_RESUME),
        ([r.WorkersReady(()), r.CheckpointRead()], Verdict.RESTART),
    ],
)
def test_a_script_that_has_run_is_restarted_only_if_it_can_resume(news, verdict):
    [failed] = only(r.AttemptFailed, recover(log_of(STARTED, *news, task=Script(("train.py",)))))
    assert failed.decision.verdict is verdict
