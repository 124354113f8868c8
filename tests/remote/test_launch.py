"""Runs that are started over a real sshd, from a machine that shares no files with the cluster."""

import os
import shutil
import signal
import subprocess
import sys

from support import eventually

GATED = """
    import os, sys, time

    print("began", *sys.argv[1:], flush=True)
    with open("starts", "a") as file:
        print(os.getpid(), file=file)
    while not os.path.exists("go"):
        time.sleep(0.05)
    print("went on")
"""
TRAINER = """
    import tempfile
    from pathlib import Path

    from model import SCALE
    from runward import train

    WORDS = Path(__file__).parent / "data" / "words.txt"


    def loop(config):
        for step, loss in enumerate([3, 1, 2]):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "weights").write_text(f"{step} {WORDS.read_text()}")
                train.report({"loss": loss * SCALE}, train.Checkpoint(folder))
        print("trained with", train.__file__)
        return {1, 2}


    kept = train.CheckpointConfig(checkpoint_score_attribute="loss", checkpoint_score_order="min")
    config = train.RunConfig("gpt", backend="lab", checkpoint_config=kept)
    result = train.DataParallelTrainer(loop, run_config=config).fit()
    with result.checkpoint.as_directory() as folder:
        print("got", result.metrics, Path(folder, "weights").read_text(), result.return_value)
"""


def test_fit_sends_the_project_shows_the_run_and_gives_its_result(desk):
    desk.write("model.py", "SCALE = 10")
    desk.write("data/words.txt", "hello")
    output = desk.python(TRAINER)
    assert "got {'loss': 20} 2 hello {1, 2}" in output
    assert f"[rank 0] trained with {desk.workdir}/lib/" in output
    assert "lab:gpt FINISHED" in output

    assert desk.cli("status", "gpt").startswith("lab:gpt  FINISHED")
    assert "lab:gpt" in desk.cli("ls", "--on", "lab")
    subprocess.run(["rm", "-r", desk.storage], check=True)  # As on another machine.
    assert "there is no run 'gpt'" in desk.cli("status", "gpt", expect=2)
    assert "trained with" in desk.cli("logs", "lab:gpt")
    for _ in range(2):
        desk.cli("fetch", "lab:gpt", "--best")
    assert (desk.project / "gpt-checkpoint_000001/weights").read_text() == "1 hello"
    refusal = desk.cli("fetch", "gpt", "--to", "gpt-checkpoint_000001", expect=2)
    assert "holds something else" in refusal
    eventually(lambda: not desk.queue() and not desk.on_login_node(), "nothing to be left")


def test_a_sweep_goes_through_time_limits_with_nothing_on_the_login_node(desk):
    script = """
        import os, subprocess, sys

        with open("ran", "a") as file:
            print(sys.argv[1], file=file)
        print("loss", sys.argv[1])
        if sys.argv[1] in ("3", "7"):
            warn = ["scancel", "--batch", "--signal=USR1", os.environ["SLURM_JOB_ID"]]
            subprocess.run(["sh", "-c", f"sleep 0.1; {' '.join(warn)}"])
    """
    desk.write("train.py", script)
    desk.configure(max_jobs=1)
    blocker = desk.sandbox.admin(
        "sbatch --parsable -N2 --exclusive -o /dev/null --wrap 'sleep 500'"
    )
    values = ",".join(map(str, range(10)))
    options = f"--name s --metric loss --mode min --max-concurrent 1 --param x={values} --detach"
    assert desk.cli("sweep", "--on", "lab", *options.split(), "train.py", "{x}") == "lab:s\n"
    eventually(lambda: not desk.on_login_node(), "the login node to be left")
    assert "SCHEDULING  waiting to start; job" in desk.cli("status", "s")
    desk.sandbox.admin(f"scancel {blocker}")

    export = desk.until_ended("s")
    assert (export["status"], export["best_trial"]) == ("FINISHED", "s/trial_00000")
    assert (desk.copy / "ran").read_text().split() == list("0123456789")
    assert len(export["jobs"]) >= 2
    assert not desk.on_login_node()
    eventually(lambda: not desk.queue(), "the chain of jobs to end")


