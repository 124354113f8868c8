"""Starting a run that was planned on another machine."""

import os
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from runward._controller import main
from runward._model.errors import ChangedMeanwhileError, RunwardError
from runward._model.spec import WithWorkers
from runward._protocol import remote as p
from runward._remote.pieces import inside, unpack
from runward._server.copies import ProjectCopy, locked, note_run
from runward._server.received import Received
from runward._server.steering import may_hand_over, starting
from runward._store import files
from runward._store.code import recording
from runward._store.code.contents import with_inputs
from runward._store.code.pickles import Code, python_version
from runward._store.code.source import Source
from runward._store.code.starting import StartingFiles
from runward._store.folder import Folder, check_name, is_run, storage
from runward._store.intent import Intent
from runward._store.journal.segments import holders, read_journal


@dataclass
class _Pickle:
    """A pickle, which only the run's own processes will load."""

    name: str
    path: Path

    def save(self, folder: Folder) -> None:
        with self.path.open("rb") as file:
            pieces = iter(lambda: file.read(p.PIECE_BYTES), b"")
            files.write_new(folder.code / self.name, pieces, mode=files.PRIVATE_MODE)


class _SentFiles(StartingFiles):
    """A checkpoint to start from that has been uploaded. None stands for an empty folder."""

    def __init__(self, name: str, uploads: dict[str, Path | None]) -> None:
        super().__init__("the files that were sent", name)
        self._uploads = uploads

    def _copy(self, target: Path) -> None:
        files.make_folder(target)
        for name, upload in self._uploads.items():
            place = inside(target, name)
            files.make_folder(place.parent if upload else place)
            if upload:
                shutil.move(upload, place)


class Launcher:
    """One launch. Until its last request, no run and no copy changes."""

    def __init__(self, workdir: Path) -> None:
        self._projects = files.make_folder(workdir / "projects")
        self._uploads = Path(tempfile.mkdtemp(dir=self._projects, prefix=".uploads-"))
        self._received = Received(workdir / "received")
        self._trouble: OSError | None = None

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, *_: object) -> None:
        files.remove_tree(self._uploads)

    def compare(self, request: p.Compare) -> p.Compared:
        self._asked = request
        self._folder = Folder(storage() / check_name("a run's name", request.name))
        self._place = self._find_place()
        self._listings = {each: self._received.listing(each) for each in request.listings}
        incomplete = frozenset(each for each, found in self._listings.items() if found is None)
        return p.Compared(python_version(), str(self._place), incomplete)

    def find_missing(self, request: p.FindMissing) -> list[str]:
        return [each for each in request.digests if not self._received.has(each)]

    def receive(self, upload: p.Upload) -> None:
        """An upload has no reply, so `launch` tells of its failure."""
        try:
            files.append(self._uploaded(upload.number), unpack(upload.packed))
            if upload.digest and not self._trouble:
                self._received.keep(self._uploaded(upload.number), upload.digest)
        except OSError as error:
            self._trouble = self._trouble or error

    def launch(self, request: p.Launch) -> p.Started:
        if self._trouble:
            raise RunwardError(f"the project can't be written on the cluster: {self._trouble}")
        folder, intent = self._folder, msgspec.json.decode(request.intent, type=Intent)
        with locked(self._projects):
            tokens = [each.token for each in holders(folder.journal)] if is_run(folder.path) else []
            if intent.token in tokens:
                return p.Started(len(tokens) - tokens.index(intent.token), {})
            if self._find_place() != self._place:
                raise ChangedMeanwhileError("another launch has just taken this name")
            copy = ProjectCopy(self._place, self._received, self._uploads)
            with copy.updated(self._wanted(), request.empty_folders) as notes:
                started = starting(folder, is_fresh=intent.fresh)
                self._start(folder, intent, request)
            note_run(self._place, folder.root)
            sent = {x: self._uploaded(n).read_bytes() for x, n in request.provenance.items()}
            recording.save(folder, sent)
        tokens = [each.token for each in holders(folder.journal)]
        segment = len(tokens) - tokens.index(intent.token or "")
        return replace(started, segment=segment, notes=tuple(notes))

    def _wanted(self) -> p.Listing:
        wanted: p.Listing = {}
        for digest, known in self._listings.items():
            if (listing := known or self._received.listing(digest)) is None:
                raise ChangedMeanwhileError("files that were sent have gone from the cluster")
            wanted |= listing
        return wanted

    def _find_place(self) -> Path:
        """A run keeps its copy for life, and no other run's launch touches it."""
        if is_run(self._folder.path) and not self._asked.is_fresh:
            training = read_journal(self._folder.journal).tree.root.spec.training
            if training and (cwd := Path(training.origin.cwd)).is_relative_to(self._projects):
                return self._projects / cwd.relative_to(self._projects).parts[0]
        plain = re.sub(r"[^A-Za-z0-9_-]", "_", self._asked.name)[:60]
        return inside(self._projects, f"{plain}-{self._asked.token[:8]}")

    def _start(self, folder: Folder, intent: Intent, request: p.Launch) -> None:
        spec = intent.spec
        assert isinstance(spec, WithWorkers)
        training = spec.training
        own = training.start_from.code if training.start_from else ""
        if own and own not in request.starting and not (folder.code / own).exists():
            raise RunwardError(f"{folder.name} was deleted during the launch: launch it again")
        os.chdir(files.make_folder(Path(training.origin.cwd)))
        origin = replace(training.origin, executable=sys.executable, python=python_version())
        code: list[Code] = [_Pickle(x, self._uploaded(n)) for x, n in request.pickles.items()]
        code += (self._starting_files(name, given) for name, given in request.starting.items())
        if origin.source:
            code.append(source := Source(origin, request.named))
            origin = replace(origin, source=source.name)
        training = replace(training, origin=origin, backend=as_from_here(training.backend))
        training = with_inputs(training, folder)
        spec = spec.with_training(training)
        hands_over = may_hand_over(None if intent.fresh else folder, training)
        main.detach(replace(intent, root=str(folder.root), spec=spec, hands_over=hands_over), code)

    def _starting_files(self, name: str, given: str | dict[str, int | None]) -> StartingFiles:
        if isinstance(given, str):
            return StartingFiles(given, name)
        return _SentFiles(
            name, {x: None if n is None else self._uploaded(n) for x, n in given.items()}
        )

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
