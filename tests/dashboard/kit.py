"""A real dashboard over real runs, which the tests here share."""

import http.client
import json
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from runward import runs
from support import MARK, Lab, eventually

TOKEN = "a-token-for-tests"
MARKUP = "<img src=x onerror=alert(1)>"
ODD_NAME = f"{MARKUP} #?%20&'\""

_SUBJECTS = Path(__file__).with_name("subjects.py")
_SERVER = """
import sys
from runward._cli import main

sys.addaudithook(lambda event, _: event == "pickle.find_class" and print("UNPICKLED", flush=True))
main(["dashboard", "--port", "0"])
"""


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


def address_of(server):
    """The port and the token that it printed."""
    pattern = r"http://127\.0\.0\.1:(\d+)/\?token=(\S+)\n"
    eventually(lambda: re.search(pattern, server.output) or server.process.poll() is not None)
    found = re.search(pattern, server.output)
    assert found, server.output
    return int(found[1]), found[2]


def request(port, path, method="GET", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=90)
    try:
        connection.request(method, path, headers=headers)
        reply = connection.getresponse()
        return Reply(reply.status, reply.headers, reply.read().decode())
    finally:
        connection.close()


def api(name, rest=""):
    return f"/api/runs/{quote(name)}{rest}"


class Site:
    def __init__(self, path):
        self.lab = Lab(path)
        self.storage = self.lab.storage
        self._env = {MARK: str(path), "RUNWARD_STORAGE": str(self.storage)}
        self.server = self.lab.start(
            sys.executable, "-c", _SERVER, RUNWARD_DASHBOARD_TOKEN=TOKEN, **self._env
        )
        self.port, _ = address_of(self.server)
        self.url = f"http://127.0.0.1:{self.port}"

    def make(self, subject, *arguments):
        """Call that function of `subjects.py`."""
        argv = [sys.executable, _SUBJECTS, self.lab.path, subject, *arguments]
        self.lab.start(*argv, **self._env).wait(0)

    def start_waiting(self, name):
        """A run that reports whatever number `feed` gives it."""
        self.make("waiting", name)
        run = runs.get(name, storage_path=self.storage)
        eventually(lambda: run.status == "RUNNING")
        return run

    def copy(self, name, new_name):
        return shutil.copytree(self.storage / name, self.storage / new_name)

    def feed(self, name, number):
        (self.lab.path / f"{name}.{number}.food").touch()

    def get(self, path, method="GET", **headers):
        return request(self.port, path, method, Authorization=f"Bearer {TOKEN}", **headers)

    def post(self, path, **headers):
        return self.get(path, "POST", **headers)

    def plots(self, name, query=""):
        plots = self.get(api(name, f"/plots{query}")).json["plots"]
        return {plot["title"]: plot for plot in plots}


def traces(plot, role):
    return [
        list(zip(trace["x"], trace["y"], strict=True))
        for trace in plot["traces"]
        if trace["role"] == role
    ]


def marks(plot, role):
    return [mark["x"] for mark in plot.get("marks", []) if mark["role"] == role]


def write_metrics(run, rows):
    (run / "metrics/rank-0.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(rows))