def test_a_follower_outlasts_its_connection_and_ctrl_c_aborts(desk):
    desk.write("train.py", GATED)
    odd = "a b; $(touch hacked) 'c' \\n é"
    follower = desk.start(*desk.runward("run", "--on", "lab", "--name", "x y$z", "train.py", odd))
    eventually(lambda: f"[rank 0] began {odd}\n" in follower.output)
    with desk.sshd.stopped():
        eventually(lambda: "The run is not affected. This is as of" in follower.output)
        assert "This is how the run stood at" in desk.cli("status", "x y$z")
    eventually(lambda: "connected to lab again" in follower.output)
    assert "train.py" in desk.cli("why", "x y$z").partition("Now:")[2]
    follower.process.send_signal(signal.SIGINT)
    assert "ABORTED" in follower.wait(130).output
    assert follower.output.count("began") == 1

    (desk.copy / "go").touch()
    assert "went on" in desk.cli("resume", "lab:x y$z")
    assert len((desk.copy / "starts").read_text().split()) == 2
    assert not list(desk.sandbox.home.rglob("hacked"))


def test_a_launch_whose_reply_is_lost_starts_one_run(desk):
    desk.write("train.py", GATED)
    desk.write("go")
    losing = """
        from runward._cli import main
        from runward._remote import connection

        ask, lost = connection.Connection.ask, []

        def lossy(self, request, *rest):
            answer = ask(self, request, *rest)
            if type(request).__name__ == "Launch" and not lost:
                lost.append(self.close())
                raise connection.UnreachableError("the reply was lost")
            return answer

        connection.Connection.ask = lossy
        main(["run", "--on", "lab", "--name", "r", "--fresh", "train.py"])
    """
    assert "lab:r FINISHED" in desk.python(losing)
    assert os.listdir(desk.workdir / "runs") == ["r"]
    assert len((desk.copy / "starts").read_text().split()) == 1


def test_what_stays_behind_is_named_and_a_relaunch_keeps_the_clusters_own_files(desk):
    desk.write(
        "train.py", "print('read', open('table.csv').read()); open('notes.txt', 'w').write('job')"
    )
    desk.write("table.csv", "1,2")
    desk.write("notes.txt", "first")
    desk.write("old/gone.py")
    desk.write(".gitignore", "*.csv")
    desk.write(".env", "KEY=1")
    desk.start("git", "init", "-q").wait(0)
    run = ("run", "--on", "lab", "--name", "r")
    assert "name it with --input" in desk.cli(*run, "train.py", expect=1)
    assert not (desk.copy / ".env").exists()
    shutil.rmtree(desk.project / "old")
    assert "read 1,2" in desk.cli(*run, "--input", "table.csv", "train.py")
    assert not (desk.copy / "old").exists()
    desk.cli("fetch", "r", "--path", "notes.txt", "--to", "theirs.txt")
    assert (desk.project / "theirs.txt").read_text() == "job"

    desk.write("notes.txt", "second")
    output = desk.cli(*run, "train.py", expect=1)
    assert "notes.txt had changed on the cluster" in output
    assert (desk.copy / "notes.txt.~1~").read_text() == "job"
    assert "read 1,2" not in output


def test_each_run_has_the_files_of_its_own_launch(desk):
    script = """
        import os, sys, time

        while not os.path.exists(sys.argv[1]):
            time.sleep(0.05)
        print("read", [open(name).read() for name in ("scale.txt", "data/a")], os.listdir("logs"))
        open("scale.txt", "w").write("a job's")
    """
    desk.write("train.py", script)
    desk.write("logs/a").unlink()
    run, gate = ("run", "--on", "lab", "--input", "data", "--name"), desk.workdir / "go"
    for name in ("first", "second"):
        desk.write("scale.txt", name)
        desk.write("data/a", name)
        desk.cli(*run, name, "--detach", "train.py", str(gate))
    assert "another experiment" in desk.cli(*run, "first", "train.py", "other", expect=2)
    gate.touch()
    for name in ("first", "second"):
        desk.cli("wait", name)
        assert f"read ['{name}', '{name}'] []" in desk.cli("logs", name)
    assert "read ['second', 'second']" in desk.cli(*run, "second", "--fresh", "train.py", str(gate))
    assert (desk.workdir / "received").stat().st_mode & 0o077 == 0
    shared = desk.workdir.glob("projects/second-*/project/data/a")
    assert [path.stat().st_nlink for path in shared] == [3, 3]
    desk.cli("fetch", "first", "--path", "data/a", "--to", "new/")
    assert (desk.project / "new/a").read_text() == "first"


