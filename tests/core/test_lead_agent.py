"""The lead agent's decisions."""

from runward._core import events as e
from runward._core import instructions as i
from runward._core.group.lead import ExitPolicy, JobLimits, Notice, orders_to_replay
from runward._core.group.messages import Vacate
from runward._core.pool.faults import VACATED
from runward._core.pool.messages import AgentsUp
from runward._model.retry import Spent
from runward._protocol.controller import Dismiss, ToAgent
from tests.core.kit import training


def test_a_requeued_job_replays_only_the_orders_that_still_hold():
    start = i.StartGroup(training(), 1, Spent(), None, 0)
    ended, running, unstarted = (ToAgent(ticket, "run", start) for ticket in (1, 2, 3))
    stale = [ToAgent(2, "run", order) for order in (i.Proceed(4), i.WarnGroup("SIGUSR1"))]
    hold, dismiss = ToAgent(2, "run", i.HoldRestarts(True)), ToAgent(0, "", Dismiss())
    earlier = e.FromGroup(1, e.CheckpointsWanted(0, False))
    news = [(0, AgentsUp(())), (1, e.FromGroup(1, e.GroupEnded())), (2, earlier)]

    replayed = orders_to_replay([ended, running, *stale, hold, unstarted, dismiss], news)
    assert list(replayed) == [(running, [earlier]), (hold, []), (unstarted, []), (dismiss, [])]


def test_a_lead_that_keeps_the_time_vacates_once():
    policy = ExitPolicy(JobLimits(True, warning_s=40, warn_after_s=100), now=1000)
    policy.on_ready(1010)
    assert policy.on_tick(1099, None) is None
    assert policy.on_tick(1100, None) == Vacate(30, held_s=90, sends="SIGUSR1")
    assert policy.on_tick(1101, Notice()) is None
    assert policy.exit_status(is_idle=False, has_controller=True) is None
    policy.on_suspended()
    assert policy.exit_status(is_idle=True, has_controller=True) == VACATED


def test_sigterm_evicts_only_a_job_of_ours():
    local, job = ExitPolicy(JobLimits(), 0), ExitPolicy(JobLimits(is_evictable=True), 0)
    assert local.on_signal("SIGTERM", Notice()) == i.WarnGroup("SIGTERM")
    assert job.on_signal("SIGUSR1", Notice()) == i.WarnGroup("SIGUSR1")
    assert job.on_signal("SIGTERM", Notice(kill_wait_s=30)) == Vacate(30, "SIGTERM")
    assert job.on_signal("SIGTERM", Notice()) is None
    assert job.on_notice(Notice(30, grace_s=100)) == Vacate(130, "SIGTERM")
    assert (local.is_evicted, job.is_evicted) == (False, True)


def test_an_idle_lead_stays_until_it_is_dismissed_or_alone():
    policy = ExitPolicy(JobLimits(), 0)
    assert policy.exit_status(is_idle=True, has_controller=True) is None
    assert policy.exit_status(is_idle=True, has_controller=False) == 0
    policy.on_dismissed()
    assert policy.exit_status(is_idle=True, has_controller=True) == 0
