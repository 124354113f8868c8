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
        "id_rsa",
        "conf/wandb_api_key.txt",
        "secrets/hf",
        "wandb/run",
        "a/__pycache__/b",
    )
    sent = ("train.py", "conf/é b.yaml", "src/pkg/a.py", "checkpoints/saving.py", ".gitignore")
    sent += ("images/password_1.png", "secretary.txt", "special_token.txt", "pkg/secrets.py")
    assert set(make(dict.fromkeys((*left, *sent), 1)).files) == set(sent)


def test_a_dataset_is_never_sent_in_part(make):
    data = {"data/a/small": 1, "data/b/large": 101, "text/1.bin": 1, "text/2.bin": 101}
    files = data | {"many/1": 60, "many/2": 60, "text/prepare.py": 1}
    found = make(files)
    assert set(found.files) == {"text/prepare.py"}
    assert found.data == ["data", "many", "text/1.bin", "text/2.bin"]
    assert set(make({}, ["data"]).files) == {"text/prepare.py", "data/a/small", "data/b/large"}


def test_a_dataset_with_linked_folders_goes_whole_or_not_at_all(make, tmp_path):
    make({"data/cats/1": 1, ".store/dogs/1": 1})
    (tmp_path / "data/dogs").symlink_to("../.store/dogs")
    (tmp_path / "data/cats/all").symlink_to("..")
    assert (make({}).files, make({}).data) == (set(), ["data"])
    assert make({}, ["data"]).files == {"data/cats/1", "data/dogs/1"}


def test_a_large_file_keeps_no_config_back(make):
    found = make({"train.json": 101, "config.json": 1, "core": 101, "Makefile": 1})
    assert found.files == {"config.json", "Makefile"}


def test_a_project_that_the_repository_around_it_ignores_is_sent(make, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    make({".gitignore": "scratch/", "scratch/a.py": 1})
    assert project.Project(str(tmp_path / "scratch"), []).files == {"a.py"}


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
    moved = Relocation({"/me/p": "/there/q", "ssh://lab/": "/"})
    assert moved.text("--from=ssh://lab/runs/a") == "--from=/runs/a"
    callback = pickle.loads(moved.pickled(dumps(dumps("sqlite:////me/p/runs.db"))))
    assert pickle.loads(callback) == "sqlite:////there/q/runs.db"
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
