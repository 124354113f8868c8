import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

import runward
from runward import runs, train
from runward.train.collective import barrier
from support import eventually
from tests.train.kit import die, fit, is_open, open_gate, rank, saved

OURS = f'File "{Path(runward.__file__).parent}'
FOUR_RAISE = """
    from runward import train

    def step(rank):
        raise ValueError(f"bad shape on {rank}")

    def loop():
        train.collective.barrier()
        step(train.get_context().get_world_rank())

    train.DataParallelTrainer(
        loop, scaling_config=train.ScalingConfig(4), run_config=train.RunConfig(name="run")
    ).fit()
"""


def failure_of(*arguments, **settings):
    with pytest.raises(train.TrainingFailedError) as caught:
        fit(*arguments, **settings)
    return caught.value


def test_four_ranks_that_raise_are_told_once_and_not_retried(lab):
    output = lab.python(FOUR_RAISE, expect=1).output
    lines = output.splitlines()
    assert len(lines) <= 20
    assert lines[1:3] == ["runward: ranks 0-3 raised:", "Traceback (most recent call last):"]
    assert lines[3].endswith('main.py", line 8, in loop')
    assert output.count("in step") == 1
    assert output.count(OURS) == 1
    assert "Not retried" in output
    assert lines[-1].startswith("runward.train.TrainingFailedError: run ERRORED: ranks 0-3 raised")
    assert len(lab.export("run")["attempts"]) == 1

    full = (lab.storage / "run" / "error.txt").read_text()
    assert full.count("in step") == 4
    assert OURS in full
    assert all(f"rank {r} raised ValueError: bad shape on {r}" in full for r in range(4))


def test_only_a_part_of_a_line_is_underlined(lab):
    source = FOUR_RAISE.replace('raise ValueError(f"bad shape on {rank}")', "print(rank / 0)")
    lines = [line.strip() for line in lab.python(source, expect=1).output.splitlines()]
    assert lines[lines.index("print(rank / 0)") + 1] == "~~~~~^~~"
    assert lines[lines.index("step(train.get_context().get_world_rank())") + 1].endswith("in step")


def test_full_tracebacks_show_our_frames_too(lab):
    output = lab.python(FOUR_RAISE, expect=1, RUNWARD_FULL_TRACEBACKS="1").output
    assert output.index(OURS) < output.index("in loop")
    assert output.count("in step") == 1


def test_with_errors_off_one_line_points_to_error_txt(lab, monkeypatch, capsys):
    monkeypatch.setenv("RUNWARD_PRINT_ERRORS", "0")
    failure_of(lambda: 1 / 0)
    printed, errors = capsys.readouterr().err, lab.storage / "run" / "error.txt"
    (line,) = (x for x in printed.splitlines() if "error.txt" in x or "ZeroDivision" in x)
    assert line == f"runward: rank 0 raised ZeroDivisionError: division by zero (see {errors})"
    assert "Traceback" not in printed
    assert "Traceback" in errors.read_text()


def test_the_error_has_one_line_and_structured_failures(capsys):
    def loop():
        barrier()
        raise (KeyError("key") if rank() == 2 else ValueError("first line\nsecond line"))

    error = failure_of(loop, 3)
    assert "\n" not in str(error)
    assert (error.exit_code.status, error.exit_code.name) == (200, "EXCEPTION")
    assert {r: failure.type for r, failure in error.worker_failures.items()} == {
        0: "ValueError",
        1: "ValueError",
        2: "KeyError",
    }
    assert error.worker_failures[0].message == "first line\nsecond line"
    (frame,) = error.worker_failures[2].frames
    assert (frame.file, frame.function) == (__file__, "loop")
    assert frame.source.startswith("raise (KeyError")
    printed = capsys.readouterr().err
    assert "ranks 0, 1 raised:" in printed
    assert "rank 2 raised:" in printed


def test_an_error_stops_the_workers_and_is_printed_before_validations_drain(lab):
    program = lab.start_python("""
        import time
        from runward import train
        from tests.train.kit import *

        def loop():
            train.report({}, saved(), validation=True)
            time.sleep(600) if rank() == 0 else 1 / 0

        fit(loop, 2, validate=lambda _: {"gate": pass_gate("validate")})
    """)
    program.wait_for("ZeroDivisionError")
    run = runs.get("run")
    eventually(lambda: run.export()["detail"] == "workers failed, 1 validation pending")
    open_gate("validate")
    assert program.wait(1).output.count("in loop") == 1
    assert list(run.result().error.worker_failures) == [1]


