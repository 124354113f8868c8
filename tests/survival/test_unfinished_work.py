"""FINISHED means that the work was done, and a restart never writes over a script's own model."""

import os
import re
import signal

import psutil
import pytest
from survival.kit import export, failures, pid_in, program, release, start, status, steps

from support import eventually

WARNINGS = pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=lambda n: n.name)

SAVES_AND_EXITS = """
    asked, state = [], Path(f"step-{rank()}")

    def leave(*_):
        state.write_text(str(step))
        sys.exit(0)

    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, %s)
    step = int(state.read_text()) if state.exists() else 0
    while step < 25 and not asked:
        if step == 3 and first_time(f"began-{rank()}"):
            while not asked:
                time.sleep(0.01)
        step += 1
    state.write_text(str(step))
    """
NEEDS_A_FLAG = """
    model = Path("model")
    for step in range(int(model.read_text()) + 10 if "--resume" in sys.argv else 10, 50, 10):
        model.write_text(str(step))
        if step == 30 and first_time("began-0"):
            %s
    """


def warn_everyone(pid, number):
    """As Slurm does, and children first, which is the worse order."""
    for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
        process.send_signal(number)


def run_script(lab, source, *arguments):
    lab.write(program(source), "train.py")
    return lab.start_cli("run", "--name", "r", "--grace-period", 1, *arguments)


@WARNINGS
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_loaders_children_outlive_a_warning_so_the_worker_saves(lab, number, context):
    source = f"""
        def loop():
            from torch.utils.data import DataLoader

            loader = DataLoader(range(200), num_workers=1, multiprocessing_context="{context}")
            for step, _ in enumerate(loader, 1):
                if step == 5 and first_time("began-0"):
                    wait_for("go")
                if step > 20 and train.get_preemption_info():
                    save(step)
                    return
            print("all done after", saved())

        trainer(loop, workers=1, max_failures=0).fit()
        """
    controller = start(lab, source)
    warn_everyone(pid_in(lab, "began-0"), number)
    release(lab)
    assert "all done after 21" in controller.wait(0).output
    assert failures() == [("PREEMPTED", "restart")]
    assert not lab.processes()


def test_an_error_that_a_warning_caused_is_a_preemption(lab):
    source = """
        def loop():
            if not os.path.exists("began-0"):
                subprocess.run(f"echo {os.getpid()} >x; mv x began-0; exec sleep 99", shell=True, check=True)

        trainer(loop, workers=1, max_failures=0).fit()
        """  # noqa: E501
    controller = start(lab, source)
    warn_everyone(pid_in(lab, "began-0"), signal.SIGTERM)
    assert "Fix the code" not in controller.wait(0).output
    assert failures() == [("PREEMPTED", "restart")]


def test_a_pool_can_still_be_ended_by_its_worker(lab):
    source = """
        def loop():
            import multiprocessing

            child = multiprocessing.Process(target=time.sleep, args=(99,))
            child.start()
            child.terminate()
            child.join()
            with multiprocessing.Pool(2) as pool:
                pool.map_async(time.sleep, [99, 99])
            print("ended with", child.exitcode)

        trainer(loop, workers=1).fit()
        """
    assert "ended with -15" in start(lab, source).wait(0).output


@WARNINGS
@pytest.mark.parametrize("handler", ["lambda *_: asked.append(True)", "leave"])
def test_a_script_that_saves_and_exits_zero_at_a_warning_is_started_again(lab, number, handler):
    controller = run_script(lab, SAVES_AND_EXITS % handler, "--nproc-per-node", 2, "train.py")
    for pid in [pid_in(lab, f"began-{rank}") for rank in (0, 1)]:
        os.kill(pid, number)
    controller.wait(0)
    assert [(lab.path / f"step-{rank}").read_text() for rank in (0, 1)] == ["25", "25"]
    assert failures() == [("PREEMPTED", "restart")]


def test_so_is_a_shell_script_with_a_trap(lab):
    lab.write(
        """
        [ ! -e began ] || exec touch done
        trap 'exit 0' USR1
        touch began
        while :; do sleep 0.05; done
        """,
        "job.sh",
    )
    controller = lab.start_cli("run", "--name", "r", "--no-python", "sh", "job.sh")
    eventually(lambda: (lab.path / "began").exists() and status() == "RUNNING")
    os.kill(controller.pid, signal.SIGUSR1)
    controller.wait(0)
    assert (lab.path / "done").exists()


