"""The snapshot of a project's source: what is copied, and what workers get on a cluster."""

import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

from runward import backends, train
from runward._model.errors import UsageError
from runward._store.code import selection, source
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
    def __init__(self, storage, *paths, **options):
        self.folder = Folder(storage / "run")
        options = {"portable": True, "snapshot": True} | options
        self.origin, sources = origin_of(list(map(str, paths)), **options)
        for taken in sources:
            self.folder.code.mkdir(parents=True, exist_ok=True)
            taken.save(self.folder)
        write(self.folder.journal, "000001.jsonl")
        self.mirror = source.mirror_of(self.origin, self.folder)

    def copies(self, root):
        mirror = Path(f"{self.mirror}{root}")
        return sorted(str(path.relative_to(mirror)) for path in mirror.rglob("*") if path.is_file())

    def evaluate(self, *modules, expression="module.VALUE"):
        """In each module, as a worker imports it."""
        path = source.search_path(self.origin, self.folder, [os.path.dirname(os.__file__)])
        code = (
            "import importlib, pathlib, sys\n"
            "from runward._store.code.frozen import children, copies\n"
            f"if found := copies.load('{self.mirror}', 'attempt'): children.serve(found)\n"
            f"sys.path[:] = {path}\n"
            f"for module in map(importlib.import_module, {modules}): print({expression})"
        )
        done = subprocess.run([sys.executable, "-Pc", code], text=True, capture_output=True)
        return done.stdout.split() if done.returncode == 0 else done.stderr


def test_a_projects_source_is_frozen_and_all_else_is_found_beside_it(home):
    project = home / "project"
    frozen = [
        "configs/experiment/large/one.yaml",
        "my-settings/small.json",
        "pyproject.toml",
        "scripts/train.py",
        "src/company/team/area/tool/lazy.py",
        "src/pkg/__init__.py",
        "tools/added_at_run_time.py",
    ]
    write(project, *frozen, "data/table.csv", "src/pkg/words.txt")
    write(project, "data/train.json", "results.json", "secrets.yaml", "outputs/old/config.yaml")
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
    write(home, ".git/config", "work/scripts/train.py", "work/lib/tool.py", "other/module.py")
    monkeypatch.chdir(home / "work")
    taken = Taken(home / "runs", home / "work/scripts")
    assert taken.copies(home) == ["work/lib/tool.py", "work/scripts/train.py"]


def test_a_script_in_the_home_folder_takes_no_other_project_along(home):
    write(home, "train.py", "helpers/module.py", "other/.git/config", "other/module.py")
    assert Taken(home / "runs", home).copies(home) == ["helpers/module.py", "train.py"]


def test_pythons_own_folders_are_no_project(home, monkeypatch):
    write(home, "usr/lib64/python3/os.py", "usr/lib/python3/os.py", "x/site-packages/module.py")
    monkeypatch.setattr(sys, "base_prefix", str(home / "usr"))
    monkeypatch.setattr(sys, "platlibdir", "lib64")
    entries = ["usr/lib64/python3", "usr/lib/python3", "x/site-packages", "missing", ""]
    assert selection.project_paths(entries) == [str(home)]


def test_data_is_not_looked_through_and_too_much_source_is_refused(home, monkeypatch):
    project, looked, scandir = home / "project", [], os.scandir
    write(
        project,
        "train.py",
        *(f"images/class_{n}/label.yaml" for n in range(selection.MAX_BARE_FOLDERS)),
    )
    write(project, *(f"flat/{n}.yaml" for n in range(selection.ENTRIES_TO_SAMPLE)))
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: looked.append(Path(path)) or scandir(path))
        origin_of([str(project)], portable=True, snapshot=True)
    assert sorted(path.name for path in looked if path.exists()) == ["flat", "images", "project"]
    assert Taken(home / "runs", project).copies(project) == ["train.py"]

    write(project, "generated/table.py")
    os.truncate(project / "generated/table.py", selection.WHOLE.size + 1)
    with pytest.raises(UsageError, match=r"over 100 MiB.*project/generated.*snapshot=False"):
        Taken(home / "refused", project)
    assert not (home / "refused").exists()

    monkeypatch.setattr(selection, "WHOLE", selection.WHOLE._replace(files=1000))
    write(project, "flat/script.py")
    with pytest.raises(UsageError, match=r"most in .*project/flat"):
        Taken(home / "refused", project / "flat")


