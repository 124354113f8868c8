"""One controller at a time, on this host or another, with no lock to clear."""

import json
import os
import signal
import sys

import psutil
import pytest
from survival.kit import (
    await_gate,
    contents,
    export,
    fit,
    kill_controller,
    pid_in,
    program,
    release,
    segments,
    start,
    start_gated,
    status,
    steps,
    worker_pids,
)

from support import eventually, is_alive

ON_ANOTHER_HOST = """
    from runward._store import holder
    holder._this_host = lambda: "login2/1"
    """
IMPATIENT = """
    from runward._store.journal import lease
    lease.STALE_S = 0.5
    """


def test_a_second_controller_is_refused_and_disturbs_nothing(lab):
    controller = start_gated(lab)
    code = contents(lab.storage / "r" / "code")
    output = fit(lab, "trainer(gated).fit()", expect=1)
    assert f"r is already running, under process {controller.pid}" in output
    assert "RUNNING" in lab.cli("resume", "r").output
    assert contents(lab.storage / "r" / "code") == code
    release(lab)
    controller.wait(0)
    assert len(segments(lab)) == 1


def test_of_racing_controllers_exactly_one_wins(lab):
    kill_controller(lab, start_gated(lab))
    script = lab.write(
        program("""
        from runward._store import files

        publish = files.publish

        def together(*paths):
            mark(f"ready-{sys.argv[1]}")
            wait_for("race")
            publish(*paths)

        files.publish = together
        trainer(gated).fit()
        """)
    )
    racers = [lab.start(sys.executable, script, number) for number in range(4)]
    for number in range(4):
        pid_in(lab, f"ready-{number}")
    release(lab, "race")
    eventually(lambda: [racer.process.poll() for racer in racers].count(1) == 3)
    release(lab)
    winner, *losers = sorted((racer.wait() for racer in racers), key=lambda r: r.returncode)
    assert winner.returncode == 0, winner.output
    assert all("another controller has just taken r" in loser.output for loser in losers)
    assert steps() == [1, 2]
    assert sorted(os.listdir(lab.storage / "r" / "journal")) == ["000001.jsonl", "000002.jsonl"]


def test_a_holder_that_finishes_during_a_takeover_is_not_undone(lab):
    controller = start_gated(lab)
    late = lab.start_python(
        program("""
        from runward._controller.main import run_controller
        from runward._store.journal import lease
        from runward._store.intent import Intent

        last_beat = lease._last_beat

        def slowly(*arguments):
            mark("has-read")
            wait_for("ended")
            return last_beat(*arguments)

        lease._last_beat = slowly
        run_controller(Intent(os.path.abspath("runs/r"), abort=True))
        """)
    )
    pid_in(lab, "has-read")
    release(lab)
    controller.wait(0)
    release(lab, "ended")
    assert "r is already FINISHED" in late.wait(1).output
    assert status() == "FINISHED"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, start times are dates")
def test_a_holder_from_before_a_reboot_is_dead_whoever_has_its_pid(lab):
    start_gated(lab)
    (journal,) = segments(lab)
    boot = json.loads(journal.read_text().splitlines()[0])["holder"]["boot"]
    assert status() == "RUNNING"
    journal.write_text(journal.read_text().replace(boot, "0" * len(boot)))
    assert status() == "UNATTENDED"


def test_a_live_holder_on_another_host_keeps_the_run_and_takes_requests(lab):
    controller = start_gated(lab, ON_ANOTHER_HOST + "trainer(gated).fit()")
    assert export()["attended"]
    assert "on login2" in fit(lab, "trainer(gated).fit()", expect=1)
    assert "ABORTED" in lab.cli("abort", "r").output
    controller.wait(1)
    assert len(segments(lab)) == 1


def test_a_dead_holder_on_another_host_is_replaced_once_its_heartbeat_stands_still(lab):
    kill_controller(lab, start_gated(lab, ON_ANOTHER_HOST + "trainer(gated).fit()"))
    (heartbeat,) = (lab.storage / "r" / "journal").glob("*.heartbeat")
    os.utime(heartbeat)
    assert status() == "RUNNING"
    os.utime(heartbeat, (0, 0))
    assert status() == "UNATTENDED"
    release(lab)
    fit(lab, IMPATIENT + "trainer(gated).fit()")
    assert steps() == [1, 2]
    assert not heartbeat.exists()


def test_one_that_has_lost_its_lease_stops_writing(lab):
    stalled = start_gated(
        lab,
        ON_ANOTHER_HOST
        + """
    def loop():
        save(1)
        mark(f"waiting-{rank()}")
        wait_for("wake")
        train.report({"stale": True})
        wait_for("never")

    trainer(loop).fit()
    """,
    )
    old_workers = worker_pids()
    old_agent = psutil.Process(old_workers[0]).parents()[1].pid
    os.kill(stalled.pid, signal.SIGSTOP)
    successor = start(
        lab,
        IMPATIENT
        + """
    def loop():
        folder = train.get_context().get_staging_dir()
        Path(folder, f"rank-{rank()}").write_text("2")
        mark(f"waiting-{rank()}")
        wait_for("go")
        train.report({"step": 2}, train.Checkpoint(folder))

    trainer(loop).fit()
    """,
    )
    await_gate(lab)
    eventually(lambda: " RUNNING" in (lab.storage / "r" / "controller.log").read_text()[-9:])
    before = contents(lab.storage)

    release(lab, "wake")
    eventually(lambda: not any(map(is_alive, [*old_workers, old_agent])))
    os.kill(stalled.pid, signal.SIGCONT)
    assert "another controller has taken over r" in stalled.wait(1).output
    assert contents(lab.storage) == before

    release(lab)
    successor.wait(0)
    assert steps() == [1, 2]
