"""Two hosts and one run, on storage that each host sees through caches of its own."""

import json
import signal
import sys

import pytest

from backends.kit import IMPORTS, OnLocal
from clusters.fixtures import skip_if_unavailable
from clusters.lagging import lagging_view
from support import eventually

pytestmark = pytest.mark.parametrize("lag_s", [3, 30])

PROGRAM = """
from runward._store import caches, holder
from runward._store.journal import lease

holder._this_host = lambda: os.environ["HOST"]
lease.STALE_S = float(os.environ.get("STALE_S", 15))
if os.environ.get("BLIND"):
    caches.revalidate = lambda path: None

def loop():
    host = os.environ["HOST"]
    for step in range(saved_step() + 1, 9):
        if step in (3, 6):
            pass_gate(f"{host}{step}")
        save(step)
        note("commits", json.dumps([host, step]))

if sys.argv[1:]:
    from runward._cli import main
    main()
train.DataParallelTrainer(loop, run_config=train.RunConfig("run")).fit()
"""


class Hosts(OnLocal):
    def __init__(self, lab, sandbox, lag_s):
        super().__init__(lab, sandbox)
        self.storage = sandbox.folder()
        with skip_if_unavailable():
            self._views = {host: lagging_view(sandbox, self.storage, lag_s) for host in "AB"}
        self.write("main.py", IMPORTS + PROGRAM)

    def on(self, host, *command, **env):
        env |= {"HOST": host, "RUNWARD_STORAGE": str(self._views[host])}
        return self.start(sys.executable, "main.py", *command, **env)

    def steps(self):
        return [step for step, _ in self.checkpoints()]


@pytest.fixture
def hosts(lab, sandbox, lag_s):
    return Hosts(lab, sandbox, lag_s)


def test_a_live_run_is_not_taken_over_and_obeys_the_other_host(hosts):
    first = hosts.on("A")
    hosts.at_gate("A3")
    assert "RUNNING" in hosts.on("B", "status", "run").wait(0).output
    assert "is already running" in hosts.on("B", STALE_S="5").wait(1).output
    assert "ABORTED" in hosts.on("B", "abort", "run").wait(0).output
    first.wait(1)
    assert len(list(hosts.storage.glob("run/journal/*.jsonl"))) == 1


def test_a_dead_run_is_resumed_from_a_host_that_saw_it_alive(hosts):
    first = hosts.on("A")
    hosts.at_gate("A3")
    hosts.on("B", "status", "run").wait(0)
    hosts.open_gate("A3")
    hosts.at_gate("A6")
    first.process.kill()
    first.wait()
    hosts.open_gate("B6")
    hosts.on("B", "resume", "run", STALE_S="1").wait(0)
    assert hosts.ending() == ("FINISHED", "SUCCESS")
    assert hosts.steps() == [step for _, step in hosts.notes("commits")] == list(range(1, 9))


@pytest.mark.parametrize("blind", ["", "yes"], ids=["refreshing", "with no refreshing"])
def test_a_stalled_controller_and_its_workers_are_fenced_and_lose_no_commit(hosts, blind):
    first = hosts.on("A", BLIND=blind)
    hosts.at_gate("A3")
    hosts.on("B", "status", "run").wait(0)
    hosts.open_gate("A3")
    [worker] = hosts.at_gate("A6")
    eventually(lambda: hosts.steps() == [1, 2, 3, 4, 5])
    first.process.send_signal(signal.SIGSTOP)
    second = hosts.on("B", STALE_S="1", BLIND=blind)
    hosts.at_gate("B6")

    hosts.open_gate("A6")
    eventually(lambda: not hosts.alive([worker]), "the old worker to end")
    first.process.send_signal(signal.SIGCONT)
    assert "another controller has taken over run" in first.wait(1).output
    hosts.open_gate("B6")
    second.wait(0)
    assert hosts.notes("commits") == [["AB"[step > 5], step] for step in range(1, 9)]
    assert hosts.steps() == list(range(1, 9))
    segments = sorted(hosts.storage.glob("run/journal/*.jsonl"))
    header = json.loads(segments[1].read_text().partition("\n")[0])
    assert header["previous_end"] == segments[0].stat().st_size
