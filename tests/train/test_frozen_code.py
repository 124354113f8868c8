"""One run has one version of the code, on this machine too."""

import os
import shutil
from pathlib import Path

import pytest

from support import eventually

GATE = """
    import os, time

    def wait():
        open("waiting", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.02)
    """


def write(lab, files):
    for name, text in files.items():
        (lab.path / name).parent.mkdir(parents=True, exist_ok=True)
        lab.write(text, name)


def edited_meanwhile(lab, program, edit, expect=0):
    """The output of a program whose project is edited while it waits at its gate."""
    eventually(lambda: (lab.path / "waiting").exists() or program.process.poll() is not None)
    edit() if callable(edit) else write(lab, edit)
    (lab.path / "go").touch()
    return program.wait(expect).output


def start_script(lab, source, *arguments, options=(), **env):
    """A spawned worker saves the import of torch."""
    write(lab, {"gate.py": GATE, "train.py": source})
    options = ["--start-method", "spawn", *options]
    return lab.start_cli("run", "--name", "r", *options, "train.py", *arguments, **env)


def test_every_trial_runs_the_version_that_the_sweep_began_with(lab):
    write(lab, {"gate.py": GATE, "model.py": "VERSION = 1", "pkg/lazy.py": "VERSION = 1"})
    source = """
        import importlib, gate, model
        from runward import train, tune

        def trial(config):
            gate.wait()
            lazy = importlib.import_module("pkg.lazy")
            train.report({"versions": f"{model.VERSION}{lazy.VERSION}"})

        config = tune.TuneConfig(num_samples=3, max_concurrent_trials=1)
        results = tune.Tuner(trial, tune_config=config).fit()
        print([result.metrics["versions"] for result in results])
        """
    edits = {"model.py": "VERSION = 2", "pkg/lazy.py": "VERSION = 2"}
    program = lab.start_python(source, PYTHONDONTWRITEBYTECODE="")
    assert "['11', '11', '11']" in edited_meanwhile(lab, program, edits)
    assert "['22', '22', '22']" in lab.python(source, PYTHONDONTWRITEBYTECODE="").output


@pytest.mark.parametrize(("backend", "seen"), [("", 1), ("snapshot=False", 22)])
def test_a_restart_and_a_validation_run_it_too(lab, backend, seen):
    write(lab, {"gate.py": GATE, "model.py": "VERSION = 1"})
    source = f"""
        import os, tempfile, gate, model
        from runward import backends, train

        def loop():
            if not os.path.exists("go"):
                gate.wait()
                os.kill(os.getpid(), 9)
            saved = train.Checkpoint(tempfile.mkdtemp(dir="."))
            train.report({{"trained": model.VERSION}}, saved, validation=True)

        result = train.DataParallelTrainer(
            loop,
            run_config=train.RunConfig(backend=backends.Local({backend})),
            validation_config=train.ValidationConfig(lambda _: {{"validated": model.VERSION}}),
        ).fit()
        print(result.best_checkpoints[0][1])
        """
    output = edited_meanwhile(lab, lab.start_python(source), {"model.py": "VERSION = 22"})
    assert str({"trained": seen, "validated": seen}) in output


def test_so_do_children_however_they_are_started(lab):
    tool = "import sys, model\nprint(sys.argv[1], model.VERSION, 1, sys.custom)"
    write(lab, {"model.py": "VERSION = 1", "tool.py": tool})
    write(lab, {"site/sitecustomize.py": "import sys; sys.custom = 'custom'"})
    source = """
        import multiprocessing, os, subprocess, sys, gate

        def show(how):
            import model
            print(how, model.VERSION, 1, sys.custom, flush=True)

        if __name__ == "__main__":
            gate.wait()
            for how in ("fork", "spawn", "forkserver"):
                child = multiprocessing.get_context(how).Process(target=show, args=[how])
                child.start()
                child.join()
            subprocess.run([sys.executable, "-u", "tool.py", "script"])
            subprocess.run([sys.executable, "-m", "tool", "module"])
            os.system(f"{sys.executable} tool.py shell; true")
            env = os.environ | {"PYTHONPATH": "site"}
            subprocess.run([sys.executable, "tool.py", "path"], env=env)
        """
    program = start_script(
        lab, source, options=["--start-method", "fork"], PYTHONPATH=str(lab.path / "site")
    )
    edits = dict.fromkeys(["model.py", "tool.py", "train.py"], "raise SystemExit('edited')")
    output = edited_meanwhile(lab, program, edits)
    for how in ("fork", "spawn", "forkserver", "script", "module", "shell", "path"):
        assert f"] {how} 1 1 custom" in output, output