def test_one_warning_makes_one_checkpoint(lab):
    source = """
        def loop():
            if saved():
                return
            os.kill(os.getpid(), signal.SIGUSR1)
            for step in range(1, 30):
                if train.get_preemption_info():
                    save(step)

        trainer(loop).fit()
        """
    start(lab, source).wait(0)
    assert (steps(), failures()) == ([1], [("PREEMPTED", "restart")])


@pytest.mark.parametrize(
    "fault",
    ["die()", "os.kill(os.getpid(), signal.SIGTERM); time.sleep(0.5); die()"],
    ids=["lost", "preempted"],
)
def test_a_script_that_has_not_shown_that_it_can_resume_is_not_restarted(lab, fault):
    output = run_script(lab, NEEDS_A_FLAG % fault, "train.py").wait(1).output
    assert (lab.path / "model").read_text() == "30"
    assert [decision for _, decision in failures()] == ["cannot_resume"]
    assert "--max-restarts" in output
    options = re.search(r"repeat the `runward run` command with (.*)\.", output)[1].split()
    lab.cli("run", *options, "train.py", "--resume")
    assert (lab.path / "model").read_text() == "40"


@pytest.mark.parametrize(
    ("sign", "options"),
    [
        ("train.get_checkpoint()", ()),
        ("signal.signal(signal.SIGTERM, print)", ()),
        ("pass", ("--max-restarts", 1)),
    ],
    ids=["get_checkpoint", "a handler", "--max-restarts"],
)
def test_one_that_has_shown_it_is(lab, sign, options):
    source = f"{sign}\nif first_time('began'): time.sleep(0.1); die()"
    run_script(lab, source, *options, "train.py").wait(0)
    assert failures() == [("WORKER_LOST", "restart")]


def test_a_failure_of_our_own_set_up_is_not_told_as_the_users(lab):
    source = """
        from runward.train.torch import TorchTrainer

        trainer(lambda: None, kind=TorchTrainer).fit()
        """
    output = start(lab, source, GLOO_SOCKET_IFNAME="nowhere0").wait(1).output
    assert export()["exit_code"]["name"] == "SETUP_FAILED"
    assert "nowhere0" in output
    assert "Fix the code" not in output


@pytest.mark.parametrize(
    "call",
    [
        "subprocess.Popen(command, shell=True, stdout=subprocess.PIPE).stdout.read()",
        "subprocess.run(command, shell=True)",
        "os.system(command)",
    ],
    ids=["pipe", "run", "system"],
)
def test_work_that_a_warning_cut_short_by_killing_a_program_is_no_finish(lab, call):
    source = f"""
        def loop():
            if os.path.exists("began-0"):
                return print("all done")
            command = f"echo {{os.getpid()}} >x; mv x began-0; exec sleep 99"
            {call}

        trainer(loop, workers=1, max_failures=0).fit()
        """
    controller = start(lab, source)
    warn_everyone(pid_in(lab, "began-0"), signal.SIGTERM)
    assert "all done" in controller.wait(0).output
    assert failures() == [("PREEMPTED", "restart")]


def test_a_child_that_has_run_a_program_still_outlives_a_warning(lab):
    source = """
        def child():
            subprocess.run(["true"])
            os.system("true")
            Path("ready").touch()
            wait_for("go")

        def loop():
            import multiprocessing

            (process := multiprocessing.get_context("fork").Process(target=child)).start()
            wait_for("ready")
            first_time("began-0")
            process.join()
            print("ended with", process.exitcode)

        trainer(loop, workers=1).fit()
        """
    controller = start(lab, source)
    warn_everyone(pid_in(lab, "began-0"), signal.SIGTERM)
    release(lab)
    assert re.findall("ended with (.*)", controller.wait(0).output) == ["0"]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_terminate_ends_a_child_that_holds_the_gil(lab, context):
    source = f"""
        def loop():
            import multiprocessing, psutil, re

            context = multiprocessing.get_context("{context}")
            child = context.Process(target=re.match, args=("(a+)+$", "a" * 60 + "b"))
            child.start()
            while psutil.Process(child.pid).cpu_times().user < 1:
                time.sleep(0.01)
            child.terminate()
            child.join()

        trainer(loop, workers=1).fit()
        """
    start(lab, source).wait(0)


def test_a_signal_from_a_scripts_own_child_is_no_warning(lab):
    source = """
        heard = []
        signal.signal(signal.SIGUSR1, lambda *_: heard.append(True))
        if os.fork() == 0:
            os.kill(os.getppid(), signal.SIGUSR1)
            os._exit(0)
        while not heard:
            time.sleep(0.01)
        """
    run_script(lab, source, "train.py").wait(0)
    assert failures() == []