def test_a_huge_local_folder_gives_what_is_needed_and_a_bounded_rest(home, monkeypatch):
    write(home, *(f"{name}/m{n}.py" for name in ("aaa", "zzz") for n in range(600)))
    write(home, *(f"samples/{n}.json" for n in range(selection.MAX_JSON + 1)), "aaa/table.py")
    os.truncate(home / "aaa/table.py", selection.WHOLE.size + 1)
    write(home, "train.py", text="def later():\n    import zoo.deep\n    open('zone/x.yaml')")
    write(home, "zoo/deep.py", "zone/x.yaml")
    taken = Taken(home / "runs", home, portable=False, arguments=["train.py"])
    copies = taken.copies(home)
    assert {"train.py", "zoo/deep.py", "zone/x.yaml"} <= set(copies)
    assert len(copies) == 3 + selection.NEARBY.files

    assert taken.evaluate("zzz.m1") == ["submitted"]
    write(home, "zzz/m1.py", "zzz/m2.py", text="VALUE = 'edited'")
    assert taken.evaluate("zzz.m1") == ["submitted"]
    assert f"{home}/zzz/m2.py has changed since the run was started" in taken.evaluate("zzz.m2")


def test_a_node_without_the_project_runs_inside_the_snapshot_which_is_then_kept(home):
    write(home, "project/model.py")
    taken = Taken(home / "runs", home / "project")
    assert taken.evaluate("model", expression="module.__file__") == [f"{home}/project/model.py"]
    assert source.holds_only_copies(Path(taken.mirror))
    shutil.rmtree(home / "project")
    assert taken.evaluate("model") == ["submitted"]
    assert not source.holds_only_copies(Path(taken.mirror))


def test_a_snapshot_of_format_1_is_run_from_and_kept(home):
    write(home, "project/model.py", "project/words.txt")
    taken = Taken(home / "runs", home / "project")
    Path(taken.mirror, "index.json").unlink()
    Path(f"{taken.mirror}{home}/project/words.txt").symlink_to(home / "project/words.txt")
    write(Path(f"{taken.mirror}{home}"), "project/written-by-a-worker")
    write(home, "project/model.py", text="VALUE = 'edited'")
    assert taken.evaluate("model") == ["submitted"]
    beside = "len(list(pathlib.Path(module.__file__).parent.iterdir()))"
    assert int(taken.evaluate("model", expression=beside)[0]) >= 3
    assert not source.holds_only_copies(Path(taken.mirror))


def test_a_copy_that_a_power_cut_emptied_is_not_run(home):
    write(home, "project/model.py")
    taken = Taken(home / "runs", home / "project")
    os.truncate(f"{taken.mirror}{home}/project/model.py", 0)
    assert f"copy of {home}/project/model.py is damaged" in taken.evaluate("model")


def test_on_every_backend_edits_change_nothing_and_files_land_beside_the_code(site):
    site.write("lazy.py", "VERSION = 1")
    site.write("cfg.yaml", "lr: 1")
    program = """
        from pathlib import Path

        def loop():
            pass_gate("go")
            import lazy

            here = Path(lazy.__file__).parent
            if rank() == 0:
                seen = [lazy.VERSION, open("cfg.yaml").read(), (here / "cfg.yaml").read_text()]
                note(here / "seen", json.dumps(seen))

        trainer(loop, allow_changes=["cfg.yaml"]).fit()
        """
    first = site.launch(program)
    site.at_gate("go", 2)
    site.write("lazy.py", "VERSION = 22")
    site.write("cfg.yaml", "lr: 22")
    site.open_gate("go")
    first.wait(0)
    site.launch(program).wait(0)
    assert site.notes("seen") == [[1, "lr: 1", "lr: 1"], [22, "lr: 22", "lr: 22"]]


def test_a_set_up_line_cannot_put_another_runward_in_place_of_this_one(lab, home):
    write(home, "other/runward/__init__.py", text="raise ImportError('another version')")
    cluster = backends.Cluster("direct", setup=f"export PYTHONPATH={home}/other")
    trainer = train.DataParallelTrainer(lambda: 42, run_config=train.RunConfig(backend=cluster))
    assert trainer.fit().return_value == 42
