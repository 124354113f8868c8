"""`runward run`, for scripts that know nothing of runward."""

import ast
import importlib.util
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from survival.kit import export, failures, line_of, pid_in, program, status, steps

from runward._cli import main, script
from support import eventually

DUMP = """
    import json, os, sys
    seen = {"argv": sys.argv, "name": __name__, "path": sys.path[0], "env": dict(os.environ)}
    seen["file"] = __file__
    with open(f"seen-{os.environ['RANK']}.json", "w") as file:
        json.dump(seen, file)
    """
ALL_REDUCE = """
    import os, signal, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    attempt, total = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), torch.ones(1)
    if attempt == 0 and dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(total)
    print("attempt", attempt, "total", total.item())
    dist.destroy_process_group()
    """


def run(lab, *arguments, expect=0, **env):
    return lab.cli("run", "--name", "r", *arguments, expect=expect, **env).output


def seen(lab, rank=0):
    return json.loads((lab.path / f"seen-{rank}.json").read_text())


def torch_source(path):
    return ast.parse((Path(importlib.util.find_spec("torch").origin).parent / path).read_text())


def test_workers_get_every_variable_that_the_installed_torchrun_sets(lab):
    lab.write(DUMP, "train.py")
    run(lab, "--nproc-per-node", 2, "--max-restarts", 5, "train.py")
    agent = torch_source("distributed/elastic/agent/server/local_elastic_agent.py")
    (assigned,) = (
        node.value
        for node in ast.walk(agent)
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "worker_env"
    )
    env = seen(lab, 1)["env"]
    assert {key.value for key in assigned.keys} - env.keys() == set()
    expected = {
        **dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK", "GROUP_WORLD_SIZE"], "1"),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], "2"),
        **dict.fromkeys(["GROUP_RANK", "TORCHELASTIC_RESTART_COUNT"], "0"),
        "TORCHELASTIC_MAX_RESTARTS": "5",
        "TORCHELASTIC_RUN_ID": "r",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": seen(lab, 0)["env"]["MASTER_PORT"],
    }
    assert {name: env[name] for name in expected} == expected


def test_every_flag_of_the_installed_torchrun_is_taken_or_refused_with_advice():
    flags = {
        argument.value
        for node in ast.walk(torch_source("distributed/run.py"))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "parser.add_argument"
        for argument in node.args
        if argument.value.startswith("-")
    }
    taken = {name for option in script.run.params for name in option.opts}
    assert {"--nproc_per_node", "--max_restarts", "--master_port", "--no_python", "-m"} <= taken
    for flag in sorted(flags - taken):
        result = CliRunner().invoke(main, ["run", flag, "1", "train.py"])
        assert (result.exit_code, f"torchrun's {flag} " in result.output) == (2, True), flag


def test_arguments_after_the_script_are_its_own(lab):
    (lab.path / "code").mkdir()
    lab.write(DUMP, "code/train.py")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--standalone", "--nnodes=1", "--nproc_per_node=2", "--master_port", port]
    arguments = ["--name", "x", "-m", "--help", "two words"]
    run(lab, *flags, "code/train.py", *arguments)
    last = seen(lab, 1)
    assert (last["argv"], last["name"]) == (["code/train.py", *arguments], "__main__")
    assert last["file"] == str(lab.path / "code/train.py")
    assert (last["path"], last["env"]["MASTER_PORT"]) == (str(lab.path / "code"), str(port))


def test_a_module_can_be_run(lab):
    lab.write(DUMP, "train.py")
    run(lab, "-m", "train", "--lr", "1")
    assert (seen(lab)["argv"][1:], seen(lab)["name"]) == (["--lr", "1"], "__main__")


def test_so_can_a_program_and_its_last_output_is_shown(lab):
    command = 'echo "I am $RANK of $WORLD_SIZE"; exit $((RANK * 7))'
    output = run(lab, "--nproc-per-node", 2, "--no_python", "sh", "-c", command, expect=1)
    assert "rank 1 exited with code 7\nIts last output:\n  | I am 1 of 2\n" in output
    assert export()["exit_code"]["name"] == "NONZERO_EXIT"


def test_gpu_means_one_worker_for_each(lab):
    lab.write(DUMP, "train.py")
    run(lab, "--nproc-per-node", "gpu", "train.py", CUDA_VISIBLE_DEVICES="4,6,7")
    env = seen(lab, 2)["env"]
    assert (env["WORLD_SIZE"], env["CUDA_VISIBLE_DEVICES"]) == ("3", "4,6,7")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--nnodes 2 train.py", "--nnodes 2 needs a cluster"),
        ("--nproc-per-node 0 train.py", "takes a number above 0"),
        ("--nproc-per-node gpu train.py", "needs a GPU"),
        ("--nproc-per-node 9999 train.py", "256 workers at most"),
        ("--master-addr elsewhere.invalid train.py", "arranges where the workers meet"),
        ("--name a/b train.py", "one path component"),
        ("--hang-timeout 0 train.py", "--hang-timeout"),
        ("-m --no-python train", "not both"),
        ("missing.py", "there is no script"),
        ("-m missing", "there is no module"),
        ("--no-python ./train.py", "isn't executable"),
    ],
)
def test_bad_arguments_start_nothing(lab, monkeypatch, arguments, complaint):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    lab.write(DUMP, "train.py")
    result = CliRunner().invoke(main, ["run", *arguments.split()])
    assert (result.exit_code, complaint in result.output) == (2, True), result.output
    assert not lab.storage.exists()


