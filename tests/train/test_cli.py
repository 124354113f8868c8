import re

import pytest

from runward import train
from support import eventually
from tests.train.kit import fit, open_gate, pass_gate, rank, saved, start


def test_ls_lists_runs_oldest_first(lab):
    assert "There are no runs" in lab.cli("ls").output
    fit(lambda: None, name="zebra")
    start(lambda: 1 / 0, name="apple").wait()
    heading, first, second = lab.cli("ls").output.splitlines()
    assert heading.split() == ["NAME", "KIND", "STATUS", "AGE", "DETAIL"]
    assert first.split()[:3] == ["zebra", "train", "FINISHED"]
    assert re.match(r"apple +train +ERRORED .* rank 0 raised ZeroDivisionError", second)


def test_one_damaged_run_does_not_hide_the_others(lab):
    fit(lambda: None)
    (lab.storage / "bad" / "journal").mkdir(parents=True)
    (lab.storage / "bad" / "journal" / "000001.jsonl").write_text("nonsense\n" * 3)
    listing = lab.cli("ls", lab.storage).output
    assert re.search(r"bad +UNREADABLE", listing)
    assert re.search(r"run +train +FINISHED", listing)


def test_status_and_the_closing_summary_agree(lab, capsys):
    def loop():
        for loss in (1, 2):
            train.report({"loss": loss}, saved())

    result = fit(loop, checkpoint_score_attribute="loss", checkpoint_score_order="min")
    _, title, *summary = capsys.readouterr().err.splitlines()
    assert title.startswith("runward: run FINISHED in ")
    assert f"  best checkpoint  {result.best_checkpoints[-1][0].path}  loss=1" in summary
    assert f"  path             {result.path}" in summary
    shown, _, ledger = lab.cli("status", result.path).output.partition("\n\n")
    assert ledger.startswith("SPENT ON")
    assert shown.splitlines() == ["run  FINISHED  all workers returned", *summary]


def test_the_export_has_the_documented_fields(lab, pytestconfig):
    start(
        lambda: (train.report({}, saved(), validation=True), 1 / 0), validate=lambda _: 1 / 0
    ).wait()
    export = lab.export("run")
    assert (export["schema"], export["name"], export["kind"]) == (1, "run", "train")
    assert (export["status"], export["attended"]) == ("ERRORED", False)
    assert export["exit_code"]["status"] == 200
    (attempt,), (checkpoint,) = export["attempts"], export["checkpoints"]
    assert (attempt["failure"]["ranks"], attempt["failure"]["decision"]) == ([0], "not_retried")
    parts = (export, attempt, attempt["failure"], *attempt["workers"], checkpoint)
    page = (pytestconfig.rootpath / "docs/reference/export.md").read_text()
    assert [key for part in parts for key in part if f"`{key}`" not in page] == []


def test_why_gives_the_cause_the_decision_and_the_next_step(lab):
    def loop():
        train.get_checkpoint()
        train.report({}, saved())
        raise ValueError("bad shape")

    with pytest.raises(train.TrainingFailedError):
        fit(loop)
    output = lab.cli("why", "run").output
    parts = ("in loop", "\nValueError: bad shape", "Not retried", "Next: Fix the code", "error.txt")
    assert [output.index(part) for part in parts] == sorted(output.index(part) for part in parts)
    assert "It continues from checkpoint_000000" in output
    assert output.count("Traceback") == 1


def test_logs_show_every_source_or_one_rank(lab):
    def loop():
        print(f"hello from {rank()}", end="")
        train.report({}, saved(), validation=True)

    fit(loop, 2, validate=lambda _: print("checking") or {})
    assert lab.cli("logs", "run").output.splitlines() == [
        "[rank 0] hello from 0",
        "[rank 1] hello from 1",
        "[validation checkpoint_000000] checking",
    ]
    assert lab.cli("logs", "run", "--rank", 1).output == "hello from 1\n"
    assert "has no rank 2" in lab.cli("logs", "run", "--rank", 2, expect=2).output


def test_logs_can_follow_a_run_to_its_end(lab):
    start(lambda: (print("before"), pass_gate("go"), print("after")))
    follower = lab.start_cli("logs", "run", "-f")
    follower.wait_for("before")
    open_gate("go")
    assert follower.wait(0).output == "[rank 0] before\n[rank 0] after\n"


@pytest.mark.parametrize(("status", "code"), [("FINISHED", 0), ("ERRORED", 1), ("ABORTED", 130)])
def test_wait_exits_as_the_run_ended(lab, status, code):
    run = start(lambda: 1 / int(pass_gate("divisor")))
    waiter = lab.start_cli("wait", "run")
    eventually(lambda: run.status == "RUNNING")
    if status == "ABORTED":
        lab.cli("abort", "run")
    open_gate("divisor", int(status == "FINISHED"))
    assert waiter.wait(code).output.startswith(f"run  {status}")


def test_abort_leaves_a_finished_run_as_it_is(lab):
    fit(lambda: None)
    assert lab.cli("abort", "run").output.startswith("run  FINISHED")


@pytest.mark.parametrize("command", ["status", "why", "logs", "wait", "abort"])
def test_an_unknown_run_is_a_usage_error_in_one_line(lab, command):
    (line,) = lab.cli(command, "nothing", expect=2).output.splitlines()
    assert line.startswith("runward: there is no run 'nothing'")
