"""A request outlives whichever controllers come and go, but not the command that made it."""

import os
import signal

import pytest
from survival.kit import (
    await_gate,
    export,
    fit,
    kill_controller,
    pid_in,
    program,
    release,
    start,
    start_gated,
    status,
    steps,
)

from support import eventually

STUBBORN = """
    def loop():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        gated()

    trainer(loop, grace_s=600).fit()
    """


def held_before(lab, function, *arguments):
    """Start a command, which waits for the file "proceed" before each call of this function."""
    module, _, name = function.rpartition(".")
    source = f"""
        import runward._cli, {module} as module

        def held(*arguments, real=module.{name}, **options):
            mark("held")
            wait_for("proceed")
            return real(*arguments, **options)

        module.{name} = held
        runward._cli.main({list(arguments)})
        """
    command = lab.start_python(program(source))
    pid_in(lab, "held")
    return command


def abort_taken_by_a_controller_that_dies(lab):
    """Returns the command, suspended."""
    controller = start_gated(lab, STUBBORN)
    abort = lab.start_cli("abort", "r")
    eventually(lambda: "aborting" in export()["detail"])
    os.kill(abort.pid, signal.SIGSTOP)
    controller.process.kill()
    controller.wait()
    return abort


def test_an_abort_that_loses_the_takeover_is_obeyed_by_the_winner(lab):
    kill_controller(lab, start_gated(lab))
    abort = held_before(lab, "runward._controller.main.detach", "abort", "r")
    release(lab)
    lab.cli("resume", "r", expect=130)
    release(lab, "proceed")
    assert "ABORTED" in abort.wait(0).output
    assert (status(), steps(), len(export()["attempts"])) == ("ABORTED", [1], 1)


def test_a_resume_that_loses_the_takeover_does_not_undo_the_abort(lab):
    kill_controller(lab, start_gated(lab))
    resume = held_before(lab, "runward._controller.main.take_over", "resume", "r")
    lab.cli("abort", "r")
    release(lab)
    release(lab, "proceed")
    assert "An abort came first" in resume.wait().output
    assert (status(), steps()) == ("ABORTED", [1])


def test_an_abort_outlives_a_controller_that_dies_after_taking_it(lab):
    abort = abort_taken_by_a_controller_that_dies(lab)
    release(lab)
    lab.cli("resume", "r", expect=130)
    os.kill(abort.pid, signal.SIGCONT)
    abort.wait(0)
    assert (status(), steps()) == ("ABORTED", [1])


def test_an_abort_from_another_host_is_made_again_to_the_next_controller(lab):
    kill_controller(lab, start_gated(lab))
    abort = start(
        lab,
        """
        import runward._cli
        from runward._controller import main
        from runward._store import holder

        def held(intent, real=main.detach):
            mark("held")
            wait_for("proceed")
            real(intent)

        main.detach = held
        holder.Holder.here = lambda: holder.Holder("login2/1", os.getpid(), 0.0, "token")
        runward._cli.main(["abort", "r"])
        """,
    )
    pid_in(lab, "held")
    resume = lab.start_cli("resume", "r")
    await_gate(lab)
    release(lab, "proceed")
    abort.wait(0)
    resume.wait(130)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_an_abort_that_was_given_up_does_not_hit_a_later_start(lab, number):
    abort = abort_taken_by_a_controller_that_dies(lab)
    os.kill(abort.pid, number)
    os.kill(abort.pid, signal.SIGCONT)
    assert abort.wait().returncode != 0
    release(lab)
    lab.cli("resume", "r")
    assert (status(), steps()) == ("FINISHED", [1, 2])
    assert not list((lab.storage / "r" / "requests").iterdir())


def test_an_abort_that_was_obeyed_does_not_hit_the_next_start(lab):
    controller = start_gated(lab)
    abort = held_before(lab, "runward.runs._steering._await_abort", "abort", "r")
    controller.wait(1)
    again = start_gated(lab)
    release(lab, "proceed")
    abort.wait(0)
    release(lab)
    again.wait(0)


def test_an_abort_that_comes_too_late_says_so_and_does_not_linger(lab):
    controller = start_gated(lab)
    abort = held_before(lab, "runward._store.requests.send", "abort", "r")
    release(lab)
    controller.wait(0)
    release(lab, "proceed")
    assert "r was not aborted: it ended FINISHED first" in abort.wait(1).output
    fit(lab, "trainer(gated).fit()")
    assert status() == "FINISHED"


def test_a_pause_is_made_again_to_the_next_controller(lab):
    controller = start_gated(lab)
    pause = held_before(lab, "runward._store.requests.send", "pause", "r")
    controller.process.kill()
    controller.wait()
    lab.cli("resume", "r", "--detach")
    await_gate(lab)
    release(lab, "proceed")
    assert "pause requested" in pause.wait(0).output
