"""When the scheduler or the way to it fails, the job is untouched and the run waits."""

import re
from contextlib import contextmanager
from itertools import pairwise

import pytest

from clusters.sshd import Sshd
from jobs.desk import ABORTED, FINISHED, Desk, gated
from support import eventually


def logins(sshd):
    return (sshd.sandbox.root / "sshd.log").read_text().count("Accepted publickey")


@contextmanager
def replaced(path, text):
    original = path.read_text()
    path.write_text(text)
    try:
        yield
    finally:
        path.write_text(original)


def test_a_run_pauses_while_slurm_is_down_and_goes_on_by_itself(on_slurm, slurm):
    on_slurm.configure(backoff_tries=2)
    with slurm.controller_stopped():
        controller = on_slurm.submit("echo once >>$desk/starts")
        on_slurm.until("PAUSED", "Unable to contact slurm controller")

    assert controller.wait(0).output.count("(try 1 of 2") == 1
    assert on_slurm.lines("starts") == ["once"]


def test_a_failed_or_empty_poll_changes_nothing(on_slurm):
    on_slurm.configure(backoff_tries=3, backoff_s=0.05)
    controller = on_slurm.submit(gated())
    on_slurm.wait_for_starts()
    for lie, told in (
        ("echo 'slurm_load_jobs error: Socket timed out' >&2; exit 1", "Socket timed out"),
        ("echo Welcome to the cluster", "doesn't understand"),
        ("exit 0", "has left no outcome"),
    ):
        on_slurm.shadow("squeue", lie)
        on_slurm.until("PAUSED", told)
        on_slurm.shadow("squeue", 'exec "$real" "$@"')
        on_slurm.until("RUNNING")
    on_slurm.release()

    controller.wait(0)
    assert on_slurm.lines("starts") == ["1"]
    assert len(on_slurm.jobs()) == 1


def test_a_job_runs_on_while_sshd_is_down_and_resume_carries_on(on_ssh, sshd):
    on_ssh.configure(backoff_tries=1, backoff_s=3600)
    controller = on_ssh.submit(gated("echo result >out"), "--output=out")
    controller.wait_for("begun")
    with sshd.stopped():
        on_ssh.until("PAUSED")
        on_ssh.release()
        eventually(lambda: not on_ssh.queue())
    assert on_ssh.export()["status"] == "PAUSED"
    on_ssh.cli("resume", "job")

    assert "done" in controller.wait(0).output
    assert on_ssh.lines("runs/job/outputs/out") == ["result"]
    assert on_ssh.lines("starts") == ["1"]


def test_an_abort_waits_for_sshd_to_come_back(on_ssh, sshd):
    on_ssh.configure(backoff_tries=3, backoff_s=0.1)
    controller = on_ssh.submit(gated())
    on_ssh.wait_for_starts()
    with sshd.stopped():
        on_ssh.start_cli("abort", "job")
        on_ssh.until("PAUSED", "cancelling job")
        assert len(on_ssh.queue()) == 1

    controller.wait(130)
    assert re.findall(r"could not cancel.*\(try (\d) of 3", controller.output)[:2] == ["1", "2"]
    assert (on_ssh.ending(), on_ssh.queue()) == (ABORTED, [])


@pytest.mark.parametrize(
    ("file", "told"),
    [("authorized_keys", "Permission denied"), ("known_hosts", "Host key verification failed")],
)
def test_a_refused_login_pauses_at_once_and_is_never_probed(on_ssh, sshd, file, told):
    quiet = on_ssh.write("ssh_config", f"LogLevel QUIET\nInclude {sshd.config}\n")
    on_ssh.configure(backoff_s=0.01, ssh_options=["-F", str(quiet)])
    on_ssh.shadow("ssh", '[ "$1" = -G ] || echo >>$desk/tries; exec "$real" "$@"')
    with replaced(sshd.config.with_name(file), ""):
        controller = on_ssh.submit("true")
        on_ssh.until("PAUSED", told)
        # That takes far longer than the backoff, so a probe would have been made by now.
        assert told in on_ssh.cli("status", "job").output
        assert len(on_ssh.lines("tries")) == 1
    on_ssh.cli("resume", "job")

    assert "try 1 of" not in controller.wait(0).output


def test_all_controllers_share_one_connection(on_ssh, sshd):
    before = logins(sshd)
    first = on_ssh.submit(gated())
    on_ssh.job_id()
    on_ssh.submit("echo result >out", "--output=out", name="second").wait(0)
    on_ssh.release()
    first.wait(0)

    assert logins(sshd) == before + 1


def test_one_query_serves_all_controllers_and_status_makes_none(on_slurm):
    on_slurm.configure(poll_interval_s=1)
    on_slurm.shadow("squeue", 'echo "$(date +%s.%N) $*" >>$desk/queries; exec "$real" "$@"')
    names = ("a", "b", "c")
    for starter in [on_slurm.submit(gated(), "--detach", name=name) for name in names]:
        starter.wait(0)
    ids = {on_slurm.job_id(name) for name in names}

    def times_of_shared_queries():
        queries = [re.match(r"(\S+) .*--jobs=(\S+)", line) for line in on_slurm.lines("queries")]
        times = [float(query[1]) for query in queries if set(query[2].split(",")) == ids]
        return times if len(times) >= 4 else None

    assert min(b - a for a, b in pairwise(eventually(times_of_shared_queries))) > 0.9

    on_slurm.write("spy/squeue", f"#!/bin/sh\ntouch {on_slurm.path}/spied\n").chmod(0o755)
    spying = f"{on_slurm.path}/spy:{on_slurm.env['PATH']}"
    status = on_slurm.start_cli("status", "a", PATH=spying).wait(0).output
    assert re.search(r"running on n\d; as of .* ago", status)
    assert not (on_slurm.path / "spied").exists()

    on_slurm.release()
    assert [on_slurm.until("FINISHED", name=name)["name"] for name in names] == list(names)


def test_a_connection_with_no_session_to_spare_is_no_lock_out(sandbox, lab):
    """As where a second factor is asked for: only the connection that is open lets anyone in."""
    desk = Desk(lab, "direct", sandbox, Sshd(sandbox, "MaxSessions 1").host)
    socket = f"-oControlPath={desk.path}/socket"
    desk.configure(ssh_options=[socket])
    hold = f"touch {desk.path}/held; until [ -e {desk.path}/go ]; do sleep 0.1; done"
    holder = desk.start(
        "ssh", socket, "-oControlMaster=yes", "-oControlPersist=60", "cluster", hold
    )
    eventually((desk.path / "held").exists)
    (sandbox.home / ".ssh/authorized_keys").unlink()
    calls = desk.count_calls("ssh")
    controller = desk.submit("echo done")
    eventually(lambda: calls() > 6)
    assert desk.export()["status"] == "SCHEDULING"
    desk.release()
    holder.wait(0)
    assert (sandbox.root / "sshd.log").read_text().count("[preauth]") == 1
    controller.wait(0)
    assert desk.ending() == FINISHED
