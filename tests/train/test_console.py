import os
import pty
import subprocess
import sys
import termios
from contextlib import suppress

from runward import runs
from support import eventually
from tests.train.kit import fit, open_gate, pass_gate

SCRIPT = """
    from runward import train
    from tests.train.kit import *

    def loop():
        train.report({"loss": 0.25})
        pass_gate("seen")
        print("[bold]from the worker")
        open_gate("printed")
        pass_gate("end")

    fit(loop)
"""


class Terminal:
    """A script in the foreground of a terminal of its own."""

    def __init__(self, lab):
        self._fd, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 100))
        os.set_blocking(self._fd, False)
        log_in = "import os, sys; os.login_tty(0); os.execv(sys.executable, sys.argv[1:])"
        argv = [sys.executable, "-c", log_in, sys.executable, lab.write(SCRIPT)]
        self.process = subprocess.Popen(argv, stdin=theirs, env=os.environ | {"TERM": "xterm"})
        os.close(theirs)
        self._shown = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        os.close(self._fd)
        self.process.wait()

    def type(self, keys):
        os.write(self._fd, keys)

    @property
    def shown(self):
        with suppress(OSError):
            while data := os.read(self._fd, 65536):
                self._shown += data
        return self._shown.decode(errors="replace")


def test_a_terminal_shows_live_progress_and_then_the_summary(lab):
    with Terminal(lab) as terminal:
        eventually(lambda: "run  RUNNING" in terminal.shown and "loss=0.25" in terminal.shown)
        open_gate("seen")
        eventually(lambda: "[rank 0] [bold]from the worker\r\n" in terminal.shown)
        open_gate("end")
        eventually(lambda: f"{lab.storage / 'run'}\r\n" in terminal.shown)
        live, _, summary = terminal.shown.partition("runward: run FINISHED")
        assert live.endswith("\x1b[2K"), "the live view is erased"
        assert "\x1b" not in summary
        assert live.rfind("\x1b[?25h") > live.rfind("\x1b[?25l"), "the cursor is left showing"
        assert terminal.process.wait() == 0


def test_ctrl_c_typed_at_a_terminal_aborts_with_no_noise_from_workers(lab):
    with Terminal(lab) as terminal:
        eventually(lambda: "loss=0.25" in terminal.shown)
        terminal.type(b"\x03")
        eventually(lambda: "KeyboardInterrupt" in terminal.shown)
        assert "run ABORTED" in terminal.shown
        assert "[rank 0]" not in terminal.shown


def test_elsewhere_there_are_only_plain_lines(lab):
    open_gate("seen")
    open_gate("end")
    output = lab.python(SCRIPT, TERM="xterm", FORCE_COLOR="1").output
    assert "runward: run FINISHED" in output
    assert "\x1b" not in output


def test_a_closed_pipe_does_not_end_the_run(lab):
    argv = [sys.executable, lab.write(SCRIPT)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.readline()
        process.stdout.close()
        open_gate("seen")
        pass_gate("printed")
        open_gate("end")
    assert runs.get("run").status == "FINISHED"


def test_a_console_that_nobody_reads_holds_up_neither_training_nor_an_abort(lab):
    script = """
        from tests.train.kit import *

        def loop():
            for _ in range(400):
                print("x" * 60_000)
            open_gate("printed")
            pass_gate("never")

        fit(loop)
    """
    argv = [sys.executable, lab.write(script)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        pass_gate("printed")
        lab.cli("abort", "run")
        assert runs.get("run").status == "ABORTED"
        output = process.stdout.read().decode()
    assert "went to the logs only" in output
    assert "run ABORTED" in output
    assert (lab.storage / "run/logs/rank-0.log").stat().st_size == 400 * 60_001


def test_a_progress_bar_below_another_is_redrawn_and_not_repeated(capsys):
    def loop():
        for step in range(40):
            print(f"\n\n\rbatch {step}\x1b[A\x1b[A", end="", flush=True)
        print("\rdone")

    fit(loop)
    printed = capsys.readouterr().out
    assert printed.count("\n") <= 4
    assert printed.endswith("done\n")
