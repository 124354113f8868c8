"""Runs that wait for others, on this machine."""

import os
import signal
import time
from pathlib import Path

import pytest

from runward import runs, train
from runward._model.errors import UsageError
from runward._store.folder import Folder
from runward._store.journal.segments import holders
from runward.jobs import Job, Map, MapFailedError
from support import eventually

pytestmark = pytest.mark.usefixtures("lab")


def gated(item):
    while not Path("go").exists():
        time.sleep(0.01)
    assert not Path("broken").exists()
    Path(f"made-{item}").write_text(str(item))


def gathers(name="gather", after="first"):
    command = ["sh", "-c", "cat made-* >>gathered"]
    return Job(command, backend="local", name=name, after=[after])


def until(name, status, detail):
    def reached():
        export = runs.get(name).export()
        return export["status"] == status and detail in export["detail"] and export

    return eventually(reached, f"{name} to be {status}")


def test_every_kind_of_run_waits_pauses_at_a_failure_and_goes_on_after_its_resume(lab):
    Path("broken").touch()
    first = Map(gated, [1], name="first").start()
    gathers().start()
    Map(Path.read_text, [Path("made-1")], name="map", after=first).start()
    config = train.RunConfig("train", after=["first", "map"])
    train.DataParallelTrainer(lambda: Path("made-1").read_text(), run_config=config).start()
    sweep = "sweep --name sweep --detach --after first --metric x --mode min --param n=1 --"
    lab.cli(*sweep.split(), "sh", "-c", "echo x=$(cat made-{n})")
    waiting = ["gather", "map", "train", "sweep"]
    assert not any(until(name, "SCHEDULING", "first")["attempts"] for name in waiting)

    Path("go").touch()
    for name in waiting:
        until(name, "PAUSED", "ERRORED")
    Path("broken").unlink()
    lab.cli("resume", "first")
    for name in waiting:
        until(name, "FINISHED", "")
    assert Path("gathered").read_text() == "1"
    assert (runs.get("map").values()[0], runs.get("train").result().return_value) == ("1", "1")


def test_a_waiting_run_can_be_aborted_and_has_then_run_nothing():
    first = Map(gated, [1], name="first").start()
    run = gathers().start()
    run.abort()
    assert not until("gather", "ABORTED", "")["attempts"]
    first.abort()


def test_an_unknown_name_and_a_circle_are_refused(lab):
    lab.write("", "empty.py")
    assert "nosuch" in lab.cli("run", "--after", "nosuch", "empty.py", expect=2).output
    Map(str, [1], name="a").run()
    Map(str, [1], name="b", after="a").run()
    with pytest.raises(UsageError, match="a after b after a"):
        Map(str, [1], name="a", after="b").run()


def test_a_driver_that_is_run_again_gets_stored_results_unless_they_are_out_of_date():
    def drive(items, **settings):
        Map(gated, items, name="first", **settings).run()
        gathers().run()

    def counts():
        return Map(
            lambda glob: len([*Path().glob(glob)]), ["made-*"], name="n", after="first"
        ).run()

    Path("go").touch()
    for _ in range(2):
        drive([1, 2])
        assert (Path("gathered").read_text(), counts()[0]) == ("12", 2)
    for items in [1], [1, 2, 3]:
        with pytest.raises(UsageError, match="first has worked again"):
            drive(items)
    with pytest.raises(UsageError, match="first has worked again"):
        counts()
    with pytest.raises(UsageError, match="differs from this one"):
        Job(["true"], backend="local", name="gather").run()


def test_a_map_keeps_no_stale_values_with_other_items_or_at_a_resume(lab):
    def write(*items):
        Map(lambda item: Path(item[0]).write_text(item[1]), items, name="first").run()

    def read(*items, **settings):
        read = Map(
            lambda item: Path(item).read_text(), items, name="read", after="first", **settings
        )
        return list(read.run())

    write(("a", "old"))
    assert read("a") == ["old"]
    write(("a", "new"), ("b", "new"))
    with pytest.raises(UsageError, match="first has worked again"):
        read("a", "b")
    assert read("a", "b", allow_changes=["after"]) == read("a", "b") == ["old", "new"]

    with pytest.raises(MapFailedError):
        read("a", "c", fresh=True)
    lab.cli("resume", "read", expect=1)
    write(("a", "newer"), ("c", "newer"))
    assert "first has worked again" in lab.cli("resume", "read", expect=2).output


def test_a_stored_result_is_not_given_for_another_number_of_tasks():
    Job(["true"], backend="local", name="job").run()
    with pytest.raises(UsageError, match="number of nodes or tasks"):
        Job(["true"], backend="local", name="job", tasks=2).run()


def test_a_killed_run_waits_if_it_is_told_to_and_follows_a_run_that_is_started_anew(lab):
    def kill(name):
        until(name, "RUNNING", "")
        os.kill(next(holders(Folder(Path(runs.get(name).path)).journal)).pid, signal.SIGKILL)
        until(name, "UNATTENDED", "")

    for name in ("first", "second"):
        Map(gated, [1], name=name).start()
        kill(name)
    second = Map(gated, [1], name="second", after="first").start()
    until("second", "SCHEDULING", "first (UNATTENDED)")
    Path("go").touch()
    Map(str, [], name="first", fresh=True).run()
    assert second.wait(40) == "FINISHED"
