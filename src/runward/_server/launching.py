"""Starting a run that was planned on another machine."""

import fcntl
import os
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from runward._controller import main
from runward._model.errors import ChangedMeanwhileError, RunwardError
from runward._model.spec import SweepSpec, TrainSpec
from runward._protocol import remote as p
from runward._remote.pieces import unpack
from runward._server.copies import ProjectCopy
from runward._server.steering import may_hand_over, starting
from runward._store import files
from runward._store.code.contents import with_inputs
from runward._store.code.pickles import Code, python_version
from runward._store.code.source import Source
from runward._store.folder import Folder, check_name, is_run, storage
from runward._store.intent import Intent
from runward._store.journal.segments import holders


@dataclass
class _Received:
    """A pickle, which only the run's own processes will load."""

    name: str
    path: Path

    def save(self, folder: Folder) -> None:
        with self.path.open("rb") as file:
            files.write_new(folder.code / self.name, iter(lambda: file.read(p.PIECE_BYTES), b""))


class Launcher:
    """One launch. Until its last request, nothing changes but a folder of uploads."""

    def __init__(self, workdir: Path) -> None:
        self._projects = files.make_folder(workdir / "projects")
        self._uploads = Path(tempfile.mkdtemp(dir=self._projects, prefix=".uploads-"))
        self._trouble: OSError | None = None

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, *_: object) -> None:
        files.remove_tree(self._uploads)

    def compare(self, request: p.Compare) -> p.Compared:
        self._copies = {key: ProjectCopy(self._projects, key) for key in request.projects}
        self._manifests = {key: copy.manifest() for key, copy in self._copies.items()}
        copies = {
            key: p.Copy(str(copy.path), copy.digests(self._manifests[key]))
            for key, copy in self._copies.items()
        }
        return p.Compared(python_version(), copies)

    def receive(self, upload: p.Upload) -> None:
        """An upload has no reply, so `launch` tells of its failure."""
        try:
            files.append(self._uploaded(upload.number), unpack(upload.packed))
        except OSError as error:
            self._trouble = self._trouble or error

    def launch(self, request: p.Launch) -> p.Started:
        if self._trouble:
            raise RunwardError(f"the project can't be written on the cluster: {self._trouble}")
        folder = Folder(storage() / check_name("a run's name", request.name))
        intent = msgspec.json.decode(request.intent, type=Intent)
        with open(self._projects / ".lock", "ab") as lock:
            with suppress(OSError):  # A cluster's filesystem may have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            tokens = [each.token for each in holders(folder.journal)] if is_run(folder.path) else []
            if intent.token in tokens:
                return p.Started(len(tokens) - tokens.index(intent.token), {})
            notes = self._update(request)
            started = starting(folder, is_fresh=intent.fresh)
            self._start(folder, intent, request)
        tokens = [each.token for each in holders(folder.journal)]
        segment = len(tokens) - tokens.index(intent.token or "")
        return replace(started, segment=segment, notes=notes)

    def _update(self, request: p.Launch) -> tuple[str, ...]:
        for key, copy in self._copies.items():
            if _digests(copy.manifest()) != _digests(self._manifests[key]):
                raise ChangedMeanwhileError("another launch has just changed the project's copy")
        updates = (
            self._copies[key].update(x, self._uploaded) for key, x in request.changes.items()
        )
        return tuple(note for update in updates for note in update)

    def _start(self, folder: Folder, intent: Intent, request: p.Launch) -> None:
        spec = intent.spec
        assert isinstance(spec, TrainSpec | SweepSpec)
        training = spec.training
        os.chdir(files.make_folder(Path(training.origin.cwd)))
        origin = replace(training.origin, executable=sys.executable, python=python_version())
        code: list[Code] = [_Received(x, self._uploaded(n)) for x, n in request.pickles.items()]
        if origin.source:
            code.append(source := Source(origin, request.named))
            origin = replace(origin, source=source.name)
        training = replace(training, origin=origin, backend=as_from_here(training.backend))
        training = with_inputs(training, folder)
        spec = replace(spec, trial=training) if isinstance(spec, SweepSpec) else training
        hands_over = may_hand_over(None if intent.fresh else folder, training)
        main.detach(replace(intent, root=str(folder.root), spec=spec, hands_over=hands_over), code)

    def _uploaded(self, number: int) -> Path:
        return self._uploads / str(number)


def as_from_here(backend: dict[str, Any]) -> dict[str, Any]:
    """The settings of a batch backend, as if they had been given on the login node."""
    cluster = {
        key: x for key, x in backend["cluster"].items() if key not in ("host", "ssh_options")
    }
    return {key: value for key, value in backend.items() if key != "site"} | {
        "cluster": cluster,
        "python": os.path.expanduser(backend["python"]),
        "launcher": list(map(os.path.expanduser, backend.get("launcher", ()))),
    }


def _digests(manifest: dict[str, tuple[str, int, int]]) -> dict[str, str]:
    return {name: entry[0] for name, entry in manifest.items()}
