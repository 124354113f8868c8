"""A run reads its configs as they were submitted, and its data and outputs as they are."""

import json
import os
import sys
from pathlib import Path

import pytest

from support import eventually
from tests.train.test_frozen_code import GATE, edited_meanwhile, start_script, write


def test_configs_are_as_submitted_wherever_they_are_and_data_is_as_it_is(lab, tmp_path_factory):
    away = tmp_path_factory.mktemp("away")
    named = ["cfg.yaml", f"{away}/a.json", "label_smoothing.json", "flags", f"{away}/b.txt"]
    opened = ["conf/db/x.yaml", "params.json", "exp-1/x.toml", f"{away}/c.ini", "gone.yaml"]
    data = ["table.csv", "data/train.json", "words.txt"]
    write(lab, dict.fromkeys([*named, *opened, *data], "submitted"))
    write(lab, {"small.yaml": "submitted", "large.yaml": "large"})
    Path("current.yaml").symlink_to("small.yaml")
    source = f"""
        import io, os, pathlib, shutil, gate
        gate.wait()
        here, names = pathlib.Path(__file__).parent, {[*named, *opened, "current.yaml"]}
        assert all(map(os.path.isfile, names))
        seen = {{open(name).read() for name in names}} | {{(here / n).read_text() for n in names}}
        seen.add(open(shutil.copy("cfg.yaml", "used.yaml")).read())
        os.chdir("conf")
        seen.add(io.open(file="../cfg.yaml", mode="rb").read().decode())
        print(seen, {{(here / name).read_text() for name in {data}}}, open("db/x.yaml").name)
        """
    arguments = [named[0], f"--config={named[1]}", f"x={named[2]}", f"@{named[3]}", named[4]]

    def edit():
        write(lab, dict.fromkeys([*named, *opened, *data], "edited"))
        os.remove("gone.yaml")
        os.remove("current.yaml")
        Path("current.yaml").symlink_to("large.yaml")

    # JSON that the arguments don't name as a config is told from an output by when it changed.
    restarting = source.replace("gate.wait()", "os.path.exists('go') or [gate.wait(), os.abort()]")
    options = ["--max-restarts", "1"]
    program = start_script(lab, restarting, *arguments, "table.csv", options=options)
    output = edited_meanwhile(lab, program, edit)
    assert "{'submitted'} {'edited'} db/x.yaml" in output
    assert output.count(f"{lab.path}/cfg.yaml has changed since the run was started") == 1


def test_later_trials_read_the_file_that_the_config_names_as_it_was(lab, tmp_path_factory):
    config = tmp_path_factory.mktemp("away") / "model.yaml"
    write(lab, {"gate.py": GATE, config: "lr: 1"})
    source = """
        import os, gate
        from omegaconf import OmegaConf
        from runward import train, tune

        def loop(config):
            gate.wait()
            train.report({"lr": OmegaConf.load(config["files"][0]).lr})

        trainer = train.DataParallelTrainer(loop, train_loop_config={"files": [os.environ["C"]]})
        results = tune.Tuner(trainer, tune_config=tune.TuneConfig(num_samples=2)).fit()
        print([result.metrics["lr"] for result in results])
        """
    program = lab.start_python(source, C=str(config))
    assert "[1, 1]" in edited_meanwhile(lab, program, {config: "lr: 2"})


def test_what_the_program_writes_itself_is_read_back_after_a_restart(lab):
    names = ["plain.yaml", "renamed.json", "out/config.yaml", "child.yaml", "shell.json"]
    write(lab, dict.fromkeys([*names, "removed.yaml", "cleared/config.yaml", "made.yaml"], "old"))
    source = f"""
        import os, pathlib, shutil, subprocess, sys
        os.system("printf new > made.yaml")
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            pathlib.Path("plain.yaml").write_text("new")
            pathlib.Path("draft").write_text("new")
            os.replace("draft", "renamed.json")
            os.mkdir("next")
            pathlib.Path("next/config.yaml").write_text("new")
            os.rename("out", "previous")
            os.rename("next", "out")
            subprocess.run([sys.executable, "-c", "open('child.yaml', 'w').write('new')"])
            subprocess.run(["cp", "plain.yaml", "shell.json"])
            os.remove("removed.yaml")
            shutil.rmtree("cleared")
            os.mkdir("cleared")
            os.kill(os.getpid(), 9)
        print({{open(name).read() for name in {[*names, "made.yaml"]}}}, end=" ")
        print(os.path.exists("removed.yaml"), os.path.exists("cleared/config.yaml"))
        """
    program = start_script(lab, source, "plain.yaml", options=["--max-restarts", "1"])
    assert "{'new'} False False" in program.wait(0).output