def test_a_fetch_that_is_cut_short_leaves_nothing_and_goes_on(desk):
    desk.write("train.py", "import os; open('big', 'wb').write(os.urandom(13_000_000))")
    desk.cli("run", "--on", "lab", "--name", "r", "train.py")
    counting = """
        import os, sys
        from runward import runs
        from runward._remote import fetching

        write = fetching._write

        def counted(draft, piece):
            write(draft, piece)
            print("piece", piece.offset, flush=True)
            if sys.argv[1:] and piece.offset:
                os._exit(9)

        fetching._write = counted
        runs.get("r").fetch(path="big")
    """
    desk.write("main.py", counting)
    desk.start(sys.executable, "main.py", "cut").wait(9)
    assert not (desk.project / "big").exists()
    assert desk.python(counting).split()[1::2] == [str(2 << 22), str(3 << 22)]
    assert (desk.project / "big").read_bytes() == (desk.copy / "big").read_bytes()


def test_a_queued_run_is_paused_resumed_and_aborted(desk):
    desk.write("train.py", GATED)
    desk.sandbox.admin("sbatch -N2 --exclusive -J other -o /dev/null --wrap 'sleep 500'")

    def is_left_with(jobs):
        return not desk.on_login_node() and len(desk.queue()) == 1 + jobs

    desk.cli("run", "--on", "lab", "--name", "r", "--detach", "train.py")
    eventually(lambda: is_left_with(2), "a job and its follow-up")
    desk.cli("pause", "r")
    eventually(lambda: is_left_with(0), "the jobs to be given back")
    assert "lab:r  PAUSED" in desk.cli("status", "r")
    desk.cli("resume", "r", "--detach")
    eventually(lambda: is_left_with(2), "new jobs")
    waiting = desk.start(*desk.runward("wait", "r"))
    assert "ABORTED" in desk.cli("abort", "r")
    waiting.wait(130)
    eventually(lambda: is_left_with(0), "nothing to be left")


def test_a_hydra_sweeper_gets_the_results_of_each_batch(desk):
    app = """
        import hydra

        @hydra.main(version_base=None, config_path="conf", config_name="config")
        def main(cfg):
            print("ran", cfg.x)
            return cfg.x * cfg.scale

        main()
    """
    desk.write("app.py", app)
    desk.write("conf/config.yaml", "{x: 0, scale: 2}")
    words = "hydra/launcher=runward hydra.launcher.backend=lab hydra.sweeper.max_batch_size=2"
    output = desk.start(sys.executable, "app.py", "-m", *words.split(), "x=1,2,3").wait(0).output
    [name] = os.listdir(desk.workdir / "runs")
    assert [each["metrics"]["return_value"] for each in desk.export(name)["trials"]] == [2, 4, 6]
    assert output.count("] ran ") == 3


def test_a_map_and_a_run_after_it_are_launched_and_the_values_come_back(desk):
    desk.write("second.py", "print('second ran')")
    output = desk.python("""
        from runward.jobs import Map

        print("got", list(Map(lambda n: {n * n}, range(3), name="map", backend="lab").run()))
    """)
    assert "got [{0}, {1}, {4}]" in output
    assert "second ran" in desk.cli("run", "--on", "lab", "--after", "map", "second.py")
    desk.write("items", "a b")
    desk.cli("map", "--on", "lab", "--name", "echo", "--items", "items", "echo")
    assert desk.cli("logs", "echo", "--task", "a b") == "a b\n"
