"""What a relaunch does to a run's copy of its project."""

import os

import pytest

from runward._protocol.remote import Sent
from runward._server.copies import ProjectCopy
from runward._server.received import Received


@pytest.fixture
def update(tmp_path_factory, tmp_path):
    received = Received(tmp_path / "received")

    def update(files, error=None):
        scratch, wanted = tmp_path_factory.mktemp("scratch"), {}
        for name, text in files.items():
            (scratch / "upload").write_text(text)
            received.keep(scratch / "upload", digest := f"{text}-{len(text)}")
            wanted[f"project/{name}"] = Sent(digest, False, False)
        with ProjectCopy(tmp_path / "run", received, scratch).updated(wanted, ()) as notes:
            if error:
                raise error
        return notes

    return update


@pytest.fixture
def copy(tmp_path):
    return tmp_path / "run/project"


def contents(folder):
    return {str(x.relative_to(folder)): x.read_text() for x in folder.rglob("*") if x.is_file()}


def test_a_launch_that_is_refused_changes_nothing(update, copy):
    with pytest.raises(KeyError):
        update({"a": "0"}, KeyError())
    assert not copy.parent.exists()
    update({"a": "1", "b/c": "2", "d.py": "3"})
    (copy / "d.py").write_text("edited")
    with pytest.raises(KeyError):
        update({"a": "4", "e": "5"}, KeyError())
    assert contents(copy) == {"a": "1", "b/c": "2", "d.py": "edited"}
    assert update({"a": "6", "d.py": "edited"}) == []
    assert sorted(os.listdir(copy)) == ["a", "d.py"]


def test_an_output_that_was_fetched_and_sent_back_stays_the_runs(update, copy):
    update({"a.py": "1"})
    (copy / "results.csv").write_text("precious")
    for files in ({"results.csv": "precious"}, {"results.csv": "precious"}, {}):
        assert update(files) == []
    assert contents(copy) == {"results.csv": "precious"}


def test_code_and_configs_that_were_changed_there_are_set_aside(update, copy):
    files = {"params.json": "1", "log.csv": "2"}
    update(files | {"gone.py": "3"})
    for name in (*files, "gone.py"):
        (copy / name).write_text("there")
    assert len(update(files)) == 2
    aside = {"params.json.~1~": "there", "gone.py.~1~": "there"}
    assert contents(copy) == {"params.json": "1", "log.csv": "there", **aside}
