"""Tags, `runward compare`, `runward ls --show` and `runs.dataframe`."""

import math
import re

import pytest

from runward import runs, train, tune
from runward._model.errors import UsageError
from runward.jobs import Job, Map

SCRIPT = """
    import argparse

    from model import OFFSET
    from runward import train

    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--depth", type=int)
    args = parser.parse_args()
    train.report({"loss": 9, "once": 7})
    train.report({"loss": args.lr + OFFSET})
    train.report({"loss": args.lr + args.seed})
    assert args.seed < 5
"""

pytestmark = pytest.mark.usefixtures("lab")


def cells(program):
    return [re.split(r"  +", line) for line in program.output.splitlines()]


def test_scripts_are_compared_by_what_differs_and_grouped_over_their_seeds(lab):
    def run(name, lr, seed, expect=0):
        words = f"--name {name} --tag exp main.py --depth 2 --lr {lr} --seed={seed}"
        lab.cli("run", *words.split(), expect=expect)

    lab.write(SCRIPT)
    lab.write("OFFSET = 0", "model.py")
    run("a-1", "0.5", 1)
    run("a-2", "5e-1", 3)
    assert cells(lab.cli("compare", "a-*")) == [
        ["NAME", "STATUS", "seed", "loss", "min loss", "once"],
        ["a-1", "FINISHED", "1", "1.5", "0.5", "7"],
        ["a-2", "FINISHED", "3", "3.5", "0.5", "7"],
        [""],
        ["The code is the same."],
    ]
    run("a-3", "0.5", 100, expect=1)
    lab.write("OFFSET = 0.125", "model.py")
    run("b", "0.25", 1)
    assert cells(lab.cli("compare", "a-1", "b", "--metric", "loss:max")) == [
        ["NAME", "STATUS", "CODE", "lr", "loss", "max loss"],
        ["a-1", "FINISHED", "version 1", "0.5", "1.5", "9"],
        ["b", "FINISHED", "version 2", "0.25", "1.25", "9"],
    ]
    assert cells(lab.cli("compare", "--tag", "exp", "--group-by", "lr", "--metric", "loss")) == [
        ["lr", "FINISHED", "loss", "min loss", "OVER"],
        ["0.5", "2 of 3", "2.5 ± 1.4", "0.5 ± 0", "seed"],
        ["0.25", "1 of 1", "1.25", "0.375"],
    ]
    listed = cells(lab.cli("ls", "--tag", "exp", "--show", "lr", "--show", "loss"))
    assert [row[4:7] for row in listed[::4]] == [["TAGS", "lr", "loss"], ["exp", "0.25", "1.25"]]
    for words, said in {
        "z*": "no run",
        "b --metric x": "loss, once",
        "b --group-by x": "lr",
    }.items():
        assert said in lab.cli("compare", *words.split(), expect=2).output


def test_the_dataframe_has_trials_and_validations_and_nan_is_never_best():
    def loop(config):
        train.report({"loss": config["x"]})
        train.report({"loss": math.nan})

    def validated():
        folder = train.get_context().get_staging_dir()
        train.report({"loss": 1}, train.Checkpoint(folder), validation=True)
        train.report({"loss": 2})

    space, config = {"x": tune.grid_search([3, 4]), "a": {"b": 1}}, train.RunConfig("s", tags="t")
    tune.Tuner(loop, param_space=space, run_config=config).fit()
    validation = train.ValidationConfig(lambda checkpoint: {"accuracy": 0.75})
    config = train.RunConfig("v")
    train.DataParallelTrainer(validated, validation_config=validation, run_config=config).fit()
    trials = runs.dataframe(tags=["t"])
    assert list(trials.name) == ["s/trial_00000", "s/trial_00001"]
    assert (
        list(trials["config/x"]) == list(trials["min/loss"]) == list(trials["max/loss"]) == [3, 4]
    )
    assert (list(trials["config/a/b"]), trials.loss.isna().all()) == ([1, 1], True)
    assert runs.dataframe().iloc[-1][["name", "loss", "accuracy"]].tolist() == ["v", 2, 0.75]


def test_every_kind_of_run_has_the_tags_of_its_last_start(lab):
    Job(["true"], backend="local", name="job", tags=["x", "y"]).run()
    Map(str, [1], name="map", tags="old").run()
    Map(str, [1], name="map", tags="x").run()
    assert [row[0] for row in cells(lab.cli("ls", "--tag", "x"))] == ["NAME", "job", "map"]
    assert "no such runs" in lab.cli("ls", "--tag", "old").output
    assert (lab.export("job")["tags"], len(runs.dataframe())) == (["x", "y"], 2)
    with pytest.raises(UsageError, match="a tag is"):
        train.RunConfig(tags=["a\nb"])


def test_a_config_file_counts_although_no_argument_names_it(lab):
    lab.write("from runward import train; train.report({'loss': int(open('c.yaml').read())})")
    for name, size in {"a": "8", "b": "64", "c": "64"}.items():
        lab.write(size, "c.yaml")
        lab.cli("run", "--name", name, "main.py", "--lr", "1")
    lab.cli("run", "--name", "c", "main.py", "--lr", "1")
    a, b, c = runs.dataframe()["config/c.yaml"]
    assert a != b == c
    assert cells(lab.cli("compare", "*", "--group-by", "lr"))[1][-1] == "c.yaml, repeats (b, c)"


def test_results_from_before_an_edit_are_not_credited_to_the_new_code(lab):
    lab.write(
        """
        import tempfile
        from model import OFFSET
        from runward import train

        if not train.get_checkpoint():
            train.report({"loss": OFFSET}, train.Checkpoint(tempfile.mkdtemp(dir=".")))
        """
    )
    lab.write("OFFSET = 1", "model.py")
    lab.cli("run", "--name", "a", "main.py")
    assert "edited" not in lab.cli("run", "--name", "a", "main.py").output
    lab.write("OFFSET = 22", "model.py")
    assert (
        "To train anew with this code: --fresh" in lab.cli("run", "--name", "a", "main.py").output
    )
    lab.cli("run", "--name", "b", "main.py")
    compared = lab.cli("compare", "a", "b")
    assert [row[2] for row in cells(compared)[:3]] == ["CODE", "version 1", "version 2"]
    assert "edited on the way in a:" in compared.output
