"""runward's files in the folders that a batch job has had outside its run's, here or on a host."""

import os
import re
from collections.abc import Iterator
from shlex import join, quote

from runward._batch import wrapper
from runward._batch.ssh import transport_for
from runward._core.tree import RunTree
from runward._model.errors import RunwardError
from runward._model.records import ROOT, Opened
from runward._model.spec import ClusterSpec, JobSpec
from runward._os.threads import run_to_end
from runward._store.folder import Folder, is_run, storage
from runward._store.journal.segments import Journal, first_holder, read_on
from runward._store.removal import OF_A_JOB
from runward._store.snapshot import Snapshot
from runward.schedulers import SchedulerError

NAMES_AT_ONCE = 100
"""A command has to fit into one word of the login shell's."""


def job_folders_of(snapshot: Snapshot) -> Iterator["JobFiles"]:
    """A job that was refused, and then submitted again under its name, has had several."""
    if snapshot.kind == "job":
        _, entries = read_on(snapshot.folder.journal, Journal(RunTree()))
        specs = (x.record.spec for x in entries if x.run == ROOT and isinstance(x.record, Opened))
        clusters = {x.folder: x.cluster for x in specs if isinstance(x, JobSpec) and x.folder}
        if not any(_is_copy(snapshot.folder, path) for path in clusters):
            yield from (JobFiles(cluster, path) for path, cluster in clusters.items())


def _is_copy(folder: Folder, job_folder: str) -> bool:
    """Whether the run after which a job's folder was named is still there, in another folder."""
    name = os.path.basename(job_folder).rpartition("-")[0]
    others = (Folder(home / name) for home in (folder.root.parent, storage()))
    return any(
        first_holder(each.journal) == first_holder(folder.journal)
        for each in others
        if is_run(each.root) and not each.root.samefile(folder.root)
    )


class JobFiles:
    """The scripts, logs and records in one such folder. What is in `work` is the job's own."""

    def __init__(self, cluster: ClusterSpec, path: str) -> None:
        self._transport, self._path = transport_for(cluster), path
        self._place = f"{cluster.host}:{os.path.normpath(path)}" if cluster.host else path
        self._mark = mark = os.urandom(16).hex()  # A login script may print too.
        self._transport.log_in()
        listed = self._run(f"""
            [ -r . ] || {{ echo "Permission denied" >&2; exit 1; }}
            for name in {wrapper.SCRIPT} attempt-* .*.direct*; do
                if [ -L "$name" ] || [ -d "$name" ]; then size=0
                elif [ -f "$name" ]; then size=$(wc -c <"$name") || exit
                else continue; fi
                echo "{mark} $size $name"
            done
        """)
        found = re.findall(rf"{mark} +(\d+) (.+)", listed)
        self._sizes = {name: int(size) for size, name in found if re.fullmatch(OF_A_JOB, name)}

    @property
    def freed_bytes(self) -> int:
        return sum(self._sizes.values())

    def delete(self) -> str | None:
        """A log may be a link to a file of the user's, which stays."""
        names = list(self._sizes)
        for at in range(0, len(names), NAMES_AT_ONCE):
            self._run(f"rm -rf -- {join(names[at : at + NAMES_AT_ONCE])}")
        empty = f"rmdir {wrapper.WORK}; cd - && rmdir -- {quote(self._path)}"
        said = self._run(f"{{ {empty}; }} >/dev/null 2>&1 || echo {self._mark}")
        return self._place if self._mark in said else None

    def _run(self, command: str) -> str:
        """In the folder. Clusters purge old files, so it may be gone."""
        path = quote(self._path)
        enter = f"[ -d {path} ] || exit 0; cd -- {path} || exit"
        try:
            return run_to_end(self._transport.run(f"{enter}\n{command}")).check().stdout
        except SchedulerError as error:
            raise RunwardError(f"can't clean the job's folder {self._place}: {error}") from None