def test_modules_that_were_deleted_or_loaded_by_path_are_as_they_were(lab):
    names = ["flat.py", "pkg/__init__.py", "pkg/sub.py", "space/deep/leaf.py", "exp-1/setting.py"]
    write(lab, dict.fromkeys(names, "VERSION = 1"))
    source = """
        import importlib.util, runpy, gate
        gate.wait()
        import flat, pkg.sub, space.deep.leaf
        spec = importlib.util.spec_from_file_location("setting", "exp-1/setting.py")
        spec.loader.exec_module(setting := importlib.util.module_from_spec(spec))
        versions = [m.VERSION for m in (flat, pkg, pkg.sub, space.deep.leaf, setting)]
        print(versions, runpy.run_path("exp-1/setting.py")["VERSION"], pkg.sub.__file__)
        """

    def check_out_another_branch():
        shutil.rmtree(lab.path / "space")
        for name in names[:3]:
            os.remove(name)
        write(lab, {"flat/__init__.py": "VERSION = 22", "exp-1/setting.py": "VERSION = 22"})

    output = edited_meanwhile(lab, start_script(lab, source), check_out_another_branch)
    assert f"[1, 1, 1, 1, 1] 1 {lab.path}/pkg/sub.py" in output


def test_code_that_the_program_generates_is_its_own(lab):
    write(lab, {"by_python.py": "VERSION = 'old'", "by_tool.py": "VERSION = 'old'"})
    source = """
        import os, pathlib
        pathlib.Path("by_python.py").write_text("VERSION = 'new'")
        os.system("echo VERSION = 7 > by_tool.py; echo VERSION = 8 > fresh.py")
        import by_python, by_tool, fresh
        print(by_python.VERSION, by_tool.VERSION, fresh.VERSION)
        """
    assert "new 7 8" in start_script(lab, source).wait(0).output


@pytest.mark.parametrize(
    "line", ["raise KeyError('as it ran')", "ctypes.string_at(0)  # as it ran"]
)
def test_a_traceback_shows_the_lines_that_ran(lab, line):
    write(lab, {"model.py": f"import ctypes\ndef step():\n    {line}\n"})
    source = "import gate\ngate.wait()\nimport model\nmodel.step()  # as submitted\n"
    program = start_script(lab, source, options=["--max-restarts", "0"])
    edits = dict.fromkeys(["model.py", "train.py"], "edited = True\n" * 9)
    output = edited_meanwhile(lab, program, edits, expect=1)
    assert f'File "{lab.path}/model.py", line 3, in step\n    {line}' in output
    assert "model.step()  # as submitted" in output
    assert "edited" not in output


def test_resume_keeps_the_snapshot_unless_a_local_script_failed(lab):
    write(lab, {"model.py": "VERSION = 1"})
    source = """
        import gate, model, pathlib
        gate.wait()
        with open(pathlib.Path(__file__).with_name("seen"), "a") as file:
            print(model.VERSION, file=file)
        assert model.VERSION == 22
        """
    program = start_script(lab, source)
    eventually((lab.path / "waiting").exists)
    lab.cli("abort", "r")
    program.wait()
    write(lab, {"model.py": "VERSION = 22", "go": ""})
    lab.cli("resume", "r", expect=1)
    lab.cli("resume", "r")
    assert Path("seen").read_text().split() == ["1", "22"]
    assert len(list(lab.storage.glob("r/code/*.source"))) == 2


def test_a_resumed_controller_runs_the_stop_rule_as_it_was(lab):
    rule = "def stop(trial_id, result):\n    return result['step'] >= {}"
    write(lab, {"gate.py": GATE, "rules.py": rule.format(2)})
    source = """
        import gate, rules
        from runward import train

        def loop():
            gate.wait()
            for step in range(9):
                train.report({"step": step})

        train.DataParallelTrainer(loop, run_config=train.RunConfig("r", stop=rules.stop)).start()
        """
    lab.python(source)
    eventually((lab.path / "waiting").exists)
    lab.cli("abort", "r")
    write(lab, {"rules.py": rule.format("+5"), "go": ""})
    lab.cli("resume", "r")
    assert (lab.storage / "r/metrics/rank-0.jsonl").read_text().count("\n") == 3


def test_an_edit_during_a_command_is_not_taken_for_its_output(lab):
    write(lab, {"model.py": "VERSION = 1", "exp.json": "1", "cfg.yaml": "1"})
    source = """
        import os
        os.system("touch waiting; until [ -e go ]; do sleep 0.02; done; ls model.py exp.json")
        import model
        print("versions", model.VERSION, open("exp.json").read(), open("cfg.yaml").read())
        """
    edits = {"model.py": "VERSION = 22", "exp.json": "22", "cfg.yaml": "22"}
    assert "versions 1 1 1" in edited_meanwhile(lab, start_script(lab, source, "exp.json"), edits)
