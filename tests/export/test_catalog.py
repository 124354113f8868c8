import shutil

import pytest

from runward import runs
from runward._present import catalog as catalog_module
from runward._present.catalog import Catalog, listing_of
from runward._store.snapshot import Snapshot
from tests.export.kit import cli, journal

ALL = ["restarted", "=hostile", "sweep", "map", "job"]


def listed(*options):
    return [line.split()[0] for line in cli("ls", *options).stdout.splitlines()[1:]]


def statuses(catalog):
    return {run.name: run.status for run in catalog.listings()}


def test_the_shortcut_for_ended_runs_agrees_with_reading_them_in_full(storage, monkeypatch):
    catalog = Catalog(storage)
    catalog.listings()
    runs.get("=hostile").resume()  # It fails again, in a second segment.
    in_full = [listing_of(Snapshot.read(catalog.folder(name))) for name in ALL]
    monkeypatch.delattr(catalog_module, "Snapshot")
    assert catalog.listings() == in_full
    assert in_full[1].last.attempt == 2


def test_a_run_that_has_not_changed_is_not_read_again(storage):
    catalog = Catalog(storage)
    assert all(a is b for a, b in zip(catalog.listings(), catalog.listings(), strict=True))
    assert catalog.snapshot("sweep") is catalog.snapshot("sweep")


def test_a_kept_catalog_sees_runs_come_and_go(storage):
    catalog = Catalog(storage)
    catalog.listings()
    shutil.rmtree(storage / "job")
    shutil.rmtree(storage / "sweep")
    (storage / "=hostile").rename(storage / "job")
    (storage / "no-run").mkdir()
    (storage / "notes.txt").touch()
    assert statuses(catalog) == {"restarted": "FINISHED", "map": "ERRORED", "job": "ERRORED"}
    assert catalog.snapshot("job").kind == "train"


@pytest.mark.parametrize(
    ("damage", "status", "detail"),
    [
        (lambda lines: [], "UNREADABLE", "line 1, is damaged"),
        (lambda lines: lines[:1], "UNREADABLE", "first record is missing"),
        (lambda lines: [*lines[:3], b"\xff\0\n", *lines[3:]], "UNREADABLE", "line 4, is damaged"),
        (lambda lines: [*lines[:-1], lines[-1][:-1]], "UNATTENDED", "no controller"),
    ],
)
def test_a_damaged_run_is_listed_as_such_until_it_is_mended(storage, damage, status, detail):
    catalog, file = Catalog(storage), journal(storage, "restarted")
    before, whole = statuses(catalog), file.read_bytes()
    file.write_bytes(b"".join(damage(whole.splitlines(keepends=True))))
    assert statuses(catalog) == before | {"restarted": status}
    assert detail in catalog.listings()[0].detail
    file.write_bytes(whole)
    assert statuses(catalog) == before


def test_ls_filters_by_status_and_kind(storage):
    assert listed() == ALL
    assert listed("--status", "errored") == ["=hostile", "map"]
    assert "2 tasks done, 3 failed" in cli("ls", "--kind", "map").stdout
    assert listed("--kind", "job", "--kind", "sweep") == ["sweep", "job"]
    assert listed("--kind", "train", "--status", "FINISHED") == ["restarted"]
    assert "There are no such runs" in cli("ls", "--status", "PAUSED").stdout


def test_ls_filters_by_age(storage):
    file = journal(storage, "job")
    created_at = runs.get("job").export()["created_at"]
    file.write_text(file.read_text().replace(repr(created_at), repr(created_at - 3 * 86_400), 1))
    journal(storage, "sweep").write_text("nonsense\n")
    assert listed("--newer-than", "2d") == ["restarted", "=hostile", "map"]
    assert listed("--older-than", "2d") == ["job"]
    assert listed("--older-than", "2d", "--newer-than", "60h") == []


def test_ls_refuses_a_hidden_state_and_an_age_with_no_unit(lab):
    assert "is not one of" in cli("ls", "--status", "SHUTTING_DOWN", expect=2).stderr
    assert "--newer-than takes an age" in cli("ls", "--newer-than", "5", expect=2).stderr
