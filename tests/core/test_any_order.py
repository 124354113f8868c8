"""The machines under arbitrary orders of events. The simulation asserts the invariants."""

import math
from random import Random
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from runward._core import events as e
from runward._core import instructions as i
from runward._model import records as r
from runward._model.checkpoints import CheckpointStatus
from runward._model.exit_codes import Exit
from runward._model.faults import Kind
from runward._model.retry import RetryPolicy, Spent
from runward._model.spec import Objective, RetentionPolicy, ValidationSpec
from runward._model.states import State
from tests.core.agent import Elastic, Machine
from tests.core.cluster import FATAL, OF_JOBS, OF_QUEUES, Cluster
from tests.core.kit import only, sweep, training
from tests.core.node import MISHAPS, STEPS, Disk, SimulatedGroup
from tests.core.simulation import saves_in
from tests.core.world import HARMLESS, MAX_MOVES, SURVIVABLE, TROUBLES, World

thorough = settings(max_examples=300)

randoms = st.randoms(use_true_random=True)
mortal = st.sampled_from([Machine, Machine, Elastic])
"""The backends whose agents die with their controller."""
programs = st.lists(st.sampled_from(STEPS), max_size=6)
policies = st.builds(RetryPolicy, st.integers(-1, 3), st.integers(-1, 2), any_error=st.booleans())
objectives = st.sampled_from([None, Objective("acc", "max")])
trainings = st.builds(
    training,
    workers=st.integers(1, 3),
    gpus=st.sampled_from([0.0, 0.5, 1.0]),
    retry=policies,
    hang_timeout_s=st.sampled_from([None, 30.0]),
    retention=st.builds(RetentionPolicy, st.sampled_from([None, 1, 2]), objectives),
    validation=st.none() | st.builds(ValidationSpec, st.just("validate"), st.integers(1, 2)),
    judged=st.booleans(),
)
sweeps = st.builds(
    sweep,
    planned=st.integers(1, 5),
    trial=trainings,
    max_concurrent=st.sampled_from([None, 1, 2]),
    time_budget_s=st.sampled_from([None, 50.0]),
    fail_fast=st.booleans(),
    give_up_after=st.sampled_from([None, 2]),
)
plain_sweeps = st.builds(sweep, st.integers(1, 4), trainings)


def some(troubles):
    """A few kinds at a time go deeper than all at once, of which one would soon end the run."""
    return st.lists(st.sampled_from(troubles), min_size=1, max_size=5)


def run_group(programs, random, mishaps=(), **settings):
    """Drive a group alone until it ends. Returns its news and its commits."""
    clock, disk, news, answers = SimpleNamespace(now=0.0), Disk(), [], []

    def hear(told):
        news.append(told.news)
        if isinstance(told.news, e.Reported):
            answers.append(i.Proceed(told.news.row.report))
        elif isinstance(told.news, e.CheckpointsWanted):
            answers.append(i.ListCheckpoints(told.news.rank, ("kept",), told.number))

    order = i.StartGroup(training(len(programs), **settings), 1, Spent(), None, 0)
    node = SimulatedGroup(order, programs, disk, clock, random, hear)
    for move in range(MAX_MOVES):
        if node.machine.ended:
            return news, disk.commits
        if answers:
            node.feed(answers.pop())
        elif mishaps and move < 150 and random.random() < 0.1:
            node.suffer(random.choice(mishaps))
        elif moves := node.moves():
            random.choice(moves)()
        else:
            clock.now = node.machine.deadline
            assert clock.now < math.inf, "a silent hang"
    raise AssertionError("the group never ends")


@thorough
@given(programs, st.integers(1, 4), st.booleans(), randoms)
def test_ranks_that_agree_finish_with_each_checkpoint_merged_once(steps, size, judged, random):
    news, commits = run_group([steps] * size, random, judged=judged)
    assert [ended.returned for ended in only(r.AttemptEnded, news)] == [True]
    assert not only(r.Noted, news)
    assert [commit.row.report for commit in commits] == saves_in(steps)
    assert all([s.path for s in c.shards] == [str(c.row.report)] * size for c in commits)


@thorough
@given(programs, st.sampled_from(STEPS[:-1]), st.integers(2, 3), st.booleans(), randoms)
def test_one_extra_call_on_one_rank_is_an_error(steps, extra, size, judged, random):
    at = random.randint(0, len(steps))
    programs = [[*steps[:at], extra, *steps[at:]], *[steps] * (size - 1)]
    random.shuffle(programs)
    news, _ = run_group(programs, random, judged=judged)
    assert [f.failure.cause.exit for f in only(r.AttemptFailed, news)] == [Exit.RANKS_DISAGREE]


