"""The allocation machine: its table of states, and when it cancels."""

import math

import pytest

from runward._core import events as e
from runward._core import instructions as i
from runward._core.history import History
from runward._core.job_steps import Seen
from runward._core.pool import messages as m
from runward._core.pool.allocation import LEAVE_WAIT_S, STATUS_LAG_S, AllocationMachine
from runward._core.pool.allocation import AllocationState as S
from runward._core.pool.faults import NO_AGENTS
from runward._core.pool.placement import Node
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.jobs import JobStatus, Phase
from runward._model.retry import Spent
from runward._model.spec import Resources
from tests.core.batch import job_spec
from tests.core.kit import AGENT_LOST, GRACE_S, training

UP = m.AgentsUp((Node(4),))
RELEASE, CANCEL = m.Release("job"), m.Cancel("job")
REQUEUED = i.Post("run", e.Requeued())
STOP = i.StopGroup(GRACE_S)
GROUP = m.Workload(1, "run", i.StartGroup(training(), 1, Spent(), None, 0))


def status(phase):
    return m.JobSeen(History(job_spec(), 0.0), (Seen(JobStatus(phase)),))


def overdue(machine):
    machine.send(GROUP, STOP, must_end_at=1.0)
    machine.tick(1.0)


HAPPENINGS = {
    "accepted": lambda machine: machine.handle(m.Accepted(), 0.0),
    "up": lambda machine: machine.handle(UP, 0.0),
    "leaving": lambda machine: machine.handle(m.AgentsLeaving(), 0.0),
    "lost": lambda machine: machine.handle(m.AgentsLeaving(AGENT_LOST), 0.0),
    "waiting": lambda machine: machine.handle(status(Phase.WAITING), STATUS_LAG_S),
    "release": lambda machine: machine.release(0.0),
    "overdue": overdue,
}
WAYS_TO = {
    S.REQUESTED: [],
    S.QUEUED: ["accepted"],
    S.UP: ["up"],
    S.DRAINING: ["up", "leaving"],
    S.LOST: ["up", "lost"],
    S.RELEASING: ["up", "release"],
    S.CANCELLING: ["release"],
}
TABLE = """
            accepted    up          leaving     lost        waiting     release     overdue
REQUESTED   QUEUED      UP          .           LOST        .           CANCELLING  CANCELLING
QUEUED      .           UP          .           LOST        .           CANCELLING  CANCELLING
UP          .           .           DRAINING    LOST        QUEUED      RELEASING   CANCELLING
DRAINING    .           UP          .           LOST        QUEUED      RELEASING   CANCELLING
LOST        .           UP          .           .           QUEUED      CANCELLING  CANCELLING
RELEASING   .           .           .           CANCELLING  CANCELLING  .           CANCELLING
CANCELLING  .           .           .           .           .           .           .
"""
COLUMNS, *ROWS = map(str.split, TABLE.strip().splitlines())


def machine_in(state, *, is_dedicated=False):
    """A machine that holds `GROUP`, and the list that its further instructions go into."""
    out = []
    machine = AllocationMachine("job", Resources(), out, is_dedicated=is_dedicated)
    for happening in WAYS_TO[state]:
        HAPPENINGS[happening](machine)
    assert machine.state is state
    machine.workloads[GROUP.ticket] = GROUP
    out.clear()
    return machine, out


@pytest.mark.parametrize("happening", COLUMNS)
@pytest.mark.parametrize("state", S)
def test_each_transition_and_what_it_asks_of_the_backend(state, happening):
    [cells] = [cells for name, *cells in ROWS if name == state.name]
    cell = cells[COLUMNS.index(happening)]
    machine, out = machine_in(state)
    HAPPENINGS[happening](machine)
    assert machine.state is (state if cell == "." else S[cell])
    asked = {"RELEASING": [RELEASE], "CANCELLING": [CANCEL]}.get(cell, [])
    assert [each for each in out if each in (RELEASE, CANCEL)] == asked


def test_a_waiting_status_soon_after_the_agents_came_up_is_stale():
    machine, out = machine_in(S.UP)
    machine.handle(status(Phase.WAITING), STATUS_LAG_S - 1)
    assert (machine.state, out) == (S.UP, [])
    machine.handle(status(Phase.WAITING), STATUS_LAG_S)
    assert (machine.state, out) == (S.QUEUED, [REQUEUED])


@pytest.mark.parametrize("since", [status(Phase.RUNNING), m.AgentsLeaving()])
def test_it_is_a_requeue_at_once_if_the_job_was_seen_running_or_its_agents_left(since):
    machine, out = machine_in(S.UP)
    machine.handle(since, 1.0)
    machine.handle(status(Phase.WAITING), 2.0)
    assert (machine.state, out) == (S.QUEUED, [REQUEUED])


def test_after_a_requeue_a_waiting_status_may_be_stale_again():
    machine, _ = machine_in(S.DRAINING)
    for event in (status(Phase.WAITING), UP, status(Phase.WAITING)):
        machine.handle(event, 1000.0)
    assert machine.state is S.UP


def test_agents_that_were_released_are_cancelled_if_they_stay():
    machine, out = machine_in(S.RELEASING)
    machine.release(10.0)
    machine.tick(LEAVE_WAIT_S - 1)
    assert (machine.deadline, out) == (LEAVE_WAIT_S, [])
    machine.tick(LEAVE_WAIT_S)
    assert (machine.deadline, out) == (math.inf, [CANCEL])


def test_a_workload_has_until_its_earliest_deadline_to_stop():
    machine, _ = machine_in(S.UP)
    for must_end_at in (30.0, 20.0, 40.0, math.inf):
        machine.send(GROUP, STOP, must_end_at)
    machine.tick(19.0)
    assert (machine.state, machine.deadline) == (S.UP, 20.0)
    machine.remove(GROUP)
    assert machine.deadline == math.inf


@pytest.mark.parametrize("order", [STOP, i.HoldRestarts(True)])
@pytest.mark.parametrize("is_dedicated", [True, False])
def test_a_queued_job_is_cancelled_when_its_only_group_is_called_off(order, is_dedicated):
    machine, out = machine_in(S.QUEUED, is_dedicated=is_dedicated)
    machine.send(GROUP, order)
    assert out == [m.Send(GROUP, order), *[CANCEL] * is_dedicated]


@pytest.mark.parametrize(("holds", "state"), [([True], S.CANCELLING), ([True, False], S.QUEUED)])
def test_a_job_that_is_requeued_while_its_group_is_held_is_cancelled(holds, state):
    machine, _ = machine_in(S.UP, is_dedicated=True)
    for hold in holds:
        machine.send(GROUP, i.HoldRestarts(hold))
    assert machine.state is S.UP
    HAPPENINGS["waiting"](machine)
    assert machine.state is state


def test_a_job_that_exits_with_0_is_a_fault_only_if_its_agents_never_ran():
    gone = m.Gone(is_exit=True)
    assert [machine_in(state)[0].fault_of(gone) for state in (S.QUEUED, S.UP)] == [NO_AGENTS, None]


def test_the_lead_s_account_of_a_loss_is_preferred_to_the_exit_status():
    exited = Fault(Kind.USER, Exit.NONZERO_EXIT, "exited with status 1", exit_code=1)
    assert machine_in(S.LOST)[0].fault_of(m.Gone(exited, is_exit=True)) == AGENT_LOST
