import csv
import io
import math

import pytest

from runward._model.checkpoints import CheckpointStatus
from runward._model.faults import Kind
from runward._model.jobs import Phase
from runward._model.retry import Verdict
from runward._model.states import HIDDEN, UNATTENDED, State
from runward._present.views import VIEWS
from tests.export.kit import SCHEMA, VALIDATOR, cli, exported, journal, parse

TRIALS = [f"sweep/trial_{index:05d}" for index in range(3)]
RUNS = ["restarted", "=hostile", "sweep", *TRIALS, "map", "job"]


def status(name):
    (whole,) = parse(cli("status", name, "--json").stdout)
    return whole


def table(*arguments):
    text = cli("export", "--metrics", "--format", "csv", *arguments).stdout
    return list(csv.DictReader(io.StringIO(text)))


def field_names(value):
    if isinstance(value, dict):
        yield from value
        free = ("config", "metrics", "packages", "package_commits", "variables")
        value = [item for key, item in value.items() if key not in free]
    if isinstance(value, list):
        for item in value:
            yield from field_names(item)


def test_every_run_is_exported_with_its_trials(storage):
    assert [line["name"] for line in exported() if line["type"] == "run"] == RUNS
    assert {line.get("run") or line["name"] for line in exported(TRIALS[1], "job")} == {
        TRIALS[1],
        "job",
    }


def test_the_lines_hold_what_status_does(storage):
    whole, (run, *rest) = status("restarted"), exported("restarted")
    assert [line["type"] for line in rest] == ["attempt", "worker", "worker"] * 2
    first, _ = whole.pop("attempts")
    assert run == whole | {"type": "run"}
    labels = {"schema": 1, "run": "restarted"}
    assert rest[2] == first.pop("workers")[1] | labels | {"type": "worker", "attempt": 1}
    assert rest[0] == first | labels | {"type": "attempt"}
    assert (rest[0]["failure"]["kind"], run["metrics"]) == ("lost", {"loss": "NaN"})


def test_the_schema_names_exactly_the_fields_of_real_output(storage):
    VALIDATOR.check_schema(SCHEMA)
    output = [*exported(), *exported("--metrics"), *map(status, [*RUNS, "map/worker_00000"])]
    named = {name for part in SCHEMA["$defs"].values() for name in part.get("properties", ())}
    # See tests/tune/test_own_rules.py and tests/dashboard/test_on_slurm.py.
    assert set(field_names(output)) == named - {"pareto_front", "array", "task", "exit_status"}


def test_a_map_has_its_counts_and_its_failures_with_their_items(storage):
    whole = status("map")
    (failure,) = whole["tasks"].pop("failures")
    counts = {"total": 5, "done": 2, "failed": 3, "running": 0, "waiting": 0, "rate": None}
    assert (whole["kind"], whole["ledger"], whole["tasks"]) == ("map", None, counts)
    assert (failure["count"], failure["items"]) == (3, ["0", "2", "4"])
    assert "ZeroDivisionError" in failure["message"]
    assert status("map/worker_00000")["ledger"] is None


@pytest.mark.parametrize(
    ("part", "field", "values"),
    [
        ("outline", "status", {*State, UNATTENDED} - HIDDEN),
        ("checkpoint", "status", CheckpointStatus),
        ("run", "kind", VIEWS),
        ("fault", "kind", Kind),
        ("failure", "decision", Verdict),
        ("job", "phase", {*Phase, None}),
    ],
)
def test_the_schema_lists_every_value(part, field, values):
    assert set(SCHEMA["$defs"][part]["properties"][field]["enum"]) == set(values)


def test_the_schema_allows_new_fields_but_not_wrong_ones(storage):
    for valid in (status("job"), exported("job")[0]):
        assert VALIDATOR.is_valid(valid | {"added_later": 1})
        kinds = ({"kind": "sweep"}, {"kind": "map"})
        for wrong in ({"status": "SHUTTING_DOWN"}, {"schema": 2}, {"array": [0]}, *kinds):
            assert not VALIDATOR.is_valid(valid | wrong)


def test_metrics_are_those_of_every_rank_and_validation(storage):
    lines = exported("--metrics", "restarted")
    assert [(x["type"], x.get("rank"), x["attempt"], x["metrics"]) for x in lines] == [
        ("report", 0, 1, {"loss": -0.5}),
        ("report", 0, 2, {"loss": "NaN"}),
        ("report", 1, 1, {"loss": -0.5}),
        ("report", 1, 2, {"loss": "NaN"}),
        ("validation", None, 1, {"loss": -0.5, "accuracy": 1.0}),
    ]


def test_csv_has_a_column_for_every_metric_of_every_run(storage):
    rows = table()
    assert len(rows) == len(exported("--metrics"))
    assert math.isnan(float(rows[1]["loss"]))
    assert {row["run"]: row["score"] for row in rows if row["score"]} == {
        TRIALS[1]: "1.0",
        TRIALS[2]: "0.5",
    }
    assert all(None not in (*row, *row.values()) for row in rows), "the rows are ragged"


def test_in_csv_formulas_stay_text_and_negative_numbers_stay_numbers(storage):
    first, second = table("=hostile")
    assert (first["run"], first["note"], first["a/b"]) == ("'=hostile", "'@SUM(A1)", "'-x")
    assert (first["'=1+1"], second["low"]) == ("-2", "-inf")
    assert (second["note"], second["late"]) == ("' +1,\n2", "[1, -Infinity]")
    assert first["metrics/time"] == "7" != first["time"]


def test_a_damaged_run_is_passed_over_unless_it_is_named(storage):
    journal(storage, "sweep").write_text("nonsense\n")
    result = cli("export")
    assert len([line for line in parse(result.stdout) if line["type"] == "run"]) == 4
    assert "sweep is left out" in result.stderr
    assert "is damaged" in cli("export", "sweep", expect=1).stderr


def test_reading_changes_nothing_and_needs_no_pickle(storage):
    def files():
        return {path: path.stat().st_mtime_ns for path in storage.rglob("*")}

    for pickle in storage.rglob("*.pickle"):
        pickle.write_text("not a pickle")
    before = files()
    assert all([exported(), exported("--follow", *RUNS), table(), cli("ls").stdout])
    assert files() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--format", "csv"], "add --metrics"),
        (["--metrics", "--follow"], "--follow is for state"),
        (["swep"], "did you mean 'sweep'"),
    ],
)
def test_bad_arguments_are_refused_before_any_output(storage, arguments, message):
    result = cli("export", "job", *arguments, expect=2)
    assert message in result.stderr
    assert not result.stdout
