from functools import partial
from random import Random

import pytest
from msgspec.structs import replace

from runward._core.retry import MAX_WARNED_ENDINGS, decide, decide_for_workers, is_late
from runward._model.exit_codes import Exit
from runward._model.faults import OUT_OF_TIME, Fault, Kind
from runward._model.reasons import Why
from runward._model.retry import Backoff, RetryPolicy, Spent, Verdict
from tests.core.kit import BUG, ECHO, EXITED, KILLED, PREEMPTED

OUT_OF_MEMORY = Fault(Kind.USER, Exit.OUT_OF_MEMORY, "ran out of memory", signal="SIGKILL")
ENDED_ITSELF = replace(PREEMPTED, message=Why.ENDED_AFTER_WARNING("SIGUSR1"))
UNLIMITED = RetryPolicy(max_failures=-1)
RESTART = Verdict.RESTART


def decisions(policy, faults):
    spent, made = Spent(), []
    for fault in faults:
        made.append(decide(policy, spent, fault, Random(0)))
        spent = made[-1].spent
    return made


def verdicts(policy, faults):
    return [decision.verdict for decision in decisions(policy, faults)]


def distinct(count):
    return [replace(KILLED, signal=f"SIG{number}") for number in range(count)]


@pytest.mark.parametrize(
    ("fault", "policy", "verdict"),
    [
        (KILLED, RetryPolicy(), RESTART),
        (ECHO, RetryPolicy(), RESTART),
        (BUG, UNLIMITED, Verdict.NOT_RETRIED),
        (replace(BUG, retry_wanted=True), RetryPolicy(), RESTART),
        (BUG, RetryPolicy(any_error=True), RESTART),
        (EXITED, RetryPolicy(exit_codes=(2,)), Verdict.NOT_RETRIED),
        (EXITED, RetryPolicy(exit_codes=(1,)), RESTART),
        (OUT_OF_MEMORY, RetryPolicy(), Verdict.NOT_RETRIED),
        (OUT_OF_MEMORY, RetryPolicy(out_of_memory=True), RESTART),
    ],
)
def test_losses_are_retried_and_the_user_s_errors_only_on_request(fault, policy, verdict):
    assert verdicts(policy, [fault]) == [verdict]


@pytest.mark.parametrize("budget", [0, 1, 5])
def test_max_failures_is_the_number_of_restarts(budget):
    made = verdicts(RetryPolicy(max_failures=budget), distinct(budget + 1))
    assert made == [RESTART] * budget + [Verdict.OUT_OF_FAILURES]


def test_preemptions_have_their_own_budget():
    made = verdicts(RetryPolicy(max_failures=0, max_preemptions=2), [PREEMPTED] * 3)
    assert made == [RESTART, RESTART, Verdict.OUT_OF_PREEMPTIONS]


def test_preemptions_never_wait_and_never_count_as_repeats():
    made = decisions(RetryPolicy(), [PREEMPTED] * 10)
    assert {(decision.verdict, decision.delay_s) for decision in made} == {(RESTART, 0.0)}


def test_code_that_keeps_ending_after_a_warning_waits_ever_longer_and_is_then_stopped():
    *restarts, last = decisions(RetryPolicy(max_failures=0), [ENDED_ITSELF] * MAX_WARNED_ENDINGS)
    for decision, full_s in zip(restarts, [0, 1, 2, 4, 8, 16, 32], strict=True):
        assert decision.verdict is RESTART
        assert 0.75 * full_s <= decision.delay_s <= full_s
    assert (last.verdict, last.spent.failures) == (Verdict.REPEATED, 0)


def test_progress_forgives_those_endings_but_they_count_as_preemptions():
    spent = decisions(RetryPolicy(), [ENDED_ITSELF] * (MAX_WARNED_ENDINGS - 1))[-1].spent
    decision = decide(RetryPolicy(), spent.after_progress(), ENDED_ITSELF, Random(0))
    assert (decision.verdict, decision.delay_s) == (RESTART, 0.0)
    made = verdicts(RetryPolicy(max_preemptions=1), [ENDED_ITSELF] * 2)
    assert made == [RESTART, Verdict.OUT_OF_PREEMPTIONS]


def test_the_same_failure_three_times_ends_a_run_whatever_comes_between():
    made = verdicts(UNLIMITED, [KILLED, ECHO, KILLED, PREEMPTED, KILLED])
    assert made == [RESTART] * 4 + [Verdict.REPEATED]


def test_progress_forgives_repeats_and_backoff_but_not_the_budget():
    spent = decisions(UNLIMITED, [KILLED] * 2)[-1].spent.after_progress()
    decision = decide(UNLIMITED, spent, KILLED, Random(0))
    assert (decision.verdict, decision.delay_s, decision.spent.failures) == (RESTART, 0.0, 3)


def test_restarts_come_at_once_and_then_ever_later_up_to_a_minute():
    delays = [decision.delay_s for decision in decisions(UNLIMITED, distinct(9))]
    for delay_s, full_s in zip(delays, [0, 1, 2, 4, 8, 16, 32, 60, 60], strict=True):
        assert 0.75 * full_s <= delay_s <= full_s


def test_backoff_is_jittered_and_never_overflows():
    random = Random(0)
    delays = {Backoff(1.0, 60.0).delay_s(10_000, random) for _ in range(5)}
    assert len(delays) == 5
    assert max(delays) <= 60


@pytest.mark.parametrize(
    ("saves", "is_script", "verdicts"),
    [
        ([True] * 5, False, [RESTART] * 5),
        ([True, True, False], False, [RESTART, RESTART, Verdict.NO_PROGRESS]),
        ([False, False], False, [RESTART, Verdict.NO_PROGRESS]),
        ([False] * 4, True, [RESTART] * 3 + [Verdict.OUT_OF_FAILURES]),
    ],
)
def test_workers_go_on_past_time_limits_while_they_make_progress(saves, is_script, verdicts):
    spent, made = Spent(), []
    for count, has_saved in enumerate(saves, 1):
        decision = decide_for_workers(
            RetryPolicy(),
            spent.after_progress() if has_saved else spent,
            OUT_OF_TIME,
            Random(0),
            unsaved_s=None if any(saves[:count]) else 86_400.0,
            is_script=is_script,
        )
        spent = decision.spent
        made.append(decision.verdict)
    assert made == verdicts


@pytest.mark.parametrize(
    ("lasted_s", "held_s", "verdict"),
    [(30, 3600, RESTART), (3400, 3600, Verdict.NO_PROGRESS), (15, 20, Verdict.NO_PROGRESS)],
)
def test_workers_that_had_little_of_their_job_are_not_blamed_at_its_end(lasted_s, held_s, verdict):
    judge = partial(decide_for_workers, unsaved_s=lasted_s, is_script=False)
    spent = judge(RetryPolicy(), Spent(), OUT_OF_TIME, Random(0)).spent
    again = judge(RetryPolicy(), spent, OUT_OF_TIME, Random(0), was_late=is_late(lasted_s, held_s))
    assert again.verdict is verdict