@thorough
@given(st.lists(programs, min_size=2, max_size=3), st.booleans(), randoms)
def test_ranks_that_do_anything_at_all_return_or_are_told_they_disagree(programs, judged, random):
    news, _ = run_group(programs, random, judged=judged)
    [ended] = only(r.AttemptEnded, news)
    exits = [failed.failure.cause.exit for failed in only(r.AttemptFailed, news)]
    assert exits == ([] if ended.returned else [Exit.RANKS_DISAGREE])


@thorough
@given(programs, st.integers(1, 3), policies, some(MISHAPS), randoms)
def test_a_group_restarts_within_its_budgets(steps, size, policy, mishaps, random):
    news, commits = run_group([steps] * size, random, mishaps, retry=policy)
    failed = only(r.AttemptFailed, news)
    restarts = [f.failure.cause.kind for f in failed if f.decision.restarts]
    preemptions = restarts.count(Kind.PREEMPTED)
    assert len(only(r.AttemptStarted, news)) == len(only(r.AttemptEnded, news)) == len(restarts) + 1
    assert policy.max_failures == -1 or len(restarts) - preemptions <= policy.max_failures
    assert policy.max_preemptions == -1 or preemptions <= policy.max_preemptions
    assert policy.any_error or Kind.USER not in restarts
    assert all(f.failure.cause.exit is not Exit.RANKS_DISAGREE for f in failed)
    assert [commit.row.report for commit in commits] == saves_in(steps)[: len(commits)]


@settings(max_examples=600)
@given(trainings, programs, some(TROUBLES), mortal, randoms)
def test_a_run_keeps_its_promises_through_any_trouble(spec, steps, troubles, backend, random):
    world = World(spec, steps, random, backend)
    world.shake(troubles, random.randint(0, 200))
    world.finish()
    assert world.root.status is world.root.state


@thorough
@given(trainings, programs, some(SURVIVABLE), mortal, randoms)
def test_budgets_hold_across_agents_and_controllers(spec, steps, troubles, backend, random):
    world = World(spec, steps, random, backend)
    world.shake(troubles, 200)
    world.finish()
    policy, attempts = spec.retry, world.root.attempts
    restarts = [a.failure.cause.kind for a in attempts if a.decision and a.decision.restarts]
    preemptions = restarts.count(Kind.PREEMPTED)
    assert policy.max_failures == -1 or len(restarts) - preemptions <= policy.max_failures
    assert policy.max_preemptions == -1 or preemptions <= policy.max_preemptions
    assert world.root.state is State.FINISHED or not world.root.last_failed.decision.restarts


@thorough
@given(trainings, programs, some(HARMLESS), mortal, randoms)
def test_controllers_that_die_lose_nothing_and_do_nothing_twice(
    spec, steps, troubles, backend, random
):
    world = World(spec, steps, random, backend)
    world.shake(troubles, 200)
    world.finish()
    assert world.root.state is State.FINISHED
    assert [commit.row.report for commit in world.disks[r.ROOT].commits] == saves_in(steps)
    validated = sorted((done.row.report, done.status) for done in world.root.validations)
    wanted = saves_in(steps) if spec.validation else []
    assert validated == [(number, CheckpointStatus.VALIDATED) for number in wanted]


@thorough
@given(
    trainings | sweeps,
    programs,
    some(HARMLESS),
    st.sampled_from(["abort", "sigterm"]),
    mortal,
    randoms,
)
def test_an_aborted_run_can_be_resumed_to_its_end(spec, steps, troubles, how, backend, random):
    world = World(spec, steps, random, backend)
    world.shake([*troubles, how], 150)
    world.finish()
    if world.root.state is State.ABORTED:
        world.reopen()
        world.finish()
    assert world.root.state is State.FINISHED


@settings(max_examples=400)
@given(
    sweeps, programs, some(TROUBLES), st.sampled_from([0, 2, math.inf, math.inf]), mortal, randoms
)
def test_a_sweep_keeps_its_promises_through_any_trouble(
    spec, steps, troubles, configs, backend, random
):
    world = World(spec, steps, random, backend, configs=configs)
    world.shake(troubles, random.randint(0, 300))
    world.finish()
    assert len(world.trials) <= min(spec.planned, configs)
    if world.root.state is State.FINISHED:
        assert any(trial.state is State.FINISHED for trial in world.trials.values())


