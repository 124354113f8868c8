"""A name is one experiment: a change is refused, allowed or started afresh, and never mixed in."""

import argparse
import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest

from runward import runs, train, tune
from support import eventually
from tests.train.kit import NAME, contents, die, fit, is_open, open_gate, saved

PROGRAM = """
    import argparse, tempfile, time
    from runward import train

    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    args, began = parser.parse_args(), time.time()

    def loop():
        print("began at", began)%s
        train.report({"loss": args.lr}, train.Checkpoint(tempfile.mkdtemp(dir=".")))

    train.DataParallelTrainer(loop, run_config=train.RunConfig(name="r")).fit()
"""
SCRIPT = """
    import sys, tempfile
    from runward import train

    print("from", bool(train.get_checkpoint()))
    train.report({"arguments": sys.argv[1:]}, train.Checkpoint(tempfile.mkdtemp(dir=".")))
"""


@dataclasses.dataclass
class Optimizer:
    lr: float
    betas: tuple = (0.9, 0.99)


def epochs(config):
    checkpoint = train.get_checkpoint()
    done = int(contents(checkpoint)["epoch"]) if checkpoint else 0
    for epoch in range(done + 1, config.get("epochs", 1) + 1):
        train.report({"epoch": epoch, "lr": config.get("lr")}, saved(epoch=epoch))