@pytest.mark.parametrize(
    ("flag", "name", "reason"),
    [
        ("-m", "pack.missing", "No module named pack.missing"),
        ("--no-python", "./text", "[Errno 8]"),
    ],
)
def test_what_cannot_be_run_gets_no_traceback_of_ours(lab, flag, name, reason):
    (lab.path / "pack").mkdir()
    lab.write("no interpreter line", "text").chmod(0o755)
    output = run(lab, "--start-method", "spawn", flag, name, expect=1)
    assert f"rank 0 could not run {name}: {reason}" in output
    assert "Traceback" not in output


def test_a_traceback_is_shown_once_with_no_decorator_and_resume_runs_the_fixed_script(lab):
    lab.write("def load():\n    raise KeyError('lr')\n\nload()\n", "train.py")
    output = run(lab, "--nproc-per-node", 4, "train.py", expect=1)
    assert "ranks 0-3 raised:\nTraceback (most recent call last):\n" in output
    frames = re.findall(r'File ".*/(.*)", line (\d+)', output)
    assert frames == [("train.py", "4"), ("train.py", "2")]
    assert "--max-restarts N" in output
    assert failures() == [("EXCEPTION", "not_retried")]
    lab.write("print('fixed')", "train.py")
    assert "fixed" in lab.cli("resume", "r").output


def test_max_restarts_covers_exceptions_within_the_rule_on_repeats(lab):
    lab.write("raise KeyError('lr')", "train.py")
    run(lab, "--max_restarts", 9, "train.py", expect=1)
    assert [decision for _, decision in failures()] == ["restart", "restart", "repeated"]


def test_a_script_can_report_and_carry_on_from_its_checkpoint(lab):
    source = """
        for step in range(saved() + 1, 4):
            save(step)
            if step == 2 and rank() == 0:
                die()
        """
    lab.write(program(source), "train.py")
    run(lab, "--nproc-per-node", 2, "train.py")
    assert (steps(), failures()) == ([1, 2, 3], [("WORKER_LOST", "restart")])


def test_a_script_that_stops_printing_has_hung(lab):
    source = """
        import os, time
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            time.sleep(3600)
        """
    lab.write(source, "train.py")
    output = run(lab, "--hang-timeout", 3, "--max-restarts", 1, "train.py")
    assert f"rank 0 is at train.py:{line_of(lab, 'sleep', 'train.py')}" in output
    assert failures() == [("WORKER_HUNG", "restart")]


def test_a_script_can_use_multiprocessing_threads_and_atexit(lab):
    source = """
        import atexit, multiprocessing, threading

        def square(x):
            return x * x

        def late():
            threading.main_thread().join()
            print("thread", square(4))

        if __name__ == "__main__":
            atexit.register(print, "at exit")
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(method, pool.map(square, [2, 3]))
            threading.Thread(target=late).start()
        """
    lab.write(source, "train.py")
    printed = re.findall(r"\[rank 0\] (.*)", run(lab, "train.py"))
    assert printed == ["fork [4, 9]", "spawn [4, 9]", "thread 16", "at exit"]


def test_detach_prints_the_name_and_ctrl_c_exits_130(lab):
    lab.write(program("mark('began'); wait_for('go')"), "train.py")
    assert run(lab, "--detach", "train.py") == "r\n"
    pid_in(lab, "began")
    lab.cli("abort", "r")
    (lab.path / "began").unlink()
    attached = lab.start_cli("run", "--name", "r", "train.py")
    pid_in(lab, "began")
    os.killpg(attached.pid, signal.SIGINT)
    attached.wait(130)
    assert status() == "ABORTED"
    eventually(lambda: not lab.processes())


def test_a_torch_script_restarts_on_a_fixed_port(lab):
    lab.write(ALL_REDUCE, "train.py")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    output = run(lab, "--nproc-per-node", 2, "--max-restarts", 1, "--master-port", port, "train.py")
    assert output.count("attempt 1 total 2.0") == 2
    assert "Traceback" not in output
    assert export()["attempts"][0]["failure"]["message"] == "rank 1 was killed by SIGKILL"


@pytest.mark.parametrize("launcher", ["runward run", "TorchTrainer"])
def test_a_torch_run_sends_nothing_off_loopback(lab, launcher):
    """It is traced in a network of its own, so that even a failure lets nothing out."""
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    traced = [*isolated, "strace", "-f", "--seccomp-bpf", "-e", calls, "-o", "trace.txt"]
    if not shutil.which("unshare") or subprocess.run([*traced, "true"]).returncode:
        pytest.skip("this needs strace, ip, and the right to make a network namespace")
    if launcher == "runward run":
        options = ["--nproc-per-node", 2, "--max-restarts", 1]
        command = ["-m", "runward", "run", *options, lab.write(ALL_REDUCE)]
    else:
        source = """
            from runward.train.torch import TorchTrainer

            def loop():
                import torch
                torch.distributed.all_reduce(torch.ones(1))

            trainer(loop, kind=TorchTrainer).fit()
            """
        command = [lab.write(program(source))]
    assert "c10d" not in lab.start(*traced, sys.executable, *command).wait(0).output
    trace = (lab.path / "trace.txt").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"(.*?)"', trace))
    assert {"127.0.0.1"} <= addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert "htons(53)" not in trace


@pytest.mark.parametrize(("helper", "is_loaded"), [("import json", False), ("import torch", True)])
def test_torch_is_preloaded_only_if_the_script_or_its_modules_may_need_it(lab, helper, is_loaded):
    lab.write("import inner", "outer.py")
    lab.write(f"import outer\n{helper}", "inner.py")
    lab.write("import sys\nprint('loaded', 'torch' in sys.modules)\nimport outer")
    assert f"loaded {is_loaded}" in lab.cli("run", "main.py").output
