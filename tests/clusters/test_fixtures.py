import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from clusters.fixtures import skip_if_unavailable
from clusters.sandbox import USER, Sandbox
from clusters.sshd import Sshd
from support import eventually


class Absent(Sandbox):
    programs = ("no-such-scheduler",)


def test_an_ordinary_user_runs_the_project_with_only_loopback(sandbox: Sandbox) -> None:
    code = "import getpass, psutil, runward; print(getpass.getuser(), *psutil.net_if_addrs())"
    assert sandbox.run("python", "-c", code).stdout.split() == [USER, "lo"]


def test_signals_reach_the_command(sandbox: Sandbox) -> None:
    script = "trap 'exit 7' INT; echo ready; while :; do sleep 0.1; done"
    with sandbox.popen("sh", "-c", script, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        for number in (signal.SIGSTOP, signal.SIGCONT, signal.SIGINT):
            process.send_signal(number)
    assert process.returncode == 7


def test_nothing_is_left_behind() -> None:
    with skip_if_unavailable(), Sandbox() as sandbox:
        before = set(psutil.Process().children(recursive=True))
        sandbox.admin("setsid sleep 600 >/dev/null 2>&1 &")
        sandbox.start("stalled", "sleep", "600")
        sandbox.daemons["stalled"].send_signal(signal.SIGSTOP)
        started = set(psutil.Process().children(recursive=True)) - before
    assert len(started) == 3
    assert not any(process.is_running() for process in started)
    assert not Path(sandbox.root).exists()


def test_stopping_sshd_cuts_open_connections(sshd: Sshd) -> None:
    ssh = ("ssh", sshd.host)
    with sshd.sandbox.popen(
        *ssh, "echo; cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as open_:
        open_.stdout.readline()
        with sshd.stopped():
            assert eventually(open_.poll, "the connection to drop") == 255
            assert "Connection refused" in sshd.sandbox.run(*ssh, "true").stderr
    assert sshd.sandbox.run(*ssh, "sinfo").returncode == 0


@pytest.mark.parametrize(
    ("required", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)]
)
def test_a_missing_cluster_skips_unless_it_is_required(
    monkeypatch: pytest.MonkeyPatch, required: str, outcome: type[BaseException]
) -> None:
    monkeypatch.setenv("RUNWARD_REQUIRE_CLUSTERS", required)
    with pytest.raises(outcome, match=r"not installed|needs root"), skip_if_unavailable(), Absent():
        pass
