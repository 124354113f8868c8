"""A user at work: a folder, a `runward.toml` that names the cluster `here`, and a shell."""

import json
import shutil
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil

from support import eventually
from workplace import Workplace

NAME = "job"
QUICK = {"poll_interval_s": 0.3, "backoff_s": 0.2}


class Desk(Workplace):
    """Runs are called `job` unless a test says."""

    def __init__(self, lab, scheduler, sandbox=None, host=None):
        super().__init__(lab, sandbox, NAME)
        self.scheduler, self.host = scheduler, host
        self.configure()

    def configure(self, **settings):
        settings = {"scheduler": self.scheduler, "host": self.host} | QUICK | settings
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in settings.items() if value]
        self.write("runward.toml", "".join(["[clusters.here]\n", *lines]))

    def shadow(self, program, lines):
        """Put shell lines ahead of a program on the PATH. They find it as "$real"."""
        start = f"#!/bin/sh\nreal={shutil.which(program)} desk={self.path}\n"
        path = self.write(f"bin/.{program}", start + textwrap.dedent(lines))
        path.chmod(0o755)
        path.replace(path.with_name(program))

    def count_calls(self, program):
        """Returns a function that says how often the program has been run since."""
        self.shadow(program, f'echo >>$desk/{program}.calls; exec "$real" "$@"')
        return lambda: len(self.lines(f"{program}.calls"))

    def submit(self, script, *options, name=NAME, args=(), **env):
        """Start `runward submit`. In the script, $desk is this folder."""
        if isinstance(script, str):
            script = "#!/bin/bash\n" + textwrap.dedent(script).lstrip("\n")
            script = script.replace("$desk", str(self.path))
        self.write(f"{name}.sh", script)
        options = ("--on", "here", "--name", name, *options)
        return self.start_cli("submit", *options, f"{name}.sh", *args, **env)

    def jobs(self, name=NAME):
        return [attempt["job"] for attempt in self.export(name)["attempts"] if attempt["job"]]

    def job_id(self, name=NAME):
        return eventually(lambda: (jobs := self.jobs(name)) and jobs[-1]["id"])

    def wait_for_starts(self, count=1):
        eventually(lambda: len(self.lines("starts")) >= count)

    def release(self):
        self.write("go")

    def queue(self):
        """What the scheduler itself has of the user's jobs."""
        if self.scheduler == "direct":
            return [process for process in self.lab.processes() if _is_directs(process)]
        commands = {"slurm": "squeue -h -o %F", "sge": "qstat | tail -n +3"}
        return self.shell(commands[self.scheduler]).splitlines()

    def recorded_exit(self, job_id):
        """The exit status in the scheduler's own books."""
        commands = {
            "slurm": rf"scontrol -o show job {job_id} | sed 's/.* ExitCode=\([0-9]*\).*/\1/'",
            "sge": f"qacct -j {job_id} 2>/dev/null | awk '/^exit_status/ {{ print $2 }}'",
            "direct": f"tail -n 1 {self.storage}/{NAME}/job/.*.direct",
        }
        return int(eventually(lambda: self.shell(commands[self.scheduler])))

    def cancel(self, job_id):
        """As somebody else would, behind runward's back."""
        commands = {"slurm": "scancel", "sge": "qdel", "direct": "kill"}
        self.shell(f"{commands[self.scheduler]} {job_id.partition('-')[0]}")


def _is_directs(process):
    with suppress(psutil.Error):
        return "runward-keeper" in process.cmdline() or "RUNWARD_DIRECT_JOB_ID" in process.environ()
    return False


def gated(before=""):
    """A script that notes each start in the file `starts`, and runs until `release`."""
    return (
        f"{textwrap.dedent(before)}\n"
        'echo "$RUNWARD_ATTEMPT" >>$desk/starts; echo begun\n'
        "until [ -e $desk/go ]; do sleep 0.2; done; echo done\n"
    )


FINISHED = ("FINISHED", "SUCCESS")
ABORTED = ("ABORTED", "ABORTED")


def written_by_others(folder: Path):
    paths = (path for path in (folder, *folder.rglob("*")) if not path.is_symlink())
    return [path for path in paths if path.stat().st_mode & 0o022]
