"""`/metrics`, and the Grafana dashboard and alert rules against a real Prometheus."""

import json
import os
import re
import shutil
import tempfile
import time
from importlib.resources import files
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

from clusters.fixtures import unavailable
from runward import runs, train, tune
from runward._dashboard import prometheus
from runward._present.catalog import Catalog
from runward.jobs import Map
from support import eventually

MONITORING = Path(str(files("runward") / "_dashboard" / "monitoring"))
GRAFANA = json.loads((MONITORING / "grafana.json").read_text())
TOKEN = "a-token"


@pytest.fixture
def installed():
    if not (shutil.which("prometheus") and shutil.which("promtool")):
        unavailable("prometheus is not installed: run .ci/install-schedulers")


def start_draining():
    """A run that loses a worker, restarts, and then waits for the last of three validations."""

    def loop():
        for _ in range(1 if train.get_checkpoint() else 2):
            train.report({}, train.Checkpoint(tempfile.mkdtemp(dir=".")), validation=True)
        if train.get_checkpoint().path.endswith("1"):
            os.kill(os.getpid(), 9)

    def validate(checkpoint):
        while checkpoint.path.endswith("2") and not Path("go").exists():
            time.sleep(0.01)
        return {"accuracy": 1 / checkpoint.path.endswith(("0", "2"))}

    run = train.DataParallelTrainer(
        loop,
        run_config=train.RunConfig(name="live"),
        validation_config=train.ValidationConfig(validate),
    ).start()
    eventually(lambda: run.export()["detail"] == "workers done, 1 validation pending")
    return run


def run_sweep():
    """Of two trials, the second of which fails."""
    tune.Tuner(
        lambda config: [tune.report({"score": 1 / config["x"]}) for _ in range(2)],
        param_space={"x": tune.grid_search([1, 0])},
        run_config=tune.RunConfig(name="sweep"),
    ).fit()


def scrape(catalog):
    """Values by a series' name and its labels' values, those sorted by label."""
    families = text_string_to_metric_families(prometheus.exposition(catalog).decode())
    return {
        (sample.name.removeprefix("runward_"), *dict(sorted(sample.labels.items())).values()): (
            sample.value
        )
        for family in families
        for sample in family.samples
    }


def nonzero(series, *start):
    return {key[-1]: value for key, value in series.items() if key[: len(start)] == start and value}


def test_the_series_follow_a_run_through_the_death_of_its_controller(lab):
    run, catalog = start_draining(), Catalog(lab.storage)
    series = scrape(catalog)
    assert nonzero(series, "controller_state") == {"SHUTTING_DOWN": 1}
    assert nonzero(series, "runs", "train") == {"RUNNING": 1}
    assert len([key for key in series if key[0] != "runs"]) == 52
    assert series["attempts_total", "live"] == 2
    assert (series["failures_total", "lost", "live"], series["failures_total", "user", "live"]) == (
        1,
        0,
    )
    settled = {"VALIDATED": 1, "VALIDATION_FAILED": 1}
    assert nonzero(series, "validations") == settled | {"PENDING_VALIDATION": 1}
    assert series["validation_duration_seconds_count", "live"] == 2
    assert series["validation_duration_seconds_sum", "live"] > 0
    assert series["report_blocked_seconds_total", "live"] > 0
    draining = ("controller_state_seconds", "live", "SHUTTING_DOWN")
    assert scrape(catalog)[draining] > series[draining]

    os.kill(catalog.snapshot("live").journal.holder.pid, 9)
    assert run.wait() == "UNATTENDED"
    series = scrape(catalog)
    assert nonzero(series, "controller_state") == {"UNATTENDED": 1}
    assert scrape(catalog) == series, "time passes with no controller"

    (lab.path / "go").touch()
    run.resume()
    series = scrape(catalog)
    assert nonzero(series, "controller_state") == {"FINISHED": 1}
    assert nonzero(series, "validations") == settled | {"VALIDATED": 2}


def test_a_sweep_of_10_000_trials_has_as_many_series_as_one_of_2(lab):
    run_sweep()
    small, file = scrape(Catalog(lab.storage)), lab.storage / "sweep/journal/000001.jsonl"
    assert nonzero(small, "trials") == {"FINISHED": 1, "ERRORED": 1}
    *lines, ending = file.read_text().splitlines(keepends=True)
    trial = "".join(line for line in lines if line.startswith('{"run":"trial_00000"'))
    more = (trial.replace("trial_00000", f"trial_{index:05d}") for index in range(2, 10_000))
    file.write_text("".join([*lines, *more, ending]))
    large = scrape(Catalog(lab.storage))
    assert large.keys() == small.keys()
    assert len([key for key in large if key[0] != "runs"]) == 61
    assert nonzero(large, "trials") == {"FINISHED": 9999, "ERRORED": 1}
    assert (large["attempts_total", "sweep"], large["failures_total", "user", "sweep"]) == (
        10_000,
        1,
    )
    blocked = ("report_blocked_seconds_total", "sweep")
    assert large[blocked] == pytest.approx(9999 * small[blocked], abs=0) != 0


