import os
import re
import shutil
import signal
import sys

import psutil
import pytest

from runward import runs
from runward._dashboard import listing
from runward._dashboard.paging import page_of
from runward._dashboard.query import Query
from runward._dashboard.steering import buttons_for
from runward._dashboard.storage import Storage
from runward._present.catalog import Listing
from runward._store.journal.segments import read_journal
from support import eventually
from tests.dashboard.kit import ODD_NAME, api, marks, traces


def controller_of(site, name):
    return read_journal(site.storage / name / "journal").holder.pid


def test_the_list_has_every_run_even_beside_a_damaged_one(site):
    listed = {run["name"]: run for run in site.get("/api/runs").json}
    assert (listed["damaged"]["status"], listed["damaged"]["needs_a_person"]) == (
        "UNREADABLE",
        True,
    )
    for name in ("restarted", "sweep", ODD_NAME):
        exported = site.get(api(name)).json
        assert exported == runs.get(name, storage_path=site.storage).export()
        del listed[name]["needs_a_person"]
        assert listed[name].items() <= exported.items()
    assert "is damaged" in site.get("/runs/damaged").text


def test_the_list_is_filtered(site):
    def names(query):
        return [run["name"] for run in site.get(f"/api/runs?{query}").json]

    sweeps = [run["name"] for run in site.get("/api/runs").json if run["kind"] == "sweep"]
    assert names("kind=sweep") == sweeps  # Other tests add sweeps to the site.
    assert "sweep" in sweeps
    assert names("status=errored") == names("q=valueERROR+img") == [ODD_NAME]


def test_those_that_need_a_person_come_first_until_an_error_is_old():
    now = 10 * listing.ERROR_IS_NEWS_S
    statuses = ["UNATTENDED", "PAUSED", "ERRORED", "RUNNING", "FINISHED"]
    found = [Listing(s, s, "", created_at=at, updated_at=now) for at, s in enumerate(statuses)]
    found.append(Listing("old", "ERRORED", "", created_at=9, updated_at=9))
    order = [run.name for _, run in listing.select(found, Query(), now)]
    assert order == ["ERRORED", "PAUSED", "UNATTENDED", "RUNNING", "old", "FINISHED"]


def test_a_page_past_the_end_is_the_last():
    assert page_of(range(250), 2).rows == range(100, 200)
    assert (page_of(range(250), 9).rows, page_of(range(250), 9).has_next) == (
        range(200, 250),
        False,
    )


@pytest.mark.parametrize("query", ["page=x", "rank=-1", "order=up", "q=" + "x" * 1001])
def test_a_wrong_query_is_refused(site, query):
    assert site.get(f"/?{query}").status == 400


def test_a_folder_whose_name_is_no_text_does_not_break_the_list(site):
    folder = shutil.copytree(site.storage / "restarted", site.storage / os.fsdecode(b"caf\xe9"))
    try:
        assert ">caf?<" in site.get("/").text
        assert folder.name in [run["name"] for run in site.get("/api/runs").json]
    finally:
        shutil.rmtree(folder)


def test_plots_mark_restarts_validations_and_nan(site):
    plots = site.plots("restarted")
    assert list(plots) == ["loss", "odd", "accuracy"]
    assert traces(plots["loss"], "kept") == [[(report, report) for report in range(1, 7)]]
    assert traces(plots["loss"], "lost") == [[(2, 2), (3, 3), (4, 4)]]
    assert traces(plots["loss"], "validation") == []
    assert marks(plots["loss"], "restart") == [2.5]
    assert marks(plots["odd"], "not-finite") == [5]
    assert traces(plots["accuracy"], "validation") == [[(2, 0.2), (6, 0.6)]]
    zoomed = site.plots("restarted", "?rank=1&first=5&last=6")
    assert traces(zoomed["loss"], "kept") == [[(5, 15), (6, 16)]]


