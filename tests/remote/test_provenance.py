"""A run that is launched over SSH has the laptop's commit, and the nodes' software."""

import json
import subprocess

from clusters.sandbox import UID
from tests.provenance.kit import commit


def test_show_gives_the_laptops_git_and_the_clusters_hosts_code_and_size(desk):
    first = commit(desk.project, {"train.py": "print(1)\n"})
    subprocess.run(["chown", "-R", f"{UID}:{UID}", desk.project], check=True)
    desk.write("train.py", "print(2)\n")
    desk.cli("run", "--on", "lab", "--name", "r", "train.py")
    desk.write("train.py", "print(3)\n")

    [made] = json.loads(desk.cli("status", "lab:r", "--json"))["provenance"]
    assert made == desk.export("r")["provenance"][0]
    assert (made["git"]["commit"], made["git"]["changed"]) == (first, ["train.py"])
    assert made["nodes"][0]["host"] == desk.export("r")["attempts"][0]["workers"][0]["host"]
    assert "msgspec" in made["environments"][0]["packages"]
    shown = desk.cli("show", "lab:r")
    assert first in shown
    assert "of code" in shown
    assert "+print(2)" in desk.cli("show", "lab:r", "--diff")
    desk.cli("show", "lab:r", "--code", "ran")
    assert (desk.project / "ran/train.py").read_text() == "print(2)\n"

    desk.configure(ssh_options=["-o", "ControlPath=none", "-o", "ProxyCommand=false"])
    shown = desk.cli("show", "lab:r")
    assert first in shown
    assert "its host is out of reach" in shown
