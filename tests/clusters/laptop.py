"""A machine that reaches a sandbox's cluster over SSH, and shares no files with it.

It has a mount namespace of its own, in which another folder takes the place of the user's home.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from clusters.sandbox import UID, USER

_ENTER = (
    'mount --bind "$1" "$2" && cd "$2/project" && shift 2 && '
    f'exec setpriv --reuid={UID} --regid={UID} --clear-groups "$@"'
)


class Laptop:
    """`project` and `storage` are where the test sees its files. `workdir` is on the cluster."""

    def __init__(self, sshd, **cluster):
        self.sandbox = sandbox = sshd.sandbox
        self.home = Path(tempfile.mkdtemp(dir=sandbox.root)) / "home"  # Only root can enter there.
        shutil.copytree(sshd.config.parent, self.home / ".ssh")
        self.project, self.storage = self.home / "project", self.home / "runward_results"
        self.workdir = sandbox.folder()
        self.project.mkdir()
        subprocess.run(["chown", "-R", f"{UID}:{UID}", self.home], check=True)
        self.configure(**cluster)

    def configure(self, **cluster):
        settings = {"scheduler": "slurm", "host": "cluster", "workdir": str(self.workdir)}
        settings |= {"poll_interval_s": 0.3, "backoff_s": 0.2} | cluster
        lines = (f"{key} = {json.dumps(value)}" for key, value in settings.items())
        self.write("runward.toml", "\n".join(["[clusters.lab]", *lines]))

    def write(self, name, content=""):
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            content = textwrap.dedent(content).lstrip("\n").encode()
        path.write_bytes(content)
        for part in (path, *path.parents):
            if part.is_relative_to(self.project):
                os.chown(part, UID, UID)
        return path

    @property
    def copy(self):
        """The project on the cluster, where there is one run."""
        [path] = self.workdir.glob("projects/*/project")
        return path

    def popen(self, *argv, env=None, **options):
        home = self.sandbox.home
        identity = {"HOME": str(home), "USER": USER, "LOGNAME": USER}
        enter = ("unshare", "--mount", "sh", "-c", _ENTER, "sh", self.home, home)
        env = identity | (env or {})
        return self.sandbox.popen(*enter, *argv, root=True, env=env, **options)

    def runward(self, *arguments):
        return (sys.executable, "-m", "runward", *map(str, arguments))

    def on_login_node(self):
        """The processes of runward's that are neither in a job nor on the laptop."""
        listed = self.sandbox.admin("ps -A -ww -o args=").splitlines()
        modules = ("runward._controller.main", "runward._server.main")
        return [x for x in listed if str(self.workdir) in x and any(m in x for m in modules)]
