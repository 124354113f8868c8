"""What is sent to a cluster, how its paths change, and what may come back."""

import pickle
import re
import subprocess
import tomllib
from pathlib import Path

import pytest

from runward._model.errors import RunwardError, UsageError
from runward._remote import library, project
from runward._remote.mirroring import is_mirrored
from runward._remote.pieces import inside
from runward._remote.relocation import Relocation
from runward._store.code.pickling import dumps


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.setattr(project, "LARGE_BYTES", 100)

    def make(files, inputs=()):
        for name, size in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(size if isinstance(size, str) else "x" * size)
        return project.Project(str(tmp_path), [str(tmp_path / each) for each in inputs])

    return make


def test_environments_secrets_and_outputs_stay_behind(make):
    left = (
        "venv/pyvenv.cfg",
        "venv/bin/a.py",
        ".cache/a",
        ".env",
        "key.pem",
        "wandb/run",
        "a/__pycache__/b",
    )
    sent = ("train.py", "conf/é b.yaml", "src/pkg/a.py", "checkpoints/saving.py", ".gitignore")
    assert set(make(dict.fromkeys((*left, *sent), 1)).files) == set(sent)


def test_a_dataset_is_never_sent_in_part(make):
    data = {"data/a/small": 1, "data/b/large": 101, "text/1.bin": 1, "text/2.bin": 101}
    files = data | {"many/1": 60, "many/2": 60, "text/prepare.py": 1}
    found = make(files)
    assert set(found.files) == {"text/prepare.py"}
    assert sorted(found.large) == ["data", "many", "text/1.bin", "text/2.bin"]
    assert set(make({}, ["data"]).files) == {"text/prepare.py", "data/a/small", "data/b/large"}


def test_each_repository_ignores_its_own(make, tmp_path):
    for folder in (tmp_path, tmp_path / "vendor"):
        subprocess.run(["git", "init", "-q", folder], check=True)
    files = {".gitignore": "*.log\r\nbuild/", "vendor/.gitignore": "gen.py", "vendor/gen.py": 1}
    found = make(files | {"a.log": 1, "build/a.py": 1, "vendor/a.py": 1})
    assert set(found.files) == {".gitignore", "vendor/.gitignore", "vendor/a.py"}


def test_a_home_folder_is_no_project(make, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(UsageError, match="a folder of its own"):
        make({"train.py": 1})


def test_only_paths_in_the_project_are_moved():
    moved = Relocation({"/me/p": "/there/q"})
    same = ["/me/p2/a", "/other/me/p/a", "/me/p.old", "me/p"]
    before = [
        "/me/p",
        "--cfg=/me/p/a,/me/p/b",
        "file:///me/p/conf",
        Path("/me/p/a"),
        b"/me/p" * 20_000,
    ]
    after = [
        "/there/q",
        "--cfg=/there/q/a,/there/q/b",
        "file:///there/q/conf",
        Path("/there/q/a"),
        before[-1],
    ]
    assert pickle.loads(moved.pickled(dumps([*same, *before]))) == [*same, *after]


@pytest.mark.parametrize("name", ["../a", "/etc/a", "a/../../b", "a//b", "", "a\0"])
def test_no_name_that_comes_back_leads_out_of_its_folder(tmp_path, name):
    with pytest.raises(RunwardError, match="refused"):
        inside(tmp_path, name)


@pytest.mark.parametrize(
    "name", ["mirror.json", "code/a.pickle", "returned-1-a.pickle", "settled.json"]
)
def test_a_mirror_takes_no_settings_and_no_pickles(name):
    assert not is_mirrored(name)


def test_the_packages_that_doctor_installs_are_the_projects():
    text = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert list(library.REQUIREMENTS) == tomllib.loads(text)["project"]["dependencies"]
    assert all(re.match(r"\w+>=", each) for each in library.REQUIREMENTS)
