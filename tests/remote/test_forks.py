"""Runs on a host that start from a checkpoint, and runs here that start from one there."""

from support import eventually

SAVES = """
    import os, pathlib, sys, tempfile, time
    from runward import train

    for step in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "step").write_text(step)
            train.report({}, train.Checkpoint(folder))
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.05)
"""
SHOWS = """
    import pathlib
    from runward import train

    root = pathlib.Path(train.get_checkpoint().path)
    paths = sorted(root.rglob("*"))
    print("given", {str(x.relative_to(root)): x.is_dir() or x.read_text() for x in paths})
"""


def test_a_chain_on_a_host_needs_no_laptop_and_its_source_serves_here_too(desk):
    desk.write("saves.py", SAVES)
    desk.write("shows.py", SHOWS)
    gate, launch = desk.workdir / "go", ("run", "--on", "lab", "--name")
    desk.cli(*launch, "a", "--detach", "saves.py", gate, "1", "2")
    eventually(lambda: desk.export("a").get("checkpoints"))
    desk.cli(*launch, "b", "--detach", "--after", "a", "--start-from", "a", "shows.py")
    desk.cli(*launch, "now", "--detach", "--start-from", "lab:a", "shows.py")
    eventually(lambda: not desk.on_login_node(), "the login node to be left")
    gate.touch()
    for name, step in {"b": 2, "now": 1}.items():
        assert desk.until_ended(name)["status"] == "FINISHED"
        assert f"given {{'step': '{step}'}}" in desk.cli("logs", name)
    assert not list(desk.storage.rglob("step"))

    for number, source in enumerate(["lab:a", f"ssh://lab{desk.export('b')['started_from']}"]):
        told = desk.cli("run", "--name", f"here-{number}", "--start-from", source, "shows.py")
        assert "given {'step': '2'}" in told
    with desk.sshd.stopped():
        told = desk.cli("run", "--name", "cut", "--start-from", "a", "shows.py", expect=1)
    assert "can't reach lab" in told
    assert not (desk.storage / "cut").exists()


def test_what_is_on_the_laptop_is_sent_and_a_url_is_read_on_the_host(desk):
    desk.configure(scheduler="direct")
    desk.write("saves.py", SAVES)
    desk.write("shows.py", SHOWS)
    desk.write(".mine/deep/empty file")
    (desk.project / ".mine/nothing").mkdir()
    (desk.project / ".mine/link").symlink_to("deep")
    (bucket := desk.workdir / "bucket").mkdir()
    (bucket / "step").write_text("8")
    desk.cli("run", "--name", "a", "saves.py", "/", "7")

    def fork(name, source, expect=0):
        options = ("--on", "lab", "--name", name, "--start-from", source)
        return desk.cli("run", *options, "shows.py", expect=expect)

    assert "given {'step': '7'}" in fork("of-run", "a")
    assert "given {'step': '8'}" in fork("of-url", f"local://{bucket}")
    files = {"deep": True, "deep/empty file": "", "link": True, "link/empty file": ""}
    assert f"given {files | {'nothing': True}}" in fork("a", "./.mine")
    assert "could be lab:a or" in fork("unsure", "a", expect=2)
    assert "can't copy /nosuch to start from" in fork("lost", "ssh://lab/nosuch", expect=1)
    assert not (desk.workdir / "runs/lost").exists()

    desk.cli("rm", "~/runward_results/a", "--yes")
    assert "given {'step': '7'}" in fork("of-run", "a")
