import os
import shutil
import signal
import subprocess
import sys
from itertools import groupby

import pytest

from runward._model.errors import JournalError
from runward._present.catalog import Catalog
from runward._present.export.lines import subject
from runward._present.export.watcher import Watcher
from runward._store.folder import Folder
from support import PATIENCE_S, eventually
from tests.export.kit import exported, journal, parse

WAITING = """
import os, time
from runward import train

def loop():
    train.report({"step": 1})
    while not os.path.exists("go"):
        time.sleep(0.01)

train.DataParallelTrainer(loop, run_config=train.RunConfig(name="live")).fit()
"""


def statuses(lines, name):
    return [status for status, _ in groupby(x["status"] for x in lines if x.get("name") == name)]


def latest(lines):
    return {subject(line): line for line in lines}


def reported(lines):
    return any(line.get("metrics") == {"step": 1} for line in lines)


def test_following_a_run_ends_with_its_ending(lab):
    lab.start_python(WAITING)
    eventually(journal(lab.storage, "live").exists)
    watcher = lab.start_cli("export", "--follow", "live")
    eventually(lambda: reported(parse(watcher.output)))
    (lab.path / "go").touch()
    lines = parse(watcher.wait(0).output)
    assert statuses(lines, "live")[-2:] == ["RUNNING", "FINISHED"]
    assert lines[-1]["exit_code"]["status"] == 0
    assert latest(lines) == latest(exported("live"))


def test_following_storage_tells_of_new_runs_and_of_a_controller_that_dies(lab, storage):
    watcher, catalog = lab.start_cli("export", "--follow"), Catalog(storage)
    watcher.wait_for('"sweep/trial_00002"')
    controller = lab.start_python(WAITING)
    watcher.wait_for('{"step": 1}')
    assert catalog.listings()[-1].last.metrics == {"step": 1}
    controller.process.kill()
    watcher.wait_for("UNATTENDED")
    assert catalog.listings()[-1].status == "UNATTENDED"
    os.kill(watcher.pid, signal.SIGINT)
    lines = parse(watcher.wait(130).output)
    assert statuses(lines, "live") == ["INITIALIZING", "SCHEDULING", "RUNNING", "UNATTENDED"]
    assert len([line for line in lines if line.get("name") == "job"]) == 1


def test_following_stops_when_its_reader_is_gone_though_nothing_changes(storage):
    count, argv = len(exported()), [sys.executable, "-m", "runward", "export", "--follow"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        lines = parse("".join(child.stdout.readline() for _ in range(count)))
        child.stdout.close()
        child.wait(PATIENCE_S)
        assert "Error" not in child.stderr.read()
    assert lines == exported()


def test_a_status_that_came_and_went_between_two_looks_is_told(storage):
    file, watcher = journal(storage, "restarted"), Watcher(Folder(storage / "restarted"))
    whole = file.read_text()
    file.write_text(whole[: whole.index("AttemptFailed")])
    list(watcher.look())
    file.write_text(whole)
    expected = ["RESTARTING", "SCHEDULING", "RUNNING", "FINISHED"]
    assert statuses(watcher.look(), "restarted") == expected
    assert list(watcher.look()) == []


@pytest.mark.parametrize("name", ["restarted", "=hostile", "sweep", "map", "job"])
def test_the_last_lines_of_a_replay_are_the_export(storage, name):
    lines = list(Watcher(Folder(storage / name), from_birth=True).look())
    assert latest(lines) == latest(exported(name))
    assert statuses(lines, name)[0] == "INITIALIZING"
    assert lines[-1] == exported(name)[0]
    assert ("RUNNING", "waiting to start") not in [
        (x.get("status"), x.get("detail")) for x in lines
    ]


def test_a_run_that_is_replaced_is_followed_afresh(storage):
    watcher = Watcher(Folder(storage / "job"))
    list(watcher.look())
    shutil.rmtree(storage / "job")
    (storage / "restarted").rename(storage / "job")
    assert latest(watcher.look()) == latest(exported("job"))


def test_damage_is_told_once(storage):
    watcher = Watcher(Folder(storage / "job"))
    list(watcher.look())
    with journal(storage, "job").open("a") as file:
        file.write("nonsense\n")
    with pytest.raises(JournalError, match="is damaged"):
        list(watcher.look())
    assert list(watcher.look()) == []