def test_a_sweep_is_plotted_by_trial_and_against_what_was_searched(site):
    plots = site.plots("sweep")
    assert list(plots) == ["score of each trial", "score against rate", "score against size"]
    curves, by_rate, by_size = plots.values()
    assert traces(curves, "best") == [[(1, 100), (2, 200), (3, 300)]]
    assert len(traces(curves, "trial")) == 2
    assert by_rate["labels"] == ["1", "9", "100"]
    assert traces(by_rate, "best-dot") == [[(2, 300)]]
    assert [by_size["labels"][x] for x in marks(by_size, "failed")] == ["huge"]
    assert "steps of each trial" in site.plots("sweep", "?metric=steps")
    assert marks(site.plots("sweep", "?metric=odd")["odd against rate"], "not-finite") == [1]


def test_a_long_log_shows_its_end_and_is_served_whole(site):
    run = shutil.copytree(site.storage / "restarted", site.storage / "chatty")
    text = "".join(f"line {number}\n" for number in range(20_000))
    (run / "logs/rank-0.log").write_text(text)
    shown = re.search(r"data-follows>(.*?)</pre>", site.get("/runs/chatty").text, re.DOTALL)[1]
    assert text.endswith(f"\n{shown}\n")
    assert 60_000 < len(shown) < 70_000
    assert site.get(api("chatty", "/log?log=rank-0.log")).text == text


def test_a_batch_job_shows_its_id_and_output(site, lab):
    submit = ["submit", "--on", "direct", "--name", "batch", "--", "echo", "from the job"]
    lab.cli(*submit, RUNWARD_STORAGE=str(site.storage))
    page = site.get("/runs/batch").text
    assert f"job {site.get(api('batch')).json['attempts'][0]['job']['id']}" in page
    assert "from the job</pre>" in page


def test_what_does_not_apply_is_refused(site):
    assert site.post(api("restarted", "/resume")).status == 409
    assert site.post(api("sweep/trial_00003", "/resume")).status == 409
    assert site.post(api("restarted", "/delete")).status == 404
    assert site.get(api(ODD_NAME, "/resume")).status == 404


def test_steering_neither_blocks_the_server_nor_makes_it_a_controller(site):
    run = site.start_waiting("steered")
    first = controller_of(site, "steered")
    os.kill(first, signal.SIGSTOP)
    assert site.post(api("steered", "/pause")).status == 202
    assert "Pause…" in site.get("/runs/steered").text

    os.kill(first, signal.SIGKILL)
    eventually(lambda: 'data-use="unattended"' in site.get("/runs/steered").text)
    assert site.post(api("steered", "/resume")).status == 202
    eventually(lambda: run.status == "RUNNING")
    second = psutil.Process(controller_of(site, "steered"))
    assert site.server.pid not in [process.pid for process in (second, *second.parents())]
    assert "RUNWARD_DASHBOARD_TOKEN" not in second.environ()
    run.abort()


def test_a_resume_that_fails_says_why(site):
    run = shutil.copytree(site.storage / ODD_NAME, site.storage / "moved")
    try:
        journal = run / "journal/000001.jsonl"
        journal.write_text(re.sub(r'"cwd":"[^"]*"', '"cwd":"/no/such"', journal.read_text()))
        assert site.post(api("moved", "/resume")).status == 202
        eventually(lambda: "Could not resume" in site.get("/runs/moved").text)
        assert "/no/such, is gone" in site.get("/runs/moved").text
    finally:
        shutil.rmtree(run)


def test_resume_is_offered_only_where_it_can_help(lab):
    (lab.path / "buggy.py").write_text("raise ValueError")
    commands = {
        "script": ["run", "--name", "script", lab.path / "buggy.py"],
        "job": ["submit", "--on", "direct", "--name", "job", "--", "false"],
    }
    for started in [lab.start_cli(*command) for command in commands.values()]:
        started.process.wait()
    ended = {name: Storage(lab.storage).open(name) for name in commands}
    assert {snapshot.status for snapshot in ended.values()} == {"ERRORED"}
    offered = {name: buttons_for(snapshot) for name, snapshot in ended.items()}
    assert offered == {"script": ["resume"], "job": []}


@pytest.mark.parametrize("name", ["restarted", "sweep", "sweep/trial_00000"])
def test_a_page_says_what_made_the_run(site, name):
    section = site.get(f"/runs/{name}").text.partition('id="provenance"')[2]
    for text in (sys.executable, os.uname().nodename, "<dt>git</dt>", "runward show"):
        assert text in section.partition("</section>")[0]
