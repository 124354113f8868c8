"""`breakpoint()` in a worker, at a real terminal and without one."""

import os
import pty
import select
import sys
import time

from support import eventually

SCRIPT = """
    import os

    from runward.train.collective import barrier

    secret = 1000 + int(os.environ["RANK"])
    breakpoint()
    print("went on with", secret)
    barrier()
"""


class Terminal:
    def __init__(self, lab, *arguments):
        self._fd, theirs = pty.openpty()
        self.shown = ""
        login = "import os, sys; os.login_tty(os.open(sys.argv[1], os.O_RDWR)); "
        login += "os.execv(sys.executable, [sys.executable, '-m', 'runward', *sys.argv[2:]])"
        command = sys.executable, "-c", f"import os; os.fork() and os._exit(os.wait()[1]); {login}"
        self.program = lab.start(*command, os.ttyname(theirs), *arguments, TERM="xterm")
        self._theirs = theirs

    def wait_for(self, text, times=1):
        def has_shown():
            while select.select([self._fd], [], [], 0)[0]:
                self.shown += os.read(self._fd, 1 << 16).decode(errors="replace")
            return self.shown.count(text) >= times

        eventually(has_shown, repr(text))

    def type(self, line):
        os.write(self._fd, f"{line}\n".encode())

    def close(self):
        os.close(self._fd)
        os.close(self._theirs)


def test_ranks_take_turns_at_the_prompt_and_waiting_there_is_no_hang(lab):
    lab.write(SCRIPT)
    words = "run --name run --nproc-per-node 2 --hang-timeout 3 main.py"
    terminal = Terminal(lab, *words.split())
    terminal.wait_for("(Pdb, rank")
    time.sleep(3.5)  # The timeout has to pass.
    for turn in (1, 2):
        terminal.wait_for("(Pdb, rank", 2 * turn - 1)
        terminal.type("secret += 7000")
        terminal.wait_for("(Pdb, rank", 2 * turn)
        terminal.type("c")
    terminal.wait_for("FINISHED")
    terminal.program.wait(0)
    terminal.close()
    assert all(f"went on with {secret}" in terminal.shown for secret in (8000, 8001))
    assert len(lab.export("run")["attempts"]) == 1


def test_with_no_terminal_it_says_what_to_do(lab):
    lab.write(SCRIPT)
    told = lab.cli("run", "main.py", expect=1).output
    assert ("PYTHONBREAKPOINT=0" in told, "retry_on" in told) == (True, False)
    assert "went on with 1000" in lab.cli("run", "main.py", PYTHONBREAKPOINT="0").output
