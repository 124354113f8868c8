"""`rm`, `gc` and `Run.delete()` for runs that live on a host."""

import json
import os
import shutil
import textwrap

from runward._protocol.remote import Clean
from runward._server.cleaning import Cleaner
from runward._store.journal.segments import last_holder
from support import eventually

SAVES = """
    import os, pathlib, sys, tempfile, time
    import model
    from runward import train

    for step in range(3):
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "weights").write_text("x" * 100_000)
            train.report({"step": step}, train.Checkpoint(folder))
    for name in sys.argv[2:]:
        pathlib.Path(name).write_text("the job's")
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.05)
"""
KILLS_THE_SERVER = """
    import os, sys

    def kill(event, arguments):
        if event == "os.remove" and str(arguments[0]).endswith({!r}):
            os.kill(os.getpid(), 9)

    sys.addaudithook(kill)
"""


def launch(desk, name, gate="/", *written, options=()):
    desk.write("saves.py", SAVES)
    desk.write("model.py")
    desk.write("notes.txt", "sent")
    desk.cli("run", "--on", "lab", "--name", name, *options, "saves.py", gate, *written)


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def steps(desk, name):
    export = json.loads(desk.cli("status", name, "--json"))
    return [each["metrics"]["step"] for each in export["checkpoints"]]


def test_a_run_on_a_host_is_cleaned_there_once_it_has_ended(desk):
    gate = desk.workdir / "go"
    launch(desk, "a", gate, "result.txt", "notes.txt", options=["--detach"])
    assert "runward abort lab:a" in desk.cli("rm", "a", "--yes", expect=2)
    gate.touch()
    desk.until_ended("a")
    eventually(lambda: not desk.queue() and not desk.on_login_node(), "the run's jobs to end")
    assert steps(desk, "a") == [0, 1, 2]

    before = files_in(desk.workdir / "runs"), files_in(desk.workdir / "projects")
    told = desk.cli("gc", "a", "--keep", "last", expect=2)
    assert ("lab:a  FINISHED  2 checkpoints  195 KiB" in told, "give --yes" in told) == (True, True)
    assert "lab:a is on a host" in desk.cli("rm", "*", "--yes")
    assert "nothing to delete" in desk.cli("rm", "lab:*", "--older-than", "1h", "--yes")
    with desk.sshd.stopped():
        assert "can't reach lab" in desk.cli("rm", "lab:a", "--yes", expect=1)
    assert (files_in(desk.workdir / "runs"), files_in(desk.workdir / "projects")) == before

    desk.cli("gc", "a", "--keep", "last", "--yes")
    with desk.sshd.stopped():
        told = desk.cli("status", "a", "--json")
    assert len(json.loads(told[told.index("{") :])["checkpoints"]) == 1
    assert len(desk.export("a")["checkpoints"]) == 1

    desk.cli("logs", "a")
    mine = ["old/logs/rank-0.log", "plot.png", "results/table.csv"]
    made = f"mkdir -p old/logs results && touch {' '.join(mine)}"
    desk.sandbox.admin(f"cd {desk.storage}/lab:a && {made}")
    desk.sandbox.admin(f"mkdir -p {desk.copy}/clone/.git/refs")
    copy, told = desk.copy, desk.cli("rm", "lab:a", "--yes")
    assert "the run, with 1 checkpoint " in told
    assert f"are left in cluster:{copy.parent}" in told
    assert not os.listdir(desk.workdir / "runs")
    assert files_in(copy.parent) == ["project/notes.txt", "project/result.txt"]
    assert files_in(desk.storage) == [f"lab:a.left-1/{name}" for name in mine]
    assert (copy / "clone/.git/refs").is_dir()


def test_a_copy_goes_only_when_no_run_uses_it(desk):
    desk.configure(scheduler="direct")
    launch(desk, "gone", options=["--detach"])
    launch(desk, "kept")
    (mine := desk.storage / "lab:kept/plot.png").touch()
    launch(desk, "kept", options=["--fresh"])
    mine.unlink()
    eventually(lambda: not desk.on_login_node())
    runs, projects = desk.workdir / "runs", desk.workdir / "projects"
    shutil.rmtree(runs / "gone")
    [gone] = projects.glob("gone-*")
    for name in ("launching-1", "others-1"):
        desk.sandbox.admin(f"cp -a {gone} {projects / name}")
    (projects / "launching-1/run.txt").unlink()
    (projects / "others-1/run.txt").write_text("/another/storage/others")

    def copies():
        return sorted(path.name.partition("-")[0] for path in projects.glob("[!.]*"))

    assert "the project files of 1 deleted run" in desk.cli("gc", "lab:*", "--keep", "last", "-y")
    assert copies() == ["kept", "kept", "launching", "others"]
    assert [len(desk.export(name)["checkpoints"]) for name in ("kept", "kept.1")] == [1, 1]
    desk.python("from runward import runs; runs.get('lab:kept.1').delete()")
    assert (copies(), steps(desk, "kept")) == (["kept", "launching", "others"], [2])

    desk.cli("run", "--name", "kept", "--no-python", "true")
    assert "or lab:kept: say which" in desk.cli("rm", "kept", "--yes", expect=2)
    assert "the run has gone from its host" in desk.cli("rm", "lab:*", "--yes")
    assert (copies(), os.listdir(runs)) == (["launching", "others"], [])
    assert [path.name for path in desk.storage.glob("[!.]*")] == ["kept"]


def test_rm_that_is_killed_on_the_host_leaves_a_true_status_and_can_be_given_again(desk):
    (hooks := desk.workdir / "hooks").mkdir()
    desk.configure(scheduler="direct", setup=[f"export PYTHONPATH={hooks}:$PYTHONPATH"])
    launch(desk, "a")
    eventually(lambda: not desk.on_login_node())
    hook = hooks / "sitecustomize.py"
    hook.write_text(textwrap.dedent(KILLS_THE_SERVER.format("/project/notes.txt")))
    assert "give the command again" in desk.cli("rm", "a", "--yes", expect=1)
    assert (desk.export("a")["status"], steps(desk, "a")) == ("FINISHED", [])
    hook.write_text(textwrap.dedent(KILLS_THE_SERVER.format("000001.jsonl")))
    assert "give the command again" in desk.cli("rm", "a", "--yes", expect=1)
    hook.unlink()
    assert "are left" not in desk.cli("rm", "a", "--yes")
    folders = (desk.workdir / "runs", desk.workdir / "projects", desk.storage)
    assert not [path for folder in folders for path in folder.iterdir() if path.name != ".lock"]


def test_a_folder_of_the_user_s_own_among_the_copies_is_not_taken_for_one(lab, monkeypatch):
    (project := lab.path / "projects/mine").mkdir(parents=True)
    (project / ".git/refs").mkdir(parents=True)
    monkeypatch.chdir(project)
    lab.cli("run", "--name", "a", "--no-python", "true")
    holder = last_holder(lab.storage / "a/journal").token
    assert Cleaner(lab.path).answer(Clean("a", holder, None, is_confirmed=True)) == []
    assert (project / ".git/refs").is_dir()
