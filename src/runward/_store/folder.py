"""Where runs live, and where things are in a run's folder."""

import os
import time
from functools import cached_property
from pathlib import Path

from runward._model.errors import UsageError
from runward._model.records import ROOT
from runward._store import caches
from runward._store.files import names_in
from runward._store.mirror import Mirror, read_mirror

MAX_NAME_BYTES = 200
StrPath = str | os.PathLike[str]


class Folder:
    """A run's folder. A trial's is inside its sweep's, and shares the `root`'s journal and code."""

    def __init__(self, root: Path, run: str = ROOT) -> None:
        self.root, self.run = root, run
        self.path = root / run

    def of(self, run: str) -> "Folder":
        return Folder(self.root, run)

    @property
    def name(self) -> str:
        return self.root.name if self.run == ROOT else f"{self.root.name}/{self.run}"

    @property
    def handle(self) -> str:
        """What to type at the CLI to mean this run."""
        import shlex

        short = self.root.parent == storage() and not self.name.startswith("-")
        return shlex.quote(self.name if short else str(self.path))

    @cached_property
    def mirror(self) -> Mirror | None:
        """Set if the run is on another host. What can change of that is in `mirror_now`."""
        return self.mirror_now

    @property
    def mirror_now(self) -> Mirror | None:
        return read_mirror(self.root)

    @property
    def place(self) -> str:
        """Where the run's own files are."""
        return self.locate(".") if self.mirror else str(self.path)

    @property
    def journal(self) -> Path:
        return self.root / "journal"

    @property
    def code(self) -> Path:
        return self.root / "code"

    @property
    def provenance(self) -> Path:
        return self.root / "provenance"

    @property
    def results(self) -> Path:
        return self.root / "results"

    @property
    def requests(self) -> Path:
        return self.root / "requests"

    @property
    def controller_log(self) -> Path:
        return self.root / "controller.log"

    @cached_property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @cached_property
    def manifests(self) -> Path:
        return self.path / "manifests"

    @cached_property
    def inventory(self) -> Path:
        return self.path / "inventory"

    @cached_property
    def views(self) -> Path:
        return self.path / "views"

    @cached_property
    def staging(self) -> Path:
        return self.path / "staging"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def trackers(self) -> Path:
        """A trial's is inside its sweep's, so that one look tells whether any trial has one."""
        return self.root / "trackers" / self.run

    @property
    def errors(self) -> Path:
        return self.path / "error.txt"

    @property
    def job(self) -> Path:
        return self.path / "job"

    @property
    def mailbox(self) -> Path:
        return self.path / "mailbox"

    @property
    def outputs(self) -> Path:
        return self.path / "outputs"

    @property
    def polled(self) -> Path:
        """Touched whenever the scheduler answers about the job."""
        return self.path / "polled"

    def job_log(self, attempt: int, stream: str) -> Path:
        return self.logs / f"attempt-{attempt}.{stream}"

    def metrics(self, rank: int) -> Path:
        return self.path / "metrics" / f"rank-{rank}.jsonl"

    def rank_log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def validation_log(self, checkpoint: str) -> Path:
        return self.logs / f"validation-{checkpoint}.log"

    def locate(self, location: str) -> str:
        """Where a manifest's `location` is now: a path, or a URL."""
        if is_url(location):
            return location
        name = location.removeprefix("file://")
        if mirror := self.mirror:
            return f"ssh://{mirror.site.name}{Path(mirror.path, self.run, name)}"
        return str(self.path / name)


def is_url(path: StrPath | None) -> bool:
    return isinstance(path, str) and "://" in path and not path.startswith("file://")


def outside(path: str) -> str:
    """The `location` of files that are not in the run's folder."""
    return path if "://" in path else f"file://{path}"


def storage(path: StrPath | None = None) -> Path:
    """The folder of runs. Those whose checkpoints are at a URL are in the usual one."""
    path = None if is_url(path) else path
    return Path(absolute(path or os.environ.get("RUNWARD_STORAGE") or "~/runward_results"))


def absolute(path: StrPath) -> str:
    text = os.fspath(path).removeprefix("file://")
    if "://" in text:
        raise UsageError(f"a folder on a filesystem is needed here, not the URL {text!r}")
    return os.path.abspath(os.path.expanduser(text))


def check_name(what: str, name: object) -> str:
    if not isinstance(name, str):
        problem = "it isn't text"
    elif name in ("", ".", "..") or "/" in name:
        problem = "it must be one path component, with no '/'"
    elif not name.isprintable() or name != name.strip():
        problem = "it has an unprintable character, or a space at one end"
    elif len(name.encode()) > MAX_NAME_BYTES:
        problem = f"it is longer than {MAX_NAME_BYTES} bytes"
    else:
        return name
    raise UsageError(f"{what} can't be {name!r:.80}: {problem}")


def folder_for(name: str | None, storage_path: StrPath | None, stem: str) -> Folder:
    """The folder for a run that is about to start. With no name, it gets a new one."""
    stem = "".join(filter(str.isprintable, stem)).strip()[:40]
    name = name or f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    return Folder(storage(storage_path) / check_name("a run's name", name))


def is_run(path: Path) -> bool:
    first = path / "journal" / "000001.jsonl"
    if not os.path.exists(first):
        caches.revalidate(first)
    return os.path.exists(first)


def all_runs(home: Path) -> list[str]:
    return [name for name in names_in(home) if is_run(home / name)]
