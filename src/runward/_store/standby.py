"""What the controllers that stand by in a run's batch jobs leave in the run's `standby` folder.

ready-JOB       that job's standby is alive
failed-JOB      it could not run
log-JOB         what it printed before it took over
pid-JOB         the process for which the job waits before it ends
follow-up-ID    a small job that waits in the queue for the run's other jobs to end
takeovers       how often standbys have taken over since the run last got any further
"""

from contextlib import suppress
from pathlib import Path

import msgspec

from runward._core.handover import Takeovers
from runward._store import caches, files
from runward._store.folder import Folder


class StandbyFolder:
    """None of these files is flushed. Losing one costs a needless job or an early UNATTENDED."""

    def __init__(self, folder: Folder) -> None:
        self.path = folder.root / "standby"

    def mark(self, kind: str, name: str) -> Path:
        return self.path / f"{kind}-{name}"

    def put(self, kind: str, name: str) -> None:
        files.make_folder(self.path)
        self.mark(kind, name).touch(files.FILE_MODE)

    def marked(self, kind: str) -> list[str]:
        caches.revalidate(self.mark(kind, ""))
        names = files.names_in(self.path)
        return [name.removeprefix(f"{kind}-") for name in names if name.startswith(f"{kind}-")]

    @property
    def takeovers(self) -> Takeovers:
        caches.revalidate(path := self.path / "takeovers")
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(path.read_bytes(), type=Takeovers)
        return Takeovers()

    @takeovers.setter
    def takeovers(self, count: Takeovers) -> None:
        files.replace(files.make_folder(self.path) / "takeovers", msgspec.json.encode(count))
