"""`runward sweep` and `tune.Command`, on scripts that know nothing of runward."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from runward import runs, tune
from runward._cli.parameters import Parameters
from runward._model.errors import UsageError
from runward._values.placeholders import filled
from support import eventually
from tests.tune.kit import export, marks, statuses, sweep

TRAIN = """
    import argparse, os, sys, time

    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    parser.add_argument("--depth", type=int, default=1)
    args = parser.parse_args()
    print("forked" if "runward" in sys.modules else "a program")
    for epoch in range(1, 4):
        loss = abs(args.lr) + args.depth / epoch
        print(f"epoch {epoch} train_loss=9 val_loss={loss}", file=sys.stderr)
    print("best_val_loss=0")
"""
RANKED = ("--metric", "val_loss", "--mode", "min")


@pytest.fixture
def cli(lab, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    lab.write(TRAIN, "train.py")
    return lambda *words, expect=0: lab.cli("sweep", "--name", "sweep", *words, expect=expect)


def results():
    return runs.get("sweep").result()


def test_a_script_is_swept_unchanged_and_the_sweep_can_be_extended(cli):
    command = ["--", "python", "train.py", "--lr", "{lr}", "--depth={depth}"]
    done = cli(*RANKED, "--param", "lr=0.10,-1e-5", "--param", "depth=3,6", *command)
    best = results().get_best_result()
    assert (best.config, best.metrics["val_loss"]) == ({"lr": -1e-5, "depth": 3}, 1.00001)
    assert list(best.metrics_dataframe["epoch"]) == [1, 2, 3]
    assert done.output.count("forked") == 4
    assert export(0)["attempts"][0]["command"] == ["train.py", "--lr", "0.10", "--depth=3"]

    again = cli(*RANKED, "--param", "lr=0.10,-1e-5", "--param", "depth=0,3,6", *command)
    assert (again.output.count("forked"), statuses()) == (2, ["FINISHED"] * 6)
    refused = cli(*RANKED, "--param", "lr=1", "--param", "depth=3", *command, expect=2)
    assert "--allow-change=lr" in refused.output


def test_optuna_takes_a_list_as_a_choice_and_asha_leaves_the_length_to_the_script(cli):
    params = ["--param", "lr=loguniform(1e-5,1e-1)", "--param", "depth=2,4,8"]
    options = [*RANKED, "--samples", 5, "--search", "optuna", "--scheduler", "asha", *params]
    cli(*options, "--", "python", "train.py", "--lr", "{lr}", "--depth", "{depth}")
    assert [result.config["depth"] in (2, 4, 8) for result in results()] == [True] * 5


def test_values_are_single_arguments_and_other_braces_pass(cli, lab):
    lab.write(
        "import json, sys; json.dump(sys.argv[1:], open(sys.argv[1] + '/argv', 'w'))", "echo.py"
    )
    odd = "a b; $(touch x) {trial} 'q'"
    words = [
        "{trial_dir}",
        "{trial}",
        "{text}",
        '{"a": {n}, "b": {}}',
        "${HOME}",
        "{{epoch}}-{x:.2f}",
    ]
    cli("--param", f"text={odd}", "--param", "n=1", "--", "python", "echo.py", *words)
    folder = Path(results()[0].path, "outputs")
    assert json.loads((folder / "argv").read_text()) == [
        *(str(folder), "trial_00000", odd),
        *('{"a": 1, "b": {}}', "${HOME}", "{epoch}-{x:.2f}"),
    ]


def test_any_program_is_read_live_and_stopped_early(cli, lab):
    lab.write('echo "score: $1"; [ "$1" = 9 ] || sleep 600; echo "score: $1"', "job.sh")
    options = ["--metric", "score", "--mode", "max", "--max-concurrent", 1, "--scheduler", "asha"]
    cli(*options, "--param", "x=9,1", "--", "sh", "job.sh", "{x}")
    assert [trial["detail"] for trial in export()["trials"]] == [
        "all workers returned",
        "stopped early: score=1 at training_iteration 1 is not in the best 25% of 2 trials",
    ]


def test_trials_without_the_metric_end_the_sweep_and_are_redone(cli):
    command = [
        "--param",
        "lr=1,2,3,4,5,6,7,8",
        "--max-concurrent",
        1,
        "--",
        "train.py",
        "--lr={lr}",
    ]
    failed = cli("--metric", "valid_loss", "--mode", "min", *command, expect=1)
    told = (
        "never printed 'valid_loss'. It printed these: val_loss, epoch, train_loss, best_val_loss"
    )
    assert told in failed.output
    assert export()["detail"] == "the first 3 trials all failed alike"
    assert "repeat the `runward sweep` command with --name sweep" in failed.output
    cli(*RANKED, *command)
    assert [result.metrics["val_loss"] > 1 for result in results()] == [True] * 8


def test_a_script_that_reports_another_metric_fails_each_time(cli, lab):
    lab.write("from runward import train; train.report({'loss': 1})", "train.py")
    for _ in range(2):
        cli(*RANKED, "train.py", expect=1)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (("--metric", "train_loss", "--mode", "min"), "metric was val_loss and is now train_loss"),
        ((*RANKED, "--metric-regex", "_loss=(9)"), "metric-regex is new"),
        ((*RANKED, "--scheduler", "asha(max_t=2)"), "max_t is new"),
    ],
)
def test_scores_that_were_read_in_another_way_are_not_reused(cli, change, told):
    command = ("--param", "lr=1", "train.py", "--lr={lr}")
    cli(*RANKED, *command)
    assert told in cli(*change, *command, expect=2).output


def test_trials_of_an_edited_script_are_told_of(cli, lab):
    cli(*RANKED, "--param", "lr=1", "train.py", "--lr={lr}")
    lab.write(f"{TRAIN}\n    print()", "train.py")
    output = cli(*RANKED, "--param", "lr=1,2", "train.py", "--lr={lr}").output
    assert "1 trial finished before the code was edited" in output


def test_what_a_script_prints_as_it_is_stopped_is_no_result(cli, lab):
    source = """
        import signal, sys

        signal.signal(signal.SIGTERM, lambda *_: sys.exit("val_loss=99"))
        print("val_loss=1")
        signal.pause()
        """
    lab.write(source, "train.py")
    cli(*RANKED, "--scheduler", "asha(max_t=1)", "train.py")
    assert (
        list(results()[0].metrics_dataframe["val_loss"])
        == [results()[0].metrics["val_loss"]]
        == [1]
    )


def test_a_script_that_starts_over_at_each_turn_is_told_so(cli, lab):
    lab.write("import time\nwhile True: print('val_loss=1'); time.sleep(0.05)", "train.py")
    output = cli(*RANKED, "--scheduler", "hyperband(max_t=3)", "--samples", 3, "train.py").output
    assert output.count("each turn starts from the top") == 1


@pytest.mark.parametrize("how", ["from runward import train", "from helper import train"])
def test_a_script_that_reports_is_ranked_on_that_alone(cli, lab, how):
    lab.write("from runward import train", "helper.py")
    lab.write(
        f"{how}\nfor x in (3, 2):\n    print('val_loss', -x)\n    train.report({{'val_loss': x}})",
        "own.py",
    )
    cli(*RANKED, "--", "python", "own.py")
    assert list(results()[0].metrics_dataframe["val_loss"]) == [3, 2]


def test_a_trial_can_be_a_group_whose_first_rank_gives_the_metric(cli, lab):
    lab.write("import os; print('val_loss', os.environ['WORLD_SIZE'] + os.environ['RANK'])", "g.py")
    cli(*RANKED, "--nproc-per-node", 3, "--", "python", "-u", "-m", "g")
    assert list(results()[0].metrics_dataframe["val_loss"]) == [30]


def test_resume_failed_runs_the_fixed_script_for_errored_trials_only(cli, lab):
    source = (
        "import sys; open('ran.mark', 'a').write(sys.argv[1] + '\\n'); print('val_loss', 1 / {})"
    )
    lab.write(source.format("int(sys.argv[1])"), "bug.py")
    done = cli(*RANKED, "--param", "x=0,1", "--", "python", "bug.py", "{x}")
    assert "runward resume sweep --failed" in done.output
    lab.write(source.format(2), "bug.py")
    lab.cli("resume", "sweep")
    assert statuses() == ["ERRORED", "FINISHED"]
    lab.cli("resume", "sweep", "--failed")
    assert (statuses(), sorted(marks("ran"))) == (["FINISHED"] * 2, ["0", "0", "1"])


def test_printed_reports_keep_their_numbers_through_a_restart_of_a_state(cli, lab):
    lab.write(
        """
        import glob, os, signal
        from runward.train.torch import State
        from support import eventually

        state = State(count={}, save_every=2)
        for _ in state.batches(range(6), epochs=1):
            if state.step == 3 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                eventually(lambda: glob.glob("runs/sweep/*/manifests/*.json"))
                os.kill(os.getpid(), signal.SIGKILL)
            print("val_loss", state.step)
        """,
        "loop.py",
    )
    cli(*RANKED, "--", "python", "loop.py")
    table = results()[0].metrics_dataframe
    assert list(zip(table["training_iteration"], table["val_loss"], strict=True)) == [
        (n + 1, n) for n in range(6)
    ]
    assert set(table["attempt"]) == {1, 2}


def test_a_killed_sweep_goes_on(cli, lab):
    lab.write("echo $1 >> ran.mark; [ $1 = 1 ] || [ -e go ] || sleep 600; echo val_loss $1", "j.sh")
    words = [*RANKED, "--max-concurrent", 1, "--param", "x=1,2,3", "--", "sh", "j.sh", "{x}"]
    first = lab.start_cli("sweep", "--name", "sweep", *words)
    eventually(lambda: len(marks("ran")) == 2)
    os.kill(first.pid, signal.SIGKILL)
    first.wait()
    Path("go").touch()
    lab.cli("resume", "sweep")
    assert (statuses(), marks("ran")) == (["FINISHED"] * 3, ["1", "2", "2", "3"])


def test_in_python_it_is_a_trainable(cli):
    command = tune.Command(["python", "train.py", "--lr", "{opt/lr}"], metric_regex=r"9 \w+=(\S+)")
    grid = sweep(command, {"opt": {"lr": tune.grid_search([-1e-7, 2.0])}}, metric="v", mode="max")
    assert [result.metrics["v"] for result in grid] == [1e-7 + 1 / 3, 2 + 1 / 3]


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["--param", "lr=1", "--", "train.py", "{lrr}"], "did you mean {lr}?"),
        (["--", "train.py", "{epoch}"], "write {{epoch}}"),
        (["--param", "lr=1", "--", "train.py"], "put {lr} in the command"),
        (["--param", "trial=1", "--", "train.py", "{trial}"], "another name"),
        (["--metric", "x", "--", "train.py"], "a --mode for each --metric"),
        (["--scheduler", "asha", "--", "train.py"], "--scheduler needs to know what is better"),
        ([*RANKED, "--scheduler", "asha(max=3)", "--", "train.py"], "max_t"),
        ([*RANKED, "--metric-regex", "loss", "--", "train.py"], "needs one group"),
        (["--", "python", "absent.py"], "there is no script 'absent.py'"),
        (["--", "absent"], "there is no program 'absent'"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(cli, lab, words, told):
    assert told in cli(*words, expect=2).output
    assert not list(lab.storage.glob("*"))


@pytest.mark.parametrize(
    ("text", "values", "passed"),
    [
        ("2, 4 ,8", [2, 4, 8], "2 4 8"),
        ("[2,4]", [2, 4], "2 4"),
        ("1e-3,0.10,5.", [0.001, 0.1, 5.0], "1e-3 0.10 5."),
        ("true,False,null", [True, False, None], "true False null"),
        ("007,1_000,nan,'8',it's", ["007", "1_000", "nan", "8", "it's"], "007 1_000 nan 8 it's"),
        ("3.1,3.10", ["3.1", "3.10"], "3.1 3.10"),
        ('[1,2],{"a":1,"b":2},"x,y"', ["[1,2]", '{"a":1,"b":2}', "x,y"], '[1,2] {"a":1,"b":2} x,y'),
        ("choice(adam, sgd)", ["adam", "sgd"], "adam sgd"),
        ("tune.choice([1, 2.50])", [1, 2.5], "1 2.50"),
    ],
)
def test_values_keep_their_types_and_reach_the_script_as_typed(text, values, passed):
    parsed = Parameters.parse([f"x={text}"], has_grids=True)
    assert repr(parsed.space["x"].values) == repr(values)
    assert " ".join(filled(["{x}"], {"x": x}, parsed.spellings)[0] for x in values) == passed


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("x", "takes NAME=VALUES"),
        ("x=1,,2", "a value is missing"),
        ("x=uniform(0,1", r"a closing \) is missing"),
        ("x=logunifrom(1,2)", "did you mean 'loguniform'"),
        ("x=uniform(1)", "uniform.lower, upper.: missing"),
        ("x=uniform(0,2**8)", "2..8"),
        ("x=__import__('os')", "there is no __import__"),
    ],
)
def test_nothing_is_evaluated(text, told):
    with pytest.raises(UsageError, match=told):
        Parameters.parse([text], has_grids=True)
