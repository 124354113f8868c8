"""The culprit is named, and the ranks that only lost their peer are folded into one line."""

import signal

from survival.kit import export, failures, fit, line_of

GLOO_ERROR = 'RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer")'


def test_the_culprit_is_named_though_its_gloo_peers_fail_first(lab):
    output = fit(
        lab,
        """
        from runward.train.torch import TorchTrainer

        def loop():
            import torch, torch.distributed as dist
            dist.all_reduce(torch.ones(1))
            if rank() == 1:
                try:
                    raise ValueError("bad batch")
                finally:
                    dist.destroy_process_group()
                    wait_for("echo-0"), wait_for("echo-2")
                    time.sleep(1)  # Busy for longer than ordinary errors wait for each other.
            try:
                dist.all_reduce(torch.ones(1))
            finally:
                mark(f"echo-{rank()}")
                dist.destroy_process_group()

        try:
            trainer(loop, workers=3, kind=TorchTrainer).fit()
        except train.TrainingFailedError as error:
            print("culprits:", list(error.worker_failures))
        """,
    )
    assert "rank 1 raised:" in output
    assert "ValueError: bad batch" in output
    assert "ranks 0, 2 then lost the connection" in output
    assert "culprits: [1]" in output
    assert output.count("Traceback") == 1
    assert "gloo" not in output.lower()
    assert failures() == [("EXCEPTION", "not_retried")]
    assert "gloo" in (lab.storage / "r" / "error.txt").read_text()


def test_a_gloo_rank_killed_with_no_word_is_blamed_itself_and_training_goes_on(lab):
    output = fit(
        lab,
        """
        from runward.train.torch import TorchTrainer

        def loop():
            import torch, torch.distributed as dist
            print("port", os.environ["MASTER_PORT"])
            for step in range(saved() + 1, 12):
                if rank() == step % 2 and first_time(f"killed-{step}") and step > 1:
                    die()
                total = torch.ones(1)
                dist.all_reduce(total)
                save(step, total=total.item())

        trainer(loop, kind=TorchTrainer, max_failures=-1).fit()
        """,
    )
    run = export()
    blamed = [attempt["failure"]["message"] for attempt in run["attempts"][:-1]]
    assert blamed == [f"rank {step % 2} was killed by SIGKILL" for step in range(2, 12)]
    assert run["metrics"] == {"step": 11, "total": 2.0}
    assert "Traceback" not in output
    assert len({line for line in output.splitlines() if line.startswith("[rank 0] port")}) > 1


def test_a_connection_error_with_no_culprit_is_a_lost_worker(lab):
    output = fit(
        lab,
        f"""
        def loop():
            if first_time(f"failed-{{rank()}}"):
                if rank() == 0:
                    raise {GLOO_ERROR}
                wait_for("never")

        trainer(loop).fit()
        """,
    )
    assert failures() == [("WORKER_LOST", "restart")]
    assert export()["attempts"][0]["failure"]["kind"] == "transport"
    assert output.count("Traceback") == 1


def test_a_death_after_the_echo_takes_the_blame(lab):
    output = fit(
        lab,
        f"""
        def loop():
            if rank() == 0:
                try:
                    raise {GLOO_ERROR}
                finally:
                    import atexit
                    atexit.register(mark, "told")
            wait_for("told")
            die()

        trainer(loop, max_failures=0).fit()
        """,
        expect=1,
    )
    assert "rank 1 was killed by SIGKILL\nrank 0 then lost the connection\n" in output
    assert "Connection closed" not in output
    assert "Not restarted: max_failures is 0." in output


def test_survivors_of_a_kill_get_no_grace_period(lab):
    fit(
        lab,
        """
        def loop():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            barrier()
            die() if rank() else wait_for("never")

        trainer(loop, grace_s=3600, max_failures=0).fit()
        """,
        expect=1,
    )
    assert export()["exit_code"]["message"] == "rank 1 was killed by SIGKILL"
    assert not lab.processes()


def test_a_segfault_shows_its_python_stack(lab):
    output = fit(
        lab,
        """
        def decode():
            import ctypes, resource
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            print("decoding batch 7")
            ctypes.string_at(0)

        def loop():
            decode() if rank() else barrier()

        trainer(loop, max_failures=0).fit()
        """,
        expect=1,
    )
    told = output[output.index("rank 1 was killed by SIGSEGV (a segmentation fault)") :]
    line = line_of(lab, "string_at")
    assert f'main.py", line {line}, in decode\n    ctypes.string_at(0)\n' in told
    assert "  | decoding batch 7" in told
    assert "_agent" not in told
    assert "native code" in lab.cli("why", "r").output


def test_a_signal_with_no_name_is_told_by_its_number(lab):
    number = signal.SIGRTMIN + 3 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2
    source = f"trainer(lambda: os.kill(os.getpid(), {number}), workers=1, max_failures=0).fit()"
    output = fit(lab, source, expect=1)
    assert f"rank 0 was killed by {getattr(number, 'name', f'signal {number}')}" in output
