"""A warning signal only sets a flag, and the restart that follows has a budget of its own."""

import os
import signal

import psutil
import pytest
from survival.kit import export, failures, pid_in, release, start, states, status, steps

from support import eventually

SAVES_WHEN_WARNED = """
    def loop():
        if saved():
            return
        mark(f"began-{rank()}")
        step = 1
        while not (info := train.get_preemption_info()):
            step += 1
            time.sleep(0.01)
        print(f"warned at step {step} by {info.signal} to {info.preempted_ranks}")
        save(step)
        wait_for("never")

    """


def began(lab):
    pids = [pid_in(lab, f"began-{rank}") for rank in (0, 1)]
    eventually(lambda: status() == "RUNNING")
    return pids


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=lambda n: n.name)
def test_all_ranks_learn_at_one_step_and_the_restart_spends_no_failure(lab, number):
    controller = start(lab, SAVES_WHEN_WARNED + "trainer(loop, grace_s=0.5, max_failures=0).fit()")
    os.kill(began(lab)[1], number)
    output = controller.wait(0).output
    (step,) = steps()
    for rank in (0, 1):
        assert f"[rank {rank}] warned at step {step} by {number.name} to [1]" in output
    assert failures() == [("PREEMPTED", "restart")]
    assert "Restarting now (preemption 1)." in output
    assert "PREEMPTING" in states(lab)


def test_preemptions_have_their_own_budget(lab):
    source = "trainer(loop, grace_s=0.5, max_preemption_failures=0).fit()"
    controller = start(lab, SAVES_WHEN_WARNED + source)
    os.kill(began(lab)[0], signal.SIGTERM)
    assert "all that max_preemption_failures allows" in controller.wait(1).output
    assert export()["exit_code"]["name"] == "PREEMPTED"


def test_a_warned_worker_carries_on_and_returning_finishes_the_run(lab):
    source = "def loop(): mark(f'began-{rank()}'); wait_for('go')\ntrainer(loop).fit()"
    controller = start(lab, source)
    os.kill(began(lab)[0], signal.SIGTERM)
    eventually(lambda: export()["detail"] == "warned by SIGTERM, workers may save")
    assert status() == "RUNNING"
    release(lab)
    controller.wait(0)
    assert len(export()["attempts"]) == 1


def test_kills_after_a_warning_never_count_as_repeated_failures(lab):
    start(
        lab,
        """
        def loop():
            if any(first_time(f"preempted-{count}") for count in range(5)):
                os.kill(os.getpid(), signal.SIGTERM)
                while not train.get_preemption_info():
                    pass
                die()

        trainer(loop, workers=1, max_failures=0).fit()
        """,
    ).wait(0)
    assert failures() == [("PREEMPTED", "restart")] * 5


@pytest.mark.parametrize("whom", ["controller", "everyone"])
def test_sigterm_to_the_controller_lets_workers_save_and_ends_resumable(lab, whom):
    controller = start(lab, SAVES_WHEN_WARNED + "trainer(loop).fit()")
    began(lab)
    below = psutil.Process(controller.pid).children(recursive=True) if whom == "everyone" else []
    for pid in (controller.pid, *(process.pid for process in below)):
        os.kill(pid, signal.SIGTERM)
    assert "TrainingFailedError" in controller.wait(1).output
    assert (status(), export()["detail"]) == ("ABORTED", "the controller got SIGTERM")
    assert len(steps()) == 1
    assert not lab.processes()
    assert "from checkpoint_000000" in lab.cli("resume", "r").output


@pytest.mark.parametrize("whom", ["controller", "agent"])
def test_a_warning_to_a_process_of_ours_reaches_the_workers(lab, whom):
    controller = start(lab, SAVES_WHEN_WARNED + "trainer(loop, grace_s=0.5).fit()")
    agent = psutil.Process(began(lab)[0]).parents()[1]
    os.kill(agent.pid if whom == "agent" else controller.pid, signal.SIGUSR1)
    assert "by SIGUSR1 to [0, 1]" in controller.wait(0).output
    assert failures() == [("PREEMPTED", "restart")]
