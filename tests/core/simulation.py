"""One simulation from one seed: a spec, a backend, some troubles, and what must come of them."""

from random import Random

from msgspec.structs import replace

from runward._model.checkpoints import CheckpointStatus
from runward._model.records import ROOT
from runward._model.retry import RetryPolicy
from runward._model.spec import Objective, RetentionPolicy, ValidationSpec
from runward._model.states import State
from tests.core.agent import Elastic, Machine
from tests.core.cluster import FATAL, OF_JOBS, OF_QUEUES, Cluster
from tests.core.kit import sweep, training
from tests.core.node import REPORTS, STEPS
from tests.core.world import HARMLESS, SURVIVABLE, TROUBLES, World


def saves_in(steps):
    reports = [step for step in steps if step in REPORTS]
    return [number for number, step in enumerate(reports, 1) if step != "report"]


def simulate(seed):
    """Return the world after its run has ended. It asserts its own promises on the way.

    Every fourth seed has an elastic group.
    """
    random = Random(seed)
    choice, steps = random.choice, random.choices(STEPS, k=random.randint(0, 6))
    backend = choice([Machine, Elastic, Cluster, Cluster])
    of_jobs, of_queues, fatal = (OF_JOBS * 3, OF_QUEUES, FATAL) if backend is Cluster else [()] * 3
    harmless = [*HARMLESS, *of_queues]
    kinds = choice(
        [harmless, [*SURVIVABLE, *of_jobs, *of_queues], [*TROUBLES, *of_jobs, *of_queues, *fatal]]
    )
    # A few kinds at a time go deeper than all at once, of which one would soon end the run.
    troubles = random.choices(kinds, k=random.randint(1, 5))
    spec = trial = _training(random)
    if seed % 4 == 2:
        need = replace(spec.resources, fewest=random.randint(1, 2), workers=random.randint(3, 5))
        spec = trial = replace(spec, resources=need)
        steps += random.choices(STEPS, k=random.randint(0, 20))
        troubles += ["resize", "time_passes"] * 2 + ["cut_network"] * (kinds is not harmless)
        troubles = [each for each in troubles if each != "time_passes" or kinds is not harmless]
    elif random.random() < 0.4:
        if random.random() < 0.4:
            trial = replace(trial, judged=True, takes_turns=True)
        spec = sweep(random.randint(1, 4), trial, max_concurrent=choice([None, 1, 2]))
    world = World(spec, steps, random, backend, is_synch=choice([True, False]))
    world.shake(troubles, random.randint(0, 900 if trial.resources.fewest else 300))
    world.finish()

    for name, run in (world.trials or {ROOT: world.root}).items():
        saved = [commit.row.report for commit in world.disks[name].commits]
        if trial.takes_turns:
            _check_turns(world, run, saved, is_harmless=kinds is harmless)
            continue
        assert saved == saves_in(steps)[: len(saved)], "a checkpoint was skipped or made twice"
        if kinds is harmless:
            assert (run.state, saved) == (State.FINISHED, saves_in(steps))
            validated = sorted((done.row.report, done.status) for done in run.validations)
            wanted = saved if trial.validation else []
            assert validated == [(number, CheckpointStatus.VALIDATED) for number in wanted]
    return world


def _check_turns(world, run, saved, *, is_harmless):
    """A trial's copies of others' checkpoints repeat numbers, or without rounds even skip them."""
    saves, turns = saves_in(world.steps), run.turns.ended if run.turns else ()
    assert not is_harmless or (run.state, saved[-1:]) == (State.FINISHED, saves[-1:])
    if world.is_synch and is_harmless and not isinstance(world.backend, Cluster):
        assert [turn.milestone for turn in turns] == saves, "a round was missed, or held twice"
        assert sorted(set(saved)) == saves


def _training(random):
    choice = random.choice
    return training(
        workers=random.randint(1, 3),
        gpus=choice([0.0, 0.5, 1.0]),
        retry=RetryPolicy(
            random.randint(-1, 3), random.randint(-1, 2), any_error=choice([True, False])
        ),
        hang_timeout_s=choice([None, 30.0]),
        retention=RetentionPolicy(choice([None, 1, 2]), choice([None, Objective("acc", "max")])),
        validation=choice([None, ValidationSpec("validate", random.randint(1, 2))]),
        judged=choice([True, False]),
    )
