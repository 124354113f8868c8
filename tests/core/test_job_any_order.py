"""The job machine under arbitrary orders of events. `Batch` asserts the invariants."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from runward._model import records as r
from runward._model.exit_codes import Exit
from runward._model.faults import Kind
from runward._model.retry import RetryPolicy
from runward._model.states import State
from runward._present.reasons import exit_code_of
from tests.core.batch import ENDINGS, HARMLESS, TROUBLES, Batch, Site, job_spec
from tests.core.kit import only

budgets = st.integers(-1, 3)
specs = st.builds(
    job_spec,
    tries=st.integers(1, 4),
    outputs=st.sampled_from([("out",), ()]),
    retry=st.builds(RetryPolicy, budgets, budgets, budgets, st.sampled_from([(), (3,)])),
)
sites = st.builds(
    Site,
    st.randoms(use_true_random=True),
    st.sampled_from([0.0, 2.0, 50.0]),
    st.sampled_from([0.0, 20.0, math.inf]),
)


def some(troubles):
    return st.lists(st.sampled_from(troubles), min_size=1, max_size=5)


def ridden_out(spec, site, troubles):
    batch = Batch(spec, site)
    batch.shake(troubles, 150)
    batch.finish()
    return batch


@settings(max_examples=300)
@given(specs, sites, some(TROUBLES))
def test_a_job_keeps_its_promises_through_any_trouble(spec, site, troubles):
    batch = ridden_out(spec, site, troubles)
    assert batch.history.status is batch.history.state


@settings(max_examples=200)
@given(specs, sites, some(TROUBLES))
def test_a_job_with_duplicates_keeps_them_too(spec, site, troubles):
    batch = ridden_out(spec, site, ["late job", "late job", *troubles])
    assert len(site.runs) <= len(batch.history.attempts)


@settings(max_examples=200)
@given(specs, sites, some([*HARMLESS, "requeue"]))
def test_trouble_on_the_way_never_fails_a_job_or_runs_it_twice(spec, site, troubles):
    batch = ridden_out(spec, site, troubles)
    assert batch.history.state is State.FINISHED
    assert [attempt.returned for attempt in batch.history.attempts] == [True]
    assert (site.runs, site.successes) == ({1: 1}, 1)


@settings(max_examples=150)
@given(specs, sites, some(list(ENDINGS)), some(["crash", "torn write", "outage", "pause"]))
def test_each_ending_is_judged_once_and_for_what_it_was(spec, site, endings, troubles):
    batch = ridden_out(spec, site, [*endings, *endings, *troubles])
    attempts, policy = batch.history.attempts, spec.retry
    for attempt in attempts:
        ending = site.jobs[attempt.job.id].ending
        expected = Exit.SETUP_FAILED if ending == "set-up" else ENDINGS[ending][0]
        assert (attempt.failure.cause.exit if attempt.failure else Exit.SUCCESS) is expected
    assert exit_code_of(batch.history.final_outcome).status == expected
    judged = only(r.AttemptFailed, [entry.record for entry in batch.journal])
    assert len(judged) == sum(attempt.failure is not None for attempt in attempts)
    restarts = [attempt.failure.cause for attempt in attempts[:-1]]
    preemptions = sum(cause.kind is Kind.PREEMPTED for cause in restarts)
    continuations = sum(cause.exit is Exit.OUT_OF_WALLTIME for cause in restarts)
    for spent, budget in [
        (preemptions, policy.max_preemptions),
        (continuations, policy.max_continuations),
        (len(restarts) - preemptions - continuations, policy.max_failures),
    ]:
        assert budget == -1 or spent <= budget


@settings(max_examples=100)
@given(specs, sites, some(HARMLESS), st.sampled_from(["abort", "abort, take over"]))
def test_an_aborted_job_can_be_resumed_to_its_end(spec, site, troubles, how):
    batch = ridden_out(spec, site, [*troubles, *troubles, how])
    if batch.history.state is State.ABORTED:
        was_done, runs = batch.history.success is not None, site.runs.total()
        batch.reopen()
        batch.finish()
        assert site.runs.total() == runs + (not was_done)
    assert batch.history.state is State.FINISHED
