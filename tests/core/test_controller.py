"""The controller in the simulation, at chosen moments."""

from random import Random

import pytest

from runward._core import instructions as i
from runward._model.records import ROOT
from runward._model.states import State
from tests.core.cluster import Cluster
from tests.core.kit import VALIDATION, only, training
from tests.core.world import World

pytestmark = pytest.mark.parametrize("seed", range(5))


def cut_power(world):
    """The controller is killed, and its journal keeps only what was flushed."""
    del world.journal.lines[world.journal.flushed :]
    world.journal.written = world.journal.flushed
    world.suffer("kill_controller")


def test_a_dismissed_controller_ends_the_workers_that_would_die_with_it(seed):
    world = World(training(), ["save"] * 20, Random(seed))
    world.settle(until=lambda: world.root.checkpoints)
    world.suffer("dismiss")
    world.finish()
    assert (world.root.state, world.journal.segments) == (State.ABORTED, 1)


def test_a_dismissed_controller_leaves_a_batch_job_to_the_next(seed):
    world = World(training(), ["save"] * 20, Random(seed), Cluster)
    world.settle(until=lambda: world.root.checkpoints)
    world.suffer("dismiss")
    world.finish()
    assert (world.root.state, world.journal.segments) == (State.FINISHED, 2)
    assert len(world.root.attempts) == len(world.tree.allocations) == 1


def test_a_validation_that_outlives_a_power_cut_is_adopted(seed):
    world = World(training(validation=VALIDATION), ["save"], Random(seed), Cluster)
    world.settle(until=lambda: (ROOT, 0) in world.alive)
    cut_power(world)
    world.finish()
    orders = [sent.order for job in world.backend.allocations.values() for sent in job.orders]
    assert len(only(i.StartValidation, orders)) == 1


def test_a_power_cut_does_not_bring_back_a_job_whose_mailbox_is_cleared(seed):
    world = World(training(), ["save"] * 20, Random(seed), Cluster)
    world.settle(until=lambda: world.root.checkpoints)
    world.suffer("kill_agent")
    world.settle(until=lambda: world.backend.allocations["job_001"].is_cleared)
    cut_power(world)
    assert world.tree["job_001"].is_terminal
    world.finish()
    assert world.root.state is State.FINISHED
