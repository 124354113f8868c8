import signal
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from clusters.fixtures import skip_if_unavailable
from clusters.ray import Ray
from clusters.s3 import S3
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


def test_ray_in_any_sandbox_stays_on_loopback_and_asks_no_cloud(sandbox: Sandbox) -> None:
    assert sandbox.env["RAY_USAGE_STATS_ENABLED"] == "0"
    assert sandbox.env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    for root in (False, True):
        config = sandbox.run("sh", "-c", "cat ~/ray_bootstrap_config.yaml", root=root).stdout
        assert config.split() == ["provider:", "type:", "local"]


def test_a_ray_node_has_its_own_files_and_takes_its_actors_down(ray_cluster: Ray) -> None:
    program = """
import getpass, os, sys, ray

@ray.remote(resources={"tape": 1})
class Tenant:
    def look(self, folders):
        return getpass.getuser(), *map(os.path.exists, folders)

ray.init()
tenant = Tenant.remote()
print(*ray.get(tenant.look.remote(sys.argv[1:])), *map(os.path.exists, sys.argv[1:]), flush=True)
input()
try:
    ray.get(tenant.look.remote([]))
except ray.exceptions.RayActorError:
    print("lost")
group = ray.util.placement_group([{"GPU": 2}] * 2, lifetime="detached")
Tenant.options(name="squatter", lifetime="detached").remote()
ray.get(group.ready())
"""
    ray_cluster.add_node("n3", {"CPU": 1, "tape": 1})
    folders = ray_cluster.folder(), ray_cluster.unshared_folder()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ray_cluster.popen("python", "-c", program, *folders, **pipes) as driver:
        assert driver.stdout.readline().split() == [USER, "True", "False", "True", "True"]
        with ray_cluster.node_down("n3"):
            assert "n3" not in ray_cluster.nodes()
            assert "lost" in driver.communicate("\n")[0].splitlines()
    assert ray_cluster.nodes()["n3"]["tape"] == 1
    assert ray_cluster.in_use()["actors"] == ["Tenant"]
    assert ray_cluster.in_use()["placement_groups"] == [[{"GPU": 2}, {"GPU": 2}]]

    ray_cluster.reset()
    assert not any(ray_cluster.in_use().values())
    cpus = {name: resources.get("CPU") for name, resources in ray_cluster.nodes().items()}
    assert cpus == {"head": None, "n1": 4, "n2": 4}


def test_s3_checks_keys_and_keeps_objects_through_an_outage(s3: S3) -> None:
    def python(code: str, **env: str) -> subprocess.CompletedProcess[str]:
        opening = f"import s3fs; fs = s3fs.S3FileSystem(); key = '{folder}/a/b'"
        return s3.sandbox.run("python", "-c", f"{opening}; {code}", env=s3.env | env)

    folder = s3.folder()
    assert python("fs.pipe(key, b'kept')").returncode == 0
    assert "PermissionError" in python("fs.pipe(key, b'')", AWS_SECRET_ACCESS_KEY="wrong").stderr
    with s3.stopped():
        assert not s3.sandbox.listens(urlsplit(s3.env["AWS_ENDPOINT_URL"]).port)
    assert python("print(fs.cat(key))").stdout == "b'kept'\n"
    assert s3.objects(folder) == ["a/b"]


@pytest.mark.parametrize(
    ("required", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)]
)
def test_a_missing_cluster_skips_unless_it_is_required(
    monkeypatch: pytest.MonkeyPatch, required: str, outcome: type[BaseException]
) -> None:
    monkeypatch.setenv("RUNWARD_REQUIRE_CLUSTERS", required)
    with pytest.raises(outcome, match=r"not installed|needs root"), skip_if_unavailable(), Absent():
        pass