def test_causes_notes_and_groups_are_kept(capsys):
    def loop():
        try:
            train.report("not a dict")
        except ValueError as cause:
            member = OSError("member")
            member.add_note("note on the member")
            group = ExceptionGroup("several", [member, TypeError("other")])
            group.add_note("note on the group")
            raise group from cause

    failure_of(loop)
    printed = capsys.readouterr().err
    for text in ("must be a dict", "direct cause", "OSError: member", "TypeError: other"):
        assert printed.count(text) == 1
    assert printed.count("| note on the") == 2
    assert OURS not in printed


@pytest.mark.parametrize("where", ["in our code", "in the standard library"])
def test_an_error_with_no_frame_of_the_users_is_shown_whole(where, capsys):
    class Unloadable:
        def __reduce__(self):
            import json

            return (int if where == "in our code" else json.loads), ("x",)

    failure_of(lambda config: None, config={"value": Unloadable()})
    assert OURS in capsys.readouterr().err


def test_an_exception_that_cannot_be_pickled_arrives_whole():
    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")
            self.lock = threading.Lock()

    def loop():
        raise Awkward("this", "that \udce9")

    (failure,) = failure_of(loop).worker_failures.values()
    assert failure.type.endswith("Awkward")
    assert failure.message == "this and that \\udce9"
    assert [frame.function for frame in failure.frames] == ["loop"]


def test_an_exception_that_cannot_be_printed_still_arrives():
    class Mute(RuntimeError):
        def __str__(self):
            raise TypeError

    def loop():
        raise Mute(Mute())

    (failure,) = failure_of(loop).worker_failures.values()
    assert (failure.type or "").endswith("Mute")


def test_a_huge_error_is_cut_short(capsys):
    def loop(config, depth=0):
        if depth == 500:
            raise ValueError("x" * 5_000_000)
        loop(config, depth + 1)

    assert len(str(failure_of(loop))) < 300
    assert len(capsys.readouterr().err) < 50_000


def test_a_syntax_error_in_an_import_shows_its_line(lab, monkeypatch, capsys):
    lab.write("def broken(:\n", "typo.py")
    monkeypatch.syspath_prepend(lab.path)
    assert "SyntaxError" in str(failure_of(lambda: __import__("typo")))
    printed = capsys.readouterr().err
    assert "def broken(:" in printed
    assert "importlib" not in printed


@pytest.mark.parametrize(
    ("end", "told", "exit_code", "name"),
    [
        (lambda: os._exit(3), "exited with code 3", 3, None),
        (lambda: os._exit(0), "exited with code 0 before returning", 0, None),
        (lambda: sys.exit(4), "exited with code 4", 4, None),
        (die, "was killed by SIGKILL", None, "SIGKILL"),
        (lambda: die(signal.SIGSEGV), "was killed by SIGSEGV", None, "SIGSEGV"),
    ],
)
def test_a_worker_that_dies_is_told_with_its_last_output(end, told, exit_code, name, capsys):
    def loop():
        if rank() == 1:
            print("last words")
            end()
        time.sleep(600)

    error = failure_of(loop, 2, max_failures=0)
    ((culprit, failure),) = error.worker_failures.items()
    assert (culprit, failure.exit_code, failure.signal) == (1, exit_code, name)
    printed = capsys.readouterr().err
    assert f"runward: rank 1 {told}" in printed
    assert "Its last output:\n  | last words\n" in printed
    assert ("in loop" in printed) == (name == "SIGSEGV")


def test_a_failed_background_upload_ends_the_run():
    def loop():
        checkpoint = saved()
        Path(checkpoint.path, "dangling").symlink_to("nowhere")
        train.report({}, checkpoint, None, train.CheckpointUploadMode.ASYNC, False)

    assert "dangling" in str(failure_of(loop))


def test_retry_on_restarts_after_the_error_that_it_names():
    def loop():
        if not is_open("failed"):
            open_gate("failed")
            raise ConnectionError

    assert fit(loop, retry_on=[OSError]).status == "FINISHED"
    assert len(runs.get("run").export()["attempts"]) == 2


def test_a_checkpoint_that_cannot_be_copied_is_retried_if_retry_on_names_the_error():
    def loop():
        checkpoint = saved()
        if not is_open("failed"):
            open_gate("failed")
            Path(checkpoint.path, "dangling").symlink_to("nowhere")
        train.report({}, checkpoint)

    assert fit(loop, retry_on=[FileNotFoundError]).checkpoint