def files_of(lab, name=NAME):
    return {path: path.read_bytes() for path in (lab.storage / name).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ({"lr": 0.1}, {"lr": 0.5}, "the config's lr was 0.1 and is now 0.5"),
        ({"lr": 0.1}, {"lr": 0.1, "seed": 1}, "the config's seed is new (1)"),
        ({"lr": 0.1}, {}, "the config's lr is gone (0.1)"),
        ({"a": {"b": {"c": 1}}}, {"a": {"b": {"c": 2}}}, "a/b/c was 1 and is now 2"),
        ({"sizes": [1, 2]}, {"sizes": [2, 1]}, "sizes was [1, 2] and is now [2, 1]"),
        ({"opt": Optimizer(0.1)}, {"opt": Optimizer(0.2)}, "opt/lr was 0.1"),
        ({"args": argparse.Namespace(n=1)}, {"args": argparse.Namespace(n=2)}, "args/n was 1"),
        ({"data": Path("a")}, {"data": Path("b")}, "data was 'a' and is now 'b'"),
        ({"x": np.arange(9999)}, {"x": np.arange(9999) % 9998}, "the config's x has changed"),
        ({"text": "a" * 50_000}, {"text": "a" * 25_000 + "b" * 25_000}, "text has changed"),
        ({"act": min}, {"act": max}, "act was min and is now max"),
        ({"flag": True}, {"flag": 1}, "flag was True and is now 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_config_is_refused_before_anything_is_touched(lab, old, new, told):
    fit(epochs, config=old)
    before = files_of(lab)
    with pytest.raises(ValueError, match=re.escape(told)) as refusal:
        fit(epochs, config=new)
    assert all(way in str(refusal.value) for way in ("name=", "allow_changes=", "fresh=True"))
    assert files_of(lab) == before


def test_an_equal_config_is_no_change():
    def config(order):
        values = {"nan": float("nan"), "set": set(order), "object": Optimizer(1), "x": np.ones(3)}
        return {key: values[key] for key in sorted(values, reverse=order[0] == "b")}

    fit(epochs, config=config("ab") | {"sizes": [1.0, 2]})
    assert fit(epochs, config=config("ba") | {"sizes": (1, 2)}).status == "FINISHED"


def test_a_finished_run_with_no_checkpoint_is_protected_too():
    fit(lambda config: train.report(config), config={"lr": 1})
    with pytest.raises(ValueError, match="lr was 1 and is now 2"):
        fit(lambda config: train.report(config), config={"lr": 2})


def test_another_function_is_refused_and_the_first_keeps_its_models():
    def vision():
        train.report({}, saved(model="vision"))

    def speech():
        train.report({}, saved(model="speech"))

    fit(vision, num_to_keep=1)
    with pytest.raises(ValueError, match="the function was vision and is now speech"):
        fit(speech, num_to_keep=1)
    assert contents(runs.get(NAME).result().checkpoint) == {"model": "vision"}


def test_two_lambdas_are_two_functions():
    fit(lambda: train.report({"lr": 1}))
    with pytest.raises(ValueError, match="another experiment"):
        fit(lambda: train.report({"lr": 2}))


def test_only_the_keys_that_are_allowed_may_change_and_each_attempt_keeps_its_config():
    fit(epochs, config={"lr": 0.1, "epochs": 1})
    with pytest.raises(ValueError, match=r"another experiment: the config's lr was [^;]*\. Noth"):
        fit(epochs, config={"lr": 0.2, "epochs": 2}, allow_changes=["epochs"])
    result = fit(epochs, config={"lr": 0.1, "epochs": 2}, allow_changes=["epochs"])
    assert list(result.metrics_dataframe["epoch"]) == [1, 2]
    result = fit(epochs, config={"lr": 0.2, "epochs": 3}, allow_changes=True)
    assert (result.config["lr"], result.metrics) == (0.2, {"epoch": 3, "lr": 0.2})
    configs = [attempt["config"] for attempt in runs.get(NAME).export()["attempts"]]
    assert [(each["lr"], each["epochs"]) for each in configs] == [(0.1, 1), (0.1, 2), (0.2, 3)]


def test_fresh_moves_the_earlier_runs_aside_and_deletes_nothing(capsys):
    for lr in (1, 2, 3):
        result = fit(epochs, config={"lr": lr}, fresh=True)
        assert result.metrics == {"epoch": 1, "lr": lr}
    assert f"the earlier run of this name is now {NAME}.2" in capsys.readouterr().err
    for number in (1, 2):
        earlier = runs.get(f"{NAME}.{number}").result()
        assert (earlier.config, contents(earlier.checkpoint)) == ({"lr": number}, {"epoch": "1"})


def test_a_run_with_no_results_takes_the_change_and_drops_the_old_metrics():
    def loop(config):
        for _ in range(config["steps"]):
            train.report({"steps": config["steps"]})
        assert config["steps"] != 3

    with pytest.raises(train.TrainingFailedError):
        fit(loop, config={"steps": 3})
    result = fit(loop, config={"steps": 0})
    assert (result.metrics, len(result.metrics_dataframe)) == (None, 0)
    configs = [attempt["config"] for attempt in runs.get(NAME).export()["attempts"]]
    assert configs == [{"steps": 3}, {"steps": 0}]


def test_the_advice_after_running_out_of_memory_works_as_typed(capsys):
    def loop(config):
        if not train.get_checkpoint():
            train.report({}, saved())
        if config["batch"] > 32:
            raise MemoryError

    with pytest.raises(train.TrainingFailedError):
        fit(loop, config={"batch": 64})
    advice = re.search(r"fit\(\) again with RunConfig(\(.*?\))", capsys.readouterr().err)[1]
    assert fit(loop, config={"batch": 32}, **eval(f"dict{advice}")).status == "FINISHED"


def test_arguments_that_a_function_captures_count_but_an_edit_or_a_time_does_not(lab):
    lab.python(PROGRAM % "", "--lr", 1)
    lab.python(PROGRAM % "", "--lr", 1)
    lab.python(PROGRAM % "; print('edited')", "--lr", 1)
    assert "args/lr was 1 and is now 2" in lab.python(PROGRAM % "", "--lr", 2, expect=1).output


def test_a_script_with_other_arguments_is_refused_until_the_way_on_is_chosen(lab):
    def run(*options, arguments, expect=0):
        return lab.cli("run", "--name", "r", *options, *arguments.split(), expect=expect).output

    lab.write(SCRIPT, "train.py")
    lab.write(SCRIPT + "    print()", "other.py")
    run(arguments="train.py --lr 1 --epochs=2")
    assert "from True" in run(arguments="train.py --epochs 2 --lr=1")
    assert "the script was 'train.py' and is now 'other.py'" in run(arguments="other.py", expect=2)
    refusal = run(arguments="train.py --lr 1 --epochs 3", expect=2)
    assert "the argument epochs was '2' and is now '3'" in refusal
    allow = re.search(r"with the change: (\S+)", refusal)[1]
    assert "lr was" in run(allow, arguments="train.py --lr 2 --epochs 3", expect=2)
    assert "from True" in run(allow, arguments="train.py --lr 1 --epochs 3")
    assert "from True" in run("--allow-change", arguments="train.py --lr 2")
    assert "from False" in run("--fresh", arguments="train.py --lr 3")
    commands = [attempt["command"][-1] for attempt in lab.export("r.1")["attempts"]]
    assert commands == ["--epochs=2", "--lr=1", "3", "2"]


def test_an_edited_config_file_is_another_experiment(lab):
    lab.write(SCRIPT, "train.py")
    lab.write("lr: 1", "cfg.yaml")
    lab.cli("run", "--name", "r", "train.py", "cfg.yaml")
    lab.write("lr: 2", "cfg.yaml")
    output = lab.cli("run", "--name", "r", "train.py", "cfg.yaml", expect=2).output
    assert "the file cfg.yaml has changed" in output


def test_an_attempt_that_never_read_its_checkpoint_spares_the_earlier_best_and_latest(capsys):
    def loop():
        scores = (1, 2, 3) if is_open("died") else (9, 5, 4)
        for score in scores:
            train.report({"score": score}, saved(score=score))
        if not is_open("died"):
            open_gate("died")
            die()

    result = fit(loop, num_to_keep=1, checkpoint_score_attribute="score")
    assert sorted(metrics["score"] for _, metrics in result.best_checkpoints) == [3, 4, 9]
    assert [attempt["checkpoint"] for attempt in runs.get(NAME).export()["attempts"]] == [None] * 2
    assert list(result.metrics_dataframe["score"]) == [1, 2, 3]
    printed = capsys.readouterr().err
    assert "did not call get_checkpoint()" in printed
    assert not re.search(
        r"(continu\w+|Restarting \w+) (run )?from", printed.replace("not cont", "")
    )


def test_trials_that_share_an_inner_name_never_report_the_first_ones_loss():
    def trial(config):
        def loop():
            if not train.get_checkpoint():
                train.report({"loss": config["x"]}, saved())

        inner = train.DataParallelTrainer(loop, run_config=train.RunConfig(name="inner"))
        tune.report(inner.fit().metrics)

    settings = tune.TuneConfig(max_concurrent_trials=1)
    space = {"x": tune.grid_search([1, 2])}
    first, second = tune.Tuner(trial, param_space=space, tune_config=settings).fit()
    assert (first.metrics["loss"], second.status) == (1, "ERRORED")
    assert "another experiment" in str(second.error.worker_failures[0])


CAPTURING = """
    import json, os, random, sys, tempfile, time
    from runward import train

    lr, began, seed = %s, time.time(), random.getrandbits(40)

    class Settings:
        def __init__(self, lr):
            self.lr, self.folder = lr, tempfile.mkdtemp(dir=".")

        def run(self):
            print(self.lr)

    def schedule(lr, seed=seed):
        return lambda: (lr, seed)

    settings = Settings(lr)
    ways = {
        "global": (lambda: print(lr, began, seed), {}),
        "attribute": (lambda: print(settings.lr, settings.folder), {}),
        "method": (settings.run, {}),
        "lambda": (lambda config: None, {"schedule": lambda: (lr, began)}),
        "closure": (lambda config: None, {"schedules": [schedule(lr)]}),
    }
    for name, (function, config) in ways.items():
        named = train.RunConfig(name=name)
        try:
            train.DataParallelTrainer(function, train_loop_config=config, run_config=named).fit()
        except ValueError as error:
            print("refused:", str(error).splitlines()[0])
"""


@pytest.mark.parametrize(
    "origin",
    ["float(sys.argv[1])", "float(os.environ['LR'])", "json.load(open('config.json'))"],
    ids=["argument", "environment", "file"],
)
def test_a_setting_counts_wherever_the_function_finds_it(lab, origin):
    def refusals(lr, edit=""):
        lab.write(lr, "config.json")
        output = lab.python(CAPTURING % origin + edit, *[lr] * ("argv" in origin), LR=lr).output
        return re.findall("refused:.*", output)

    assert refusals("0.1") == refusals("0.1", "    # An edit.") == []
    assert ["lr was 0.1 and is now 0.5" in line for line in refusals("0.5")] == [True] * 5


def test_the_config_shows_and_compares_a_functions_closure(lab):
    source = """
        from runward import train

        config = {"schedule": (lambda lr: lambda: lr)(%s)}
        named = train.RunConfig(name="r")
        trainer = train.DataParallelTrainer(lambda: 0, train_loop_config=config, run_config=named)
        print(trainer.fit().config)
        """
    assert "<lambda> (with lr=0.1)" in lab.python(source % 0.1).output
    assert "schedule/lr was 0.1 and is now 0.5" in lab.python(source % 0.5, expect=1).output


def test_classes_of_one_name_in_two_modules_differ():
    first, second = (type("Net", (), {"__module__": module}) for module in ("small", "large"))
    fit(epochs, config={"model": first})
    with pytest.raises(ValueError, match=r"model was small\.Net and is now large\.Net"):
        fit(epochs, config={"model": second})


@pytest.mark.parametrize(
    ("file", "is_named"),
    [("exp1.json", True), ("base.py", True), ("x.csv", True), ("a.yaml", False)],
)
def test_a_file_that_a_script_reads_counts_unless_the_run_writes_it(lab, file, is_named):
    source = f"""
        import os, time
        open("{file[0]}" + "{file[1:]}").read()
        os.system("date +%N > by_shell.txt")
        for name in ("own.yaml", "own.txt"):
            print(time.time(), file=open(name, "a"), flush=True)
            open(name).read()
        """
    lab.write(source, "train.py")
    command = ["run", "--name", "r", "train.py", "own.txt", "by_shell.txt", *[file] * is_named]
    for again in range(3):
        lab.write("1", file)
        lab.write(str(again), "unread.yaml")
        lab.cli(*command)
    lab.write("2", file)
    assert f"experiment: the file {file} has changed. " in lab.cli(*command, expect=2).output
    lab.cli("run", f"--allow-change={file}", *command[1:])


def test_a_programs_script_may_be_edited_but_not_its_input(lab):
    command = ["run", "--name", "r", "--no-python", "sh", "job.sh", "input"]
    lab.write("1", "input")
    for script in ('cat "$1"', 'cat "$1"; true'):
        lab.write(script, "job.sh")
        lab.cli(*command)
    lab.write("2", "input")
    assert "the file input has changed" in lab.cli(*command, expect=2).output


@pytest.mark.parametrize(("use", "kept"), [("list", [1, 2]), ("open", [2]), ("directory", [2])])
def test_listing_a_checkpoint_is_not_reading_it(use, kept):
    def loop():
        listed = [each.checkpoint for each in train.get_all_reported_checkpoints()]
        for checkpoint in listed:
            print(checkpoint.path)
            if use == "open":
                Path(checkpoint.path, "model").read_text()
            elif use == "directory":
                with checkpoint.as_directory():
                    pass
        train.report({"start": len(listed) + 1}, saved(model=1))
        train.get_checkpoint()

    fit(loop, num_to_keep=1)
    assert [metrics["start"] for _, metrics in fit(loop, num_to_keep=1).best_checkpoints] == kept


def test_a_class_of_constants_is_a_config():
    base = type("Base", (), {"epochs": 1})
    fit(epochs, config={"cfg": type("CFG", (base,), {"lr": 1})})
    fit(epochs, config={"cfg": type("CFG", (base,), {"lr": 1})})
    with pytest.raises(ValueError, match="cfg/epochs was 1 and is now 2"):
        fit(epochs, config={"cfg": type("CFG", (base,), {"lr": 1, "epochs": 2})})


def test_a_captured_numpy_number_counts():
    def at(lr):
        return lambda: train.report({"lr": lr})

    fit(at(np.float32(0.1)))
    with pytest.raises(ValueError, match=r"lr was 0\.1\d* and is now 0\.5"):
        fit(at(np.float32(0.5)))


@pytest.mark.parametrize("file", ["exp.yaml", "exp.txt", "exp.py"])
@pytest.mark.parametrize("way", ["config", "argument"])
def test_so_does_a_file_that_a_function_is_given(lab, file, way):
    source = """
        import os, sys
        from runward import train

        path, named = (sys.argv[2:] or [os.environ["FILE"]])[0], train.RunConfig(name="r")
        config = {} if sys.argv[1:] else {"path": path}
        loop = lambda config: print(open(config.get("path", path)).read())
        train.DataParallelTrainer(loop, train_loop_config=config, run_config=named).fit()
        """
    arguments = ["--cfg", file] * (way == "argument")
    lab.write("lr = 1", file)
    for _ in range(2):
        lab.python(source, *arguments, FILE=file)
    lab.write("lr = 2", file)
    assert (
        f"the file {file} has changed" in lab.python(source, *arguments, expect=1, FILE=file).output
    )


@pytest.mark.parametrize("has_results", [True, False])
def test_resuming_a_failed_script_takes_a_fix_but_not_another_config(lab, has_results):
    source = """
        import sys, tempfile
        from runward import train

        lr = int(open(sys.argv[1]).read())
        train.report({"lr": lr}, train.Checkpoint(tempfile.mkdtemp(dir=".")) if %s else None)
        assert lr == 2
        """
    lab.write(source % has_results, "train.py")
    lab.write("1", "cfg.yaml")
    lab.cli("run", "--name", "r", "train.py", "cfg.yaml", expect=1)
    lab.write("2", "cfg.yaml")
    if has_results:
        told = lab.cli("resume", "r", expect=2).output
        assert "the file cfg.yaml has changed" in told
        assert "runward run --allow-change=cfg.yaml ..." in told
    else:
        lab.cli("resume", "r")
        assert list(runs.get("r").result().metrics_dataframe["lr"]) == [2]


def test_a_refused_run_leaves_no_process(lab):
    lab.python(PROGRAM % "", "--lr", 1)
    lab.python(PROGRAM % "", "--lr", 2, expect=1)
    eventually(lambda: not lab.processes())
