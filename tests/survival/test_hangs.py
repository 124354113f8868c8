"""A silent group is dumped, with the odd rank pointed out, and `why` shows a live run's stacks."""

import os
import signal

from survival.kit import (
    export,
    failures,
    fit,
    line_of,
    pid_in,
    release,
    start,
    start_gated,
    steps,
    worker_pids,
)

from support import eventually


def test_a_hung_group_is_dumped_and_restarted(lab):
    output = fit(
        lab,
        """
        def loop():
            if not saved():
                save(1)
                if rank() == 1:
                    time.sleep(3600)
                barrier()
            save(2)

        trainer(loop, workers=4, hang_timeout_s=4).fit()
        """,
    )
    line = line_of(lab, "sleep(3600)")
    assert "the workers hung, with no report for 4 s\n" in output
    assert f"ranks 0, 2, 3 wait in barrier; rank 1 is at main.py:{line}\n" in output
    assert f"line {line}, in loop\n    time.sleep(3600)\n" in output
    assert failures() == [("WORKER_HUNG", "restart")]
    assert steps() == [1, 2]


def test_reports_keep_a_group_alive_for_longer_than_the_timeout(lab):
    fit(
        lab,
        """
        def loop():
            until = time.monotonic() + 5
            while time.monotonic() < until:
                train.report({})
                time.sleep(0.05)

        trainer(loop, workers=1, hang_timeout_s=4).fit()
        """,
    )
    assert failures() == []


def test_with_no_timeout_a_long_silence_gets_one_warning(lab):
    lab.write(
        """
        import sys
        if "runward._agent.main" in " ".join(sys.orig_argv):
            from runward._core.group import attempt
            attempt.SILENCE_WARNING_S = 3.0
        """,
        "sitecustomize.py",
    )
    controller = start(lab, "trainer(gated).fit()", PYTHONPATH=str(lab.path))
    controller.wait_for("warning: no report for 3 s: rank")
    release(lab)
    assert controller.wait(0).output.count("warning") == 1
    (warning,) = export()["warnings"]
    assert 'in gated\n    wait_for("go")' in warning
    assert failures() == []


def test_why_shows_who_waits_in_a_gloo_collective(lab):
    controller = start(
        lab,
        """
        from runward.train.torch import TorchTrainer

        def loop():
            import torch, torch.distributed as dist
            mark(f"began-{rank()}")
            if rank() == 1:
                open("pipe").read()
            dist.all_reduce(torch.ones(1))

        os.mkfifo("pipe")
        trainer(loop, workers=3, kind=TorchTrainer).fit()
        """,
    )
    for rank in range(3):
        pid_in(lab, f"began-{rank}")
    line = line_of(lab, 'open("pipe")')
    expected = f"Now: ranks 0, 2 wait in all_reduce; rank 1 is at main.py:{line}\n"
    eventually(lambda: expected in lab.cli("why", "r").output)
    (lab.path / "pipe").write_text("")
    controller.wait(0)
    assert failures() == []
    assert not list((lab.storage / "r" / "requests").iterdir())


def test_a_rank_that_holds_the_gil_gives_its_stack_and_a_stopped_one_is_named(lab):
    start(
        lab,
        """
        def loop():
            import ctypes
            sleep = ctypes.PyDLL(None).sleep
            mark(f"began-{rank()}")
            while True: sleep(3600)

        trainer(loop).fit()
        """,
    )
    pid_in(lab, "began-0")
    os.kill(pid_in(lab, "began-1"), signal.SIGSTOP)
    expected = f"rank 0 is at main.py:{line_of(lab, 'sleep(3600)')}; rank 1 gave no stack"
    eventually(lambda: expected in lab.cli("why", "r").output)


def test_a_rank_that_runs_python_is_not_signalled_for_its_stack(lab):
    """A signal handler that walks running frames can crash the worker."""
    start(
        lab,
        """
        def loop():
            signal.signal(signal.SIGURG, signal.SIG_IGN)
            mark("began")
            while True: time.sleep(0.001)

        trainer(loop, workers=1).fit()
        """,
    )
    pid_in(lab, "began")
    expected = f"rank 0 is at main.py:{line_of(lab, 'while True')}"
    eventually(lambda: expected in lab.cli("why", "r").output)


def test_why_says_when_the_controller_gives_no_answer(lab):
    controller = start_gated(lab)
    os.kill(controller.pid, signal.SIGSTOP)
    source = "from runward._cli import main, why; why.STACKS_WAIT_S = 0.5; main(['why', 'r'])"
    assert "It may be suspended." in lab.python(source).output
    assert len(worker_pids()) == 2
