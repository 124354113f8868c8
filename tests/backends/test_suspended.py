"""A suspended process of runward's holds nothing up, and a suspended job is not taken for dead."""

import signal

import pytest

from support import eventually

HANGS_ONCE = """
    def loop():
        if not saved_step():
            save(1)
            note("at-go", os.getpid())
            while not broadcast_from_rank_zero(os.path.exists("go")):
                train.report({})
                time.sleep(0.1)
            save(2)
            time.sleep(600)

    trainer(loop, failure_config=train.FailureConfig(hang_timeout_s=5)).fit()
    """

IMPATIENT = """
    from runward._controller import pool

    pool.ABORT_WAIT_S = 0.5
    trainer(three_steps).fit()
    """

NO_WATCHDOGS = """
    import sys

    if "runward" in " ".join(sys.orig_argv) or sys.orig_argv[-1].endswith("main.py"):
        from runward._os import suspension
        from runward._agent import peers

        suspension.Watchdog.check = lambda self: None
        peers.DUMPS_WAIT_S = peers.STOP_WAIT_S = 1.0
    """
"""The processes then stay as they are, as under a debugger or in a frozen cgroup."""


def ancestors(site, worker):
    """Its fork server, its agent, and what started that."""
    pids = [worker]
    for _ in range(3):
        pids.append(int(site.shell(f"ps -o ppid= -p {pids[-1]}")))
    return dict(zip(("server", "agent", "parent"), pids[1:], strict=True))


def suspend(site, pids):
    site.signal(" ".join(map(str, pids)), "STOP")


def assert_all_gone(site, pids):
    assert not site.alive(pids)
    eventually(lambda: not site.leftovers(), "all processes to end")


def test_a_hang_is_found_though_an_agent_or_a_fork_server_is_suspended(site):
    program = site.launch(HANGS_ONCE)
    site.at_gate("go", 2)
    first, last = (ancestors(site, pid) for pid in site.worker_pids())
    victims = [first["agent"], last["server"]]
    suspend(site, victims + [first["parent"]] * (site.backend == "ray"))
    site.open_gate("go")
    program.wait(0)
    assert [name for name, _, _ in site.failures()] == ["WORKER_HUNG"]
    assert site.checkpoints() == [(1, "COMMITTED"), (2, "COMMITTED")]
    assert_all_gone(site, victims)


def test_abort_ends_a_run_whose_processes_are_all_suspended(site):
    program = site.launch(IMPATIENT)
    workers = site.at_gate("go", 2)
    above = [ancestors(site, pid) for pid in workers]
    names = ("server", "agent", "parent") if site.backend == "ray" else ("server", "agent")
    victims = [*workers, *(pids[name] for pids in above for name in names)]
    suspend(site, victims)
    site.cli("abort", "run")
    assert site.ending() == ("ABORTED", "ABORTED")
    assert not site.alive(victims)
    program.wait(1)
    assert_all_gone(site, victims)


@pytest.mark.parametrize("who", ["agent", "server"])
def test_ctrl_c_ends_a_run_with_a_suspended_process(on_local, who):
    program = on_local.launch("trainer(three_steps).fit()")
    workers = on_local.at_gate("go", 2)
    suspend(on_local, [ancestors(on_local, workers[0])[who]])
    program.process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in program.wait().output
    assert on_local.ending() == ("ABORTED", "ABORTED")
    assert not on_local.leftovers()


def test_abort_continues_a_suspended_controller(on_local):
    program = on_local.launch("trainer(three_steps).fit()")
    workers = on_local.at_gate("go", 2)
    suspend(on_local, ancestors(on_local, workers[0]).values())
    assert "ABORTED" in on_local.cli("abort", "run").output
    program.wait(1)
    assert not on_local.leftovers()


def test_a_suspended_agent_ends_with_its_controller(on_local):
    program = on_local.launch("trainer(three_steps).fit()")
    workers = on_local.at_gate("go", 2)
    suspend(on_local, [ancestors(on_local, workers[0])["agent"]])
    program.process.kill()
    eventually(lambda: not on_local.leftovers(), "all processes to end")


def test_abort_kills_an_agent_that_cannot_be_continued(on_local):
    site = on_local
    site.env["PYTHONPATH"] = str(site.write("held/sitecustomize.py", NO_WATCHDOGS).parent)
    program = site.launch(IMPATIENT)
    workers = site.at_gate("go", 2)
    above = ancestors(site, workers[0])
    victims = [above["agent"], above["server"]]
    suspend(site, victims)
    assert "ABORTED" in site.cli("abort", "run").output
    assert not site.alive([*workers, *victims])
    program.wait(1)


def test_a_node_that_stays_suspended_is_lost_once_its_workers_hang(on_slurm):
    site = on_slurm
    site.env["PYTHONPATH"] = str(site.write("held/sitecustomize.py", NO_WATCHDOGS).parent)
    program = site.launch(HANGS_ONCE)
    site.at_gate("go", 2)
    worker = site.worker_pids()[1]
    above = ancestors(site, worker)
    victims = [worker, above["server"], above["agent"]]
    suspend(site, victims)
    program.wait(0)
    assert [name for name, _, _ in site.failures()] == ["WORKER_HUNG"]
    assert_all_gone(site, victims)


def test_the_time_that_everything_slept_is_no_hang_and_no_timeout(on_local):
    site = on_local
    program = site.launch("""
        def validate(checkpoint):
            pass_gate("go")
            return {"accuracy": 1}

        def loop():
            save(1, validation=train.ValidationTaskConfig(timeout_s=6))
            pass_gate("go")

        failures = train.FailureConfig(max_failures=0, hang_timeout_s=6)
        trainer(loop, validate=validate, failure_config=failures).fit()
        """)
    site.at_gate("go", 3)
    pids = " ".join(str(process.pid) for process in site.lab.processes())
    site.shell(f"kill -s STOP {pids}; sleep 7; kill -s CONT {pids}; sleep 0.5; touch go")
    program.wait(0)
    assert (site.failures(), site.checkpoints()) == ([], [(1, "VALIDATED")])