def test_runs_that_add_to_one_file_lose_nothing(lab):
    write(lab, {"table.json": "[]", "results.json": "[]", "gate.py": GATE})
    source = """
        import json, os, pathlib, sys, gate
        if sys.argv[1] == "slow" and not os.path.exists("go"):
            gate.wait()
            os.kill(os.getpid(), 9)
        for file in map(pathlib.Path, ["table.json", "results.json"]):
            file.write_text(json.dumps([*json.loads(file.read_text()), sys.argv[1]]))
        """
    slow = start_script(lab, source, "slow", options=["--max-restarts", "1"])
    edited_meanwhile(
        lab, slow, lambda: lab.cli("run", "--start-method", "spawn", "train.py", "quick")
    )
    for name in ("table.json", "results.json"):
        assert json.loads(Path(name).read_text()) == ["quick", "slow"]


def test_what_a_callback_writes_reaches_the_workers(lab):
    write(lab, {"control.yaml": "old"})
    source = """
        import pathlib, time
        from runward import train

        class Steer(train.UserCallback):
            def after_report(self, run_context, metrics, checkpoint):
                pathlib.Path("control.yaml").write_text("new")

        def loop():
            train.report({})
            while open("control.yaml").read() != "new":
                time.sleep(0.02)

        train.DataParallelTrainer(loop, run_config=train.RunConfig(callbacks=[Steer()])).fit()
        """
    assert "has changed" not in lab.python(source).output


@pytest.mark.parametrize(
    "use",
    [
        "text = open('cfg.yaml').read(); open('cfg.yaml', 'w').write(text)",
        "print(open('cfg.yaml', 'r+').read())",
        "subprocess.Popen(['cat', 'cfg.yaml']).wait()",
        "os.system('cat < cfg.yaml')",
    ],
)
def test_a_use_that_cannot_be_served_stops_and_names_the_file(lab, use):
    write(lab, {"cfg.yaml": "submitted"})
    program = start_script(lab, f"import os, subprocess, gate\ngate.wait()\n{use}")
    output = edited_meanwhile(lab, program, {"cfg.yaml": "the edit"}, expect=1)
    assert f"RunwardError: {lab.path}/cfg.yaml has changed since the run was started" in output
    assert "the edit" not in output
    assert Path("cfg.yaml").read_text() == "the edit"


def test_a_program_is_not_restarted_with_an_edit_but_is_with_its_own_output(lab):
    job = """
        echo "$$" > "$2"; cat "$1"
        [ "$TORCHELASTIC_RESTART_COUNT" = 0 ] && kill -9 $$
        touch waiting; until [ -e go ]; do sleep 0.02; done; kill -9 $$
        """
    write(lab, {"job.sh": job, "cfg.yaml": "submitted\n", "pid.json": "0"})
    command = ["--max-restarts", "5", "--no-python", "sh", "job.sh", "cfg.yaml", "pid.json"]
    program = lab.start_cli("run", *command)
    eventually(lambda: program.output.count("] submitted") == 2, program.output)
    output = edited_meanwhile(lab, program, {"cfg.yaml": "the edit\n"}, expect=1)
    assert f"{lab.path}/cfg.yaml has changed since the run was started" in output
    assert "the edit" not in output


def test_python_reads_the_config_that_its_shell_script_has_made(lab):
    write(lab, {"made.yaml": "old", "show.py": "print('got', open('made.yaml').read())"})
    write(lab, {"job.sh": 'printf new > made.yaml; "$INTERPRETER" show.py'})
    output = lab.cli("run", "--no-python", "sh", "job.sh", INTERPRETER=sys.executable).output
    assert "got new" in output


def test_the_functions_that_are_replaced_behave_as_before(lab):
    write(lab, {"cfg.yaml": "submitted"})
    source = """
        import io, os, pickle, shutil, tarfile, gate

        class Reader:
            opener = open

        gate.wait()
        assert open is io.open and Reader().opener("cfg.yaml").read() == "submitted"
        assert all(pickle.loads(pickle.dumps(f)) is f for f in (open, os.stat, os.system))
        assert os.stat in os.supports_follow_symlinks
        with tarfile.open("backup.tar", "w") as archive:
            archive.add("cfg.yaml")
        """
    edited_meanwhile(lab, start_script(lab, source), {"cfg.yaml": "edited, and much longer"})