@settings(max_examples=200)
@given(st.integers(1, 5), trainings, programs, some([*SURVIVABLE, "raise"]), mortal, randoms)
def test_a_sweep_makes_exactly_the_planned_trials(planned, trial, steps, troubles, backend, random):
    world = World(sweep(planned, trial), steps, random, backend)
    world.shake(troubles, 300)
    world.finish()
    assert [trial.spec.index for trial in world.trials.values()] == list(range(planned))
    assert all(trial.state is not State.ABORTED for trial in world.trials.values())


@settings(max_examples=500)
@given(trainings | sweeps, programs, some([*TROUBLES, *OF_JOBS * 3, *OF_QUEUES, *FATAL]), randoms)
def test_groups_in_batch_jobs_keep_the_promises_through_any_trouble(spec, steps, troubles, random):
    world = World(spec, steps, random, Cluster)
    world.shake([*troubles, "kill_controller"], random.randint(0, 250))
    world.finish()
    assert world.root.status is world.root.state


@thorough
@given(trainings, programs, randoms)
def test_an_adopted_group_is_neither_restarted_nor_heard_twice(spec, steps, random):
    world = World(spec, steps, random, Cluster)
    world.shake(["kill_controller"], 200)
    world.finish()
    assert world.root.state is State.FINISHED
    assert len(world.root.attempts) == 1
    assert [commit.row.report for commit in world.disks[r.ROOT].commits] == saves_in(steps)
    validated = sorted(done.row.report for done in world.root.validations)
    assert validated == (saves_in(steps) if spec.validation else [])


@thorough
@given(trainings, programs, some([*OF_JOBS, "kill_controller", "kill"]), randoms)
def test_budgets_hold_across_a_jobs_lives(spec, steps, troubles, random):
    world = World(spec, steps, random, Cluster)
    world.shake(troubles, 200)
    world.finish()
    causes = [a.failure.cause for a in world.root.attempts if a.decision and a.decision.restarts]
    lost = sum(cause.kind is Kind.LOST for cause in causes)
    assert spec.retry.max_failures == -1 or lost <= spec.retry.max_failures
    saved = [commit.row.report for commit in world.disks[r.ROOT].commits]
    assert saved == saves_in(steps)[: len(saved)]
    assert world.root.state is State.FINISHED or world.root.last_failed.decision.gives_up


@settings(max_examples=100)
@given(trainings | plain_sweeps, programs, some([*HARMLESS, *OF_QUEUES]), randoms)
def test_trouble_with_the_queue_loses_nothing_and_does_nothing_twice(spec, steps, troubles, random):
    world = World(spec, steps, random, Cluster)
    world.shake(troubles, 200)
    world.finish()
    assert world.root.state is State.FINISHED
    assert len(world.trials) == getattr(spec, "planned", 0)
    for name, run in (world.trials or {r.ROOT: world.root}).items():
        # A pause cancels a job that is not yet known to have started, and so may cost an attempt.
        assert len(run.attempts) == 1 or "pause" in troubles
        assert not run.last_failed
        assert [commit.row.report for commit in world.disks[name].commits] == saves_in(steps)


@settings(max_examples=100)
@given(st.integers(1, 5), trainings, programs, some([*SURVIVABLE, *OF_JOBS, *OF_QUEUES]), randoms)
def test_a_sweep_in_batch_jobs_makes_exactly_the_planned_trials(
    planned, trial, steps, troubles, random
):
    world = World(sweep(planned, trial), steps, random, Cluster)
    world.shake(troubles, 250)
    world.finish()
    assert [trial.spec.index for trial in world.trials.values()] == list(range(planned))
    assert all(trial.state is not State.ABORTED for trial in world.trials.values())


@settings(max_examples=20)
@given(sweeps, programs, st.sampled_from([Machine, Elastic, Cluster]), st.integers())
def test_one_seed_gives_one_journal(spec, steps, backend, seed):
    worlds = [World(spec, steps, Random(seed), backend) for _ in range(2)]
    for world in worlds:
        world.shake([*SURVIVABLE, *OF_JOBS], 200)
        world.finish()
    assert worlds[0].journal.lines == worlds[1].journal.lines
