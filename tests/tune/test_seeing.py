"""The console, and the commands that look at a sweep."""

import os
import pty
import re
import select
import subprocess
import sys
import termios
from contextlib import suppress

import pytest

from runward import tune
from support import eventually
from tests.tune.kit import export, grid, mark, sweep

pytestmark = pytest.mark.usefixtures("lab")

WAITING_TRIALS = """
    from runward import tune
    from tests.tune.kit import grid, sweep, wait_for

    def trial(config):
        tune.report({"acc": config["x"] / 4})
        wait_for("go")

    sweep(tune.with_resources(trial, {"cpu": 0.1}), grid(x=[1, 2, 3]), metric="acc", mode="max",
          max_concurrent_trials=2)
"""


def words(text):
    return [line.split() for line in text.splitlines()]


def test_a_terminal_gets_a_live_table_that_is_drawn_over_itself(lab):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, 120))
    process = subprocess.Popen(
        [sys.executable, lab.write(WAITING_TRIALS)],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(theirs)
    screen = bytearray()

    def shows(pattern):
        with suppress(OSError):  # The other end has closed.
            if select.select([ours], [], [], 0)[0]:
                screen.extend(os.read(ours, 65536))
        return re.search(pattern, screen, re.DOTALL)

    eventually(lambda: shows(rb"trial_00001 +RUNNING +1 +0\.5 +x=2"))
    assert shows(rb"3 trials: 2 running, 1 waiting")
    eventually(lambda: shows(rb"TRIAL.*\x1b\[1A.*TRIAL"))  # The cursor went up between two tables.
    mark("go")
    eventually(lambda: shows(rb"sweep FINISHED in.*best trial +trial_00002.*path"))
    assert process.wait(60) == 0
    os.close(ours)


def test_elsewhere_there_is_a_summary_and_never_a_table(lab):
    program = lab.start_python(WAITING_TRIALS)
    eventually(lambda: program.output and sum(bool(t["metrics"]) for t in export()["trials"]) == 2)
    status = lab.cli("status", "sweep").output
    assert status.startswith("sweep  RUNNING  3 trials: 2 running, 1 waiting")
    assert ["trial_00001", "RUNNING", "1", "0.5", "x=2"] in words(status)
    assert program.output == "runward: starting sweep with 3 trials\n"
    mark("go")
    printed = program.wait(0).output
    assert "TRIAL" not in printed
    assert "\x1b" not in printed
    assert "best trial  trial_00002, acc=0.75 with x=3" in printed


def test_status_and_ls_sum_up_a_sweep_of_any_size(lab):
    def trial(config):
        tune.report({"loss": 1 / config["x"]})

    sweep(trial, grid(x=range(30)), metric="loss", mode="min")
    status = lab.cli("status", "sweep").output
    assert "29 finished, 1 errored" in status
    rows = [row for row in words(status) if row and row[0].startswith("trial_")]
    assert [row[0] for row in rows] == [f"trial_{x:05d}" for x in range(29, 19, -1)]
    assert "and 20 more\n\nSPENT ON" in status
    [_, listed] = words(lab.cli("ls").output)
    assert listed[:3] + listed[-5:] == [
        "sweep",
        "sweep",
        "FINISHED",
        "29",
        "of",
        "30",
        "trials",
        "finished",
    ]
    exported = lab.export("sweep")
    assert (exported["kind"], exported["planned_trials"]) == ("sweep", 30)
    assert exported["trials"][2]["metrics"] == {"loss": 0.5}
    assert lab.export("sweep/trial_00000")["exit_code"]["name"] == "EXCEPTION"


def test_the_values_that_are_searched_are_shown_and_constants_left_out(lab, capsys):
    space = {**{f"constant_{n}": n for n in range(9)}, **grid(lr=[1, 2])}
    sweep(lambda config: tune.report({"acc": config["lr"]}), space, metric="acc", mode="max")
    assert "best trial  trial_00001, acc=2 with lr=2\n" in capsys.readouterr().err
    assert ["trial_00000", "FINISHED", "1", "1", "lr=1"] in words(lab.cli("status", "sweep").output)


def test_output_is_labelled_with_its_trial_on_the_console_and_in_logs(lab, capsys):
    sweep(lambda config: print("x is", config["x"]), grid(x=[1, 2]))
    expected = ["[trial_00000 rank 0] x is 1", "[trial_00001 rank 0] x is 2"]
    assert sorted(capsys.readouterr().out.splitlines()) == expected
    assert lab.cli("logs", "sweep").output.splitlines() == expected
    assert lab.cli("logs", "sweep/trial_00001", "--rank", "0").output == "x is 2\n"


def test_a_misspelt_metric_gets_one_warning(capsys):
    sweep(lambda config: tune.report({"acc": 1}), num_samples=3, metric="accuracy", mode="max")
    assert capsys.readouterr().err.count("without a number for 'accuracy'; it has acc") == 1
