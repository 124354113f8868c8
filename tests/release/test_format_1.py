"""Runs that the first release stored. Every later version must open them whole, and carry them on.

Never change the files in `format-1`, or what these tests expect of them, to fit new code.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from runward import __version__, runs, train, tune
from runward._protocol.mailbox import Mailbox
from runward._store.code.pickles import python_version
from runward._store.finding import find_run
from runward._store.format_1.python import with_current_python
from runward._store.snapshot import Snapshot

STORED = Path(__file__).with_name("format-1")
MADE_IN = "/tmp/runward-format-1/runs"
NAMES = sorted(path.name for path in STORED.iterdir() if (path / "journal").exists())


@pytest.fixture(autouse=True)
def copies(lab):
    shutil.copytree(STORED, lab.storage)


def as_if_made_here(lab, name):
    """Its code is pickled by name, so any Python that finds this checkout can run it."""
    journal = max((lab.storage / name / "journal").glob("0*.jsonl"))
    text = journal.read_text().replace(MADE_IN, str(lab.storage))
    header, opened, *rest = text.splitlines(keepends=True)
    entry = json.loads(opened)
    spec = entry["record"]["spec"]
    here = {"cwd": str(lab.path), "sys_path": sys.path, "python": python_version()}
    spec.get("trial", spec)["origin"] |= here
    journal.write_text("".join([header, json.dumps(entry), "\n", *rest]))


def assert_holds(now, then, where=()):
    """Fields may have been added, and a `detail` may be worded anew."""
    if isinstance(then, dict):
        for key in then.keys() - {"detail", "polled_at"}:
            assert_holds(now[key], then[key], (*where, key))
    elif isinstance(then, list):
        for at, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, (*where, at))
    else:
        assert now == then, where


@pytest.mark.parametrize("with_summaries", [True, False])
@pytest.mark.parametrize(("flags", "file"), [([], "state.jsonl"), (["--metrics"], "metrics.jsonl")])
def test_the_export_holds_all_that_it_did(lab, flags, file, with_summaries):
    for summary in () if with_summaries else lab.storage.glob("*/journal/summary.json"):
        summary.unlink()
    then = (STORED / file).read_text().replace(f'"{MADE_IN}', f'"{lab.storage}')
    now = lab.cli("export", *flags, *NAMES).output
    assert_holds(*([json.loads(line) for line in text.splitlines()] for text in (now, then)))


def test_they_are_listed_and_explained(lab):
    assert {run.name: run.status for run in runs.find()} == {
        **dict.fromkeys(["finished", "job"], "FINISHED"),
        **dict.fromkeys(["interrupted", "in_a_job", "sweep", "tuned"], "UNATTENDED"),
        "script": "ERRORED",
        "aborted": "ABORTED",
    }
    assert "ValueError: diverged" in lab.cli("why", "finished").output
    assert "step 4" in lab.cli("logs", "finished").output
    assert "working" in lab.cli("logs", "job").output


def test_a_finished_run_gives_its_result(lab):
    result = train.Result.from_path(lab.storage / "finished")
    assert result.metrics == {"loss": 0.15, "more": {"step": 4}, "score": 41}
    assert (result.config, result.return_value) == ({"lr": 0.6}, {"steps": 4})
    assert [metrics["score"] for _, metrics in result.best_checkpoints] == [31, 41]
    assert str(result.validation_failures["checkpoint_000001"]) == "ValueError: diverged"
    with result.checkpoint.as_directory() as folder:
        assert {file.name: file.read_text() for file in Path(folder).iterdir()} == {
            "step-0": "4",
            "step-1": "4",
        }


def test_an_interrupted_run_is_resumed_with_its_validations_and_callbacks(lab):
    as_if_made_here(lab, "interrupted")
    assert "warning" not in lab.cli("resume", "interrupted").output
    exported = lab.export("interrupted")
    assert exported["attempts"][-1]["checkpoint"] == "checkpoint_000002"
    assert [kept["metrics"]["score"] for kept in exported["checkpoints"]] == [31, 41]
    assert (lab.path / "diary.txt").read_text().split()[-1] == "FINISHED"


def test_a_sweep_is_resumed_with_its_search_and_its_scheduler(lab):
    as_if_made_here(lab, "sweep")
    results = tune.Tuner.restore(lab.storage / "sweep").fit()
    assert [(result.config["kind"], result.status) for result in results] == [
        ("good", "FINISHED"),
        ("poor", "FINISHED"),
        ("broken", "ERRORED"),
        ("long", "FINISHED"),
        ("good", "FINISHED"),
    ]
    assert results[1].metrics["training_iteration"] == 1
    assert results.get_best_result().metrics["score"] == 12
    assert results[-1].config["derived"] == 2 * results[-1].config["uniform"]


def test_a_sweep_is_resumed_with_optuna(lab):
    pytest.importorskip("optuna")
    as_if_made_here(lab, "tuned")
    lab.cli("resume", "tuned")
    assert [trial["status"] for trial in lab.export("tuned")["trials"]] == ["FINISHED"] * 3


def test_a_script_that_failed_under_two_controllers_is_fixed_and_resumed(lab):
    as_if_made_here(lab, "script")
    lab.write("print('fixed')", "train.py")
    assert "fixed" in lab.cli("resume", "script").output
    assert len(lab.export("script")["attempts"]) == 3


def test_an_aborted_run_is_resumed_from_its_url(lab):
    as_if_made_here(lab, "aborted")
    for manifest in lab.storage.glob("bucket/aborted/manifests/*.json"):
        manifest.write_text(manifest.read_text().replace(MADE_IN, str(lab.storage)))
    lab.cli("resume", "aborted")
    assert [kept["attempt"] for kept in lab.export("aborted")["checkpoints"]] == [1, 2, 2]


def test_what_a_job_s_agents_were_told_and_have_told_is_understood(lab):
    mailbox = Mailbox(lab.storage / "in_a_job/job_001/mailbox")
    assert (mailbox.brief.format, mailbox.brief.need.workers) == (1, 2)
    assert mailbox.orders.read()[0].order.spec.retention.keep == 2
    told = [getattr(item.message, "news", None) for item in mailbox.news.read()]
    assert [news.manifest.index for news in told if hasattr(news, "manifest")] == [0, 1, 2]


def test_new_jobs_get_this_python_if_the_stored_one_has_an_old_runward(lab):
    spec = Snapshot.read(find_run("in_a_job")).training

    def python_for(version):
        stored = lab.write(f"#!/bin/sh\necho {version}", "python")
        stored.chmod(0o755)
        origin = replace(spec.origin, executable=str(stored))
        old = replace(spec, origin=origin, backend=spec.backend | {"python": str(stored)})
        return with_current_python(old).backend["python"]

    assert python_for("0.1.0") == sys.executable
    assert python_for(__version__) == str(lab.path / "python")
