"""Reading what the trackers have, with neither client in the test's own process."""

import sqlite3
import sys
from contextlib import closing
from types import SimpleNamespace

PRELUDE = """
import os
from runward import train, tune
from tests.train.kit import die, fit, is_open, open_gate, pass_gate, rank, saved, start
"""


class Store:
    """An MLflow store in SQLite."""

    def __init__(self, path):
        self.path = path

    def ask(self, query, *values):
        with closing(sqlite3.connect(self.path, timeout=30)) as database, database:
            return database.execute(query, values).fetchall()

    @property
    def runs(self):
        found = self.ask("select run_uuid, name, status from runs order by start_time")
        return [self._run(*row) for row in found]

    @property
    def statuses(self):
        return [run.status for run in self.runs]

    def _run(self, run_id, name, status):
        def rows(columns, table, order="key"):
            query = f"select {columns} from {table} where run_uuid = ? order by {order}"
            return self.ask(query, run_id)

        curves = {}
        for key, step, value in rows("key, step, value", "metrics", "step, timestamp"):
            curves.setdefault(key, []).append((step, value))
        params, tags = dict(rows("key, value", "params")), dict(rows("key, value", "tags"))
        return SimpleNamespace(
            id=run_id, name=name, status=status, params=params, tags=tags, curves=curves
        )


def sync(lab, server):
    """Upload the offline runs, as their user would."""
    folders = sorted(lab.path.glob("wandb/offline-run-*"))
    lab.start(sys.executable, "-m", "wandb", "sync", *folders, **server.env).wait(0)
    return list(server.runs.values())


def written(lab):
    """All the bytes in the folder of runs."""
    return b"".join(path.read_bytes() for path in lab.storage.rglob("*") if path.is_file())