def test_a_map_has_its_tasks_and_its_workers_summed(lab):
    def task(item):
        while item == 3 and not Path("go").exists():
            time.sleep(0.01)
        return 1 / item

    run, catalog = Map(task, range(4), name="map", max_workers=1).start(), Catalog(lab.storage)
    eventually(lambda: nonzero(scrape(catalog), "tasks") == {"done": 2, "failed": 1, "running": 1})
    assert scrape(catalog)["workers", "map"] == 1
    (lab.path / "go").touch()
    assert run.wait() == "ERRORED"
    series = scrape(catalog)
    assert nonzero(series, "tasks") == {"done": 3, "failed": 1}
    assert (series["workers", "map"], series["attempts_total", "map"]) == (0, 1)
    assert len([key for key in series if key[0] != "runs"]) == 32


def test_only_so_many_runs_have_series_but_all_are_counted(lab):
    train.DataParallelTrainer(lambda: None, run_config=train.RunConfig(name='a "run"\\')).fit()
    whole = Path(runs.find()[0].path, "journal/000001.jsonl").read_text()
    copies = {f"ended-{n}": whole for n in range(60)} | {"damaged": "nonsense\n"}
    copies |= {f"open-{n}": whole[:-1] for n in range(510)}
    for name, text in copies.items():
        (lab.storage / name / "journal").mkdir(parents=True)
        (lab.storage / name / "journal/000001.jsonl").write_text(text)
    series = scrape(Catalog(lab.storage))
    assert nonzero(series, "runs") == {"FINISHED": 61, "UNATTENDED": 510, "UNREADABLE": 1}
    names = [key[1] for key in series if key[0] == "attempts_total"]
    assert (len(names), sum(name.startswith("open") for name in names)) == (550, 500)
    assert 'a "run"\\' in names


def test_prometheus_scrapes_a_live_run_and_every_panel_has_data(lab, installed):
    dashboard = lab.start_cli("dashboard", "--port", 0, RUNWARD_METRICS_TOKEN=TOKEN)
    target = eventually(lambda: re.search(r"127\.0\.0\.1:\d+(?=/)", dashboard.output))[0]
    job = {"job_name": "runward", "authorization": {"credentials": TOKEN}}
    config = {
        "global": {"scrape_interval": "500ms"},
        "rule_files": [str(MONITORING / "alerts.yml")],
        "scrape_configs": [job | {"static_configs": [{"targets": [target]}]}],
    }
    lab.write(json.dumps(config), "prometheus.yml")
    server = lab.start(
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:0",
    )
    start_draining()
    run_sweep()
    server.wait_for("Server is ready")
    address = re.search(r'"Listening on" address=(\S+)', server.output)[1]

    def query(expression):
        expression = expression.replace("$run", ".+").replace("$__rate_interval", "1m")
        url = f"http://{address}/api/v1/query?{urlencode({'query': expression})}"
        with build_opener(ProxyHandler({})).open(url) as reply:
            return json.load(reply)["data"]["result"]

    eventually(lambda: query('count_over_time(runward_trials{status="ERRORED"}[1m]) > 1'))
    eventually(lambda: query('runward_controller_state{run="sweep", state="FINISHED"} == 1'))
    (state,) = query('runward_controller_state{run="live"} == 1')
    assert state["metric"]["state"] == "SHUTTING_DOWN"
    for panel in GRAFANA["panels"]:
        for target in panel["targets"]:
            assert query(target["expr"]), panel["title"]
            # A query with a default would have data even if its series were misspelt.
            assert all(map(query, re.findall(r"runward_\w+", target["expr"]))), panel["title"]

    (timeline,) = (panel for panel in GRAFANA["panels"] if panel["type"] == "state-timeline")
    names = timeline["fieldConfig"]["defaults"]["mappings"][0]["options"]
    rows = query(timeline["targets"][0]["expr"])
    shown = {row["metric"]["run"]: names[row["value"][1]]["text"] for row in rows}
    assert shown == {"live": "SHUTTING_DOWN", "sweep": "FINISHED"}

    (lab.path / "scraped").write_bytes(prometheus.exposition(Catalog(lab.storage)))
    lab.start("sh", "-c", "promtool check metrics <scraped").wait(0)


def test_the_alerts_fire_when_they_should(lab, installed):
    shutil.copy(MONITORING / "alerts.yml", lab.path)
    shutil.copy(Path(__file__).with_name("alerts_test.yml"), lab.path)
    lab.start("promtool", "check", "rules", "alerts.yml").wait(0).wait_for("3 rules")
    lab.start("promtool", "test", "rules", "alerts_test.yml").wait(0).wait_for("SUCCESS")
