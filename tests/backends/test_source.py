"""The snapshot of a project's source: what is frozen, what is linked, and what is refused."""

import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

from runward._core.errors import UsageError
from runward._store import source
from runward._store.folder import Folder
from runward.train._backends import origin_of


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home)
    return home


def write(root, *names, text="VALUE = 'submitted'"):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


class Taken:
    def __init__(self, storage, *paths, snapshot=True):
        self.folder = Folder(storage / "run")
        self.origin, sources = origin_of(list(map(str, paths)), portable=True, snapshot=snapshot)
        for taken in sources:
            taken.save(self.folder)

    def copy_of(self, path):
        return Path(source.as_it_was(str(path), self.origin, self.folder))

    def copies(self, root):
        mirror = self.copy_of(root)
        found = (Path(up, name) for up, _, names in os.walk(mirror) for name in names)
        return sorted(str(path.relative_to(mirror)) for path in found if not path.is_symlink())

    def evaluate(self, *modules, expression="module.VALUE"):
        """In each module, as a worker imports it."""
        path = source.search_path(self.origin, self.folder, [os.path.dirname(os.__file__)])
        code = (
            f"import importlib, pathlib, sys; sys.path[:] = {path}\n"
            f"for module in map(importlib.import_module, {modules}): print({expression})"
        )
        return subprocess.check_output([sys.executable, "-IS", "-c", code], text=True).split()


def test_a_projects_source_is_frozen_and_all_else_is_found_beside_it(home):
    project = home / "project"
    frozen = [
        "configs/experiment/large/one.yaml",
        "pyproject.toml",
        "scripts/train.py",
        "src/company/team/area/tool/lazy.py",
        "src/pkg/__init__.py",
        "tools/added_at_run_time.py",
    ]
    write(project, *frozen, "data/table.csv", "src/pkg/words.txt")
    write(project, "env/pyvenv.cfg", "env/lib/module.py", "conda/conda-meta/x", "conda/module.py")
    write(project, "data/runs/old/journal/000001.jsonl", "data/runs/old/code/module.py")
    write(home, "elsewhere/linked/__init__.py")
    (project / "src/linked").symlink_to(home / "elsewhere/linked")
    (project / "src/pkg/circle").symlink_to(project / "src/pkg")
    (project / "src/dangling.py").symlink_to(home / "nowhere")
    (home / "shortcut").symlink_to(project)

    paths = home / "shortcut/scripts", project / "src"
    taken, live = Taken(project / "data/runs", *paths), Taken(home, *paths, snapshot=False)
    write(project, *frozen, "src/linked/__init__.py", text="VALUE = 'edited'")

    assert taken.copies(project) == sorted([*frozen, "src/linked/__init__.py"])
    modules = "train", "pkg", "linked", "company.team.area.tool.lazy"
    assert taken.evaluate(*modules) == ["submitted"] * 4
    assert live.evaluate(*modules) == ["edited"] * 4
    beside = "[(pathlib.Path(module.__file__).parent / name).exists() for name in {}]"
    names = ["words.txt", "../../data/table.csv"]
    assert taken.evaluate("pkg", expression=f"all({beside.format(names)})") == ["True"]
    assert source.working_directory(taken.origin, taken.folder) == str(home)


def test_an_editable_install_that_is_not_on_the_path_is_frozen_too(home, monkeypatch):
    write(home, "work/main.py", "lib/setup.py", "lib/pkg/__init__.py", "lib/single.py")
    finder = types.ModuleType("__editable___lib_1_0_finder")
    finder.MAPPING = {name: str(home / "lib" / name) for name in ("pkg", "single")}
    monkeypatch.setitem(sys.modules, finder.__name__, finder)
    taken = Taken(home / "runs", home / "work")
    write(home, "lib/pkg/__init__.py", "lib/single.py", text="VALUE = 'edited'")
    assert taken.evaluate("pkg", "single") == ["submitted"] * 2


def test_a_project_without_a_marker_reaches_up_to_the_working_directory(home, monkeypatch):
    write(home, ".git/config", "work/scripts/train.py", "work/data/table.csv", "other/module.py")
    monkeypatch.chdir(home / "work")
    taken = Taken(home / "runs", home / "work/scripts")
    assert (taken.copy_of(home / "work/scripts") / "../data/table.csv").exists()
    assert taken.copies(home) == ["work/scripts/train.py"]


def test_a_script_in_the_home_folder_takes_no_other_project_along(home):
    write(home, "train.py", "helpers/module.py", "other/.git/config", "other/module.py")
    assert Taken(home / "runs", home).copies(home) == ["helpers/module.py", "train.py"]


def test_pythons_own_folders_are_no_project(home, monkeypatch):
    write(home, "usr/lib64/python3/os.py", "usr/lib/python3/os.py", "x/site-packages/module.py")
    monkeypatch.setattr(sys, "base_prefix", str(home / "usr"))
    monkeypatch.setattr(sys, "platlibdir", "lib64")
    entries = ["usr/lib64/python3", "usr/lib/python3", "x/site-packages", "missing", ""]
    assert source.project_paths(entries) == [str(home)]


def test_data_is_not_looked_through_and_too_much_source_is_refused(home, monkeypatch):
    project, looked, scandir = home / "project", [], os.scandir
    write(project, "train.py", *(f"images/class_{n}/label.yaml" for n in range(source.PATIENCE)))
    write(project, *(f"flat/{n}.yaml" for n in range(source.GLANCE)))
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: looked.append(path.name) or scandir(path))
        source.Source([str(project)], [])
    assert sorted(looked) == ["flat", "images", "project"]
    assert Taken(home / "runs", project).copies(project) == ["train.py"]

    write(project, "generated/table.py")
    os.truncate(project / "generated/table.py", source.MAX_BYTES + 1)
    with pytest.raises(UsageError, match=r"over 100 MiB.*project/generated.*snapshot=False"):
        Taken(home / "refused", project)
    assert not (home / "refused").exists()

    monkeypatch.setattr(source, "MAX_FILES", 1000)
    write(project, "flat/script.py")
    with pytest.raises(UsageError, match=r"most in .*project/flat"):
        Taken(home / "refused", project / "flat")
