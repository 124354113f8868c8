"""Sending a project and a run's code to a cluster, and starting the run there."""

import itertools
import os
import sys
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from runward._model.errors import ChangedMeanwhileError, RunwardError, UsageError
from runward._model.spec import Function, Script, TrainSpec
from runward._protocol import remote as p
from runward._remote import mirroring
from runward._remote.connection import UnreachableError, connection_to
from runward._remote.pieces import pack
from runward._remote.project import Project, digest_of
from runward._remote.relocation import Relocation
from runward._remote.sites import name_there
from runward._store import files
from runward._store.checkpoints.pins import pinned
from runward._store.code.pickles import Code, Pickled, python_version
from runward._store.code.recording import Recorder
from runward._store.code.selection import root_of
from runward._store.code.source import Source
from runward._store.code.starting import StartingFiles
from runward._store.folder import is_url
from runward._store.intent import Intent
from runward._store.mirror import Site, site_of

MAX_TRIES = 5
LISTINGS = 64
PATIENCE_S = 60.0
"""How long a launch that has begun goes on trying after its connection has failed."""


def launch(intent: Intent, code: Sequence[Code]) -> p.Started:
    """Returns once a controller there holds the run, and the run has a mirror here."""
    site, folder = site_of(intent.spec), intent.folder
    assert site is not None
    assert intent.spec is not None
    assert intent.spec.training is not None
    recorder = Recorder(intent, code)
    projects = _projects(intent.spec.training, site)
    _name_those_left("are taken for data", [name for each in projects for name in each.data])
    _name_those_left("may be secret", [name for each in projects for name in each.secrets])
    sending = _Sending(site, recorder, code, projects)
    connection = connection_to(site)
    try:
        started = connection.patiently(sending.run)
    except UnreachableError:
        if not sending.has_begun:
            raise
        try:
            started = connection.patiently(sending.run, PATIENCE_S, say)
        except RunwardError as error:
            raise RunwardError(
                f"{error}. The run may have started: see runward status {folder.handle}"
            ) from None
    for note in started.notes:
        say(f"warning: {note}")
    connection.patiently(lambda: mirroring.refresh(folder, site, is_new=True), PATIENCE_S, say)
    return started


def _name_those_left(why: str, names: Sequence[str]) -> None:
    if names:
        more = f" and {len(names) - 5} more" * (len(names) > 5)
        say(f"these {why}, and stay behind unless named as inputs: {', '.join(names[:5])}{more}")


def say(text: str) -> None:
    print(f"runward: {text}", file=sys.stderr, flush=True)


def _projects(training: TrainSpec, site: Site) -> list[Project]:
    """The working directory's project, and the user's other folders on Python's path."""
    cwd = training.origin.cwd
    roots = [root_of(cwd, cwd)]
    for entry in sorted(training.origin.sys_path, key=len):
        is_apart = not any(Path(entry).is_relative_to(root) for root in roots)
        is_own = os.path.isdir(entry) and os.stat(entry).st_uid == os.geteuid()
        if is_apart and is_own and "/." not in entry:
            roots.append(entry)
    inputs = [_input(name, cwd, roots) for name in site.inputs]
    projects: list[Project] = []
    for root in roots:
        try:
            projects.append(Project(root, [x for x in inputs if Path(x).is_relative_to(root)]))
        except UsageError as error:
            why = f"{root} is on Python's path, and so goes with the project, but " * bool(projects)
            raise UsageError(f"{why}{error}") from None
    if isinstance(training.task, Script) and os.path.isfile(script := training.task.argv[0]):
        for each in projects:
            name = os.path.relpath(os.path.abspath(script), each.root)
            if not name.startswith("../") and name not in each.files:
                raise UsageError(
                    f"{script} would stay behind, as it is ignored or hidden: name it as an input"
                )
    return projects


def _input(name: str, cwd: str, roots: Sequence[str]) -> str:
    """A name in runward.toml is meant from the project's root, wherever the command is typed."""
    spellings = [
        os.path.normpath(os.path.join(base, os.path.expanduser(name))) for base in (cwd, roots[0])
    ]
    if (path := next(filter(os.path.exists, spellings), None)) is None:
        raise UsageError(f"there is no input {name!r} in {cwd}")
    if not any(Path(path).is_relative_to(root) for root in roots):
        raise UsageError(
            f"the input {name!r} is outside the project, {roots[0]}: link to it from inside, and "
            "name the link"
        )
    return path


def _listings(projects: Mapping[str, Project]) -> dict[str, p.Listing]:
    """By their digests. A file's name decides which has it, so an edit changes only that one."""
    found: dict[int, p.Listing] = defaultdict(dict)
    for key, project in projects.items():
        for name, sent in sorted(project.described().items()):
            found[zlib.crc32(name.encode()) % LISTINGS][f"{key}/{name}"] = sent
    return {digest_of(msgspec.msgpack.encode(listing)): listing for listing in found.values()}


class _Sending:
    """One launch. Sent again after a lost reply, it is known by its token and starts nothing."""

    def __init__(
        self, site: Site, recorder: Recorder, code: Sequence[Code], projects: Sequence[Project]
    ) -> None:
        self._site, self._recorder = site, recorder
        self._intent = replace(recorder.intent, token=os.urandom(8).hex())
        self._projects = {"project": projects[0]} | {each.key: each for each in projects[1:]}
        self._pickles = [each for each in code if isinstance(each, Pickled)]
        self._starting = [each for each in code if isinstance(each, StartingFiles)]
        self._named = [text for each in code if isinstance(each, Source) for text in each.arguments]
        self._connection, self._numbers = connection_to(site), itertools.count()
        self.has_begun = False

    def run(self) -> p.Started:
        for _ in range(MAX_TRIES - 1):
            with suppress(ChangedMeanwhileError):
                return self._try()
        return self._try()

    def _try(self) -> p.Started:
        intent, site, listings = self._intent, self._site, _listings(self._projects)
        name = name_there(site, intent.folder)
        compare = p.Compare(name, intent.token or "", intent.fresh, tuple(listings))
        compared = self._connection.ask(compare, p.Compared)
        self.has_begun = True
        self._check_python(compared.python)
        if compared.incomplete:
            self._send([listings[digest] for digest in compared.incomplete])
        places = {each.root: f"{compared.place}/{key}" for key, each in self._projects.items()}
        moved = Relocation(places | {f"ssh://{site.name}/": "/"})
        request = p.Launch(
            msgspec.json.encode(moved.intent(intent)),
            tuple(f"{key}/{name}" for key, x in self._projects.items() for name in x.empty_folders),
            {x.name: self._upload(x.relocated(moved.pickled).chunks()) for x in self._pickles},
            tuple(map(moved.text, self._named)),
            {each.name: self._send_start(each) for each in self._starting},
            {name: self._upload([data]) for name, data in self._recorder.files().items()},
        )
        return self._connection.ask(request, p.Started)

    def _check_python(self, there: str) -> None:
        training = self._intent.spec.training if self._intent.spec else None
        is_function = training and isinstance(training.task, Function)
        if there != python_version() and (
            is_function or any(x.has_bytecode for x in self._pickles)
        ):
            raise UsageError(
                f"{self._site.name} has Python {there}, and this is {python_version()}. A function "
                "is sent as bytecode, which only the same version can run. Use one version on "
                "both, or put the code in a script for `runward run` or `runward sweep`"
            )

    def _send(self, listings: Sequence[p.Listing]) -> None:
        paths = {sent.digest: path for listing in listings for path, sent in listing.items()}
        for digest in self._connection.ask(p.FindMissing(tuple(paths)), list[str]):
            key, _, name = paths[digest].partition("/")
            number = self._upload_file(Path(self._projects[key].root, name))
            if self._projects[key].digest(name) != digest:
                raise ChangedMeanwhileError(f"{name} keeps changing while it is being sent")
            self._connection.tell(p.Upload(number, pack(b""), digest))
        for data in map(msgspec.msgpack.encode, listings):
            self._connection.tell(p.Upload(self._upload([data]), pack(b""), digest_of(data)))

    def _send_start(self, held: StartingFiles) -> str | dict[str, int | None]:
        """What the host can read itself doesn't pass through this machine."""
        source, there = held.source, f"ssh://{self._site.name}"
        if source.startswith(f"{there}/"):
            return source.removeprefix(there)
        if source.startswith("ssh://"):
            with tempfile.TemporaryDirectory() as scratch:
                held.copy_to(copy := Path(scratch, held.name))
                return self._upload_folder(copy)
        if is_url(source):
            return source
        try:
            with pinned(Path(source)):
                return self._upload_folder(Path(source))
        except OSError as error:
            raise RunwardError(f"can't send {source} to start from: {error}") from None

    def _upload_folder(self, root: Path, prefix: str = "") -> dict[str, int | None]:
        """A link is sent as what it leads to."""
        sent: dict[str, int | None] = {}
        for name in files.without_drafts(files.names_below(root)):
            if name.endswith("/"):
                sent[prefix + name] = None
            elif (root / name).is_dir():
                sent |= self._upload_folder(root / name, f"{prefix}{name}/")
            elif (root / name).is_file():
                sent[prefix + name] = number = self._upload_file(root / name)
                self._connection.tell(p.Upload(number, pack(b"")))  # An empty file has no pieces.
            else:
                raise RunwardError(f"{root / name} is no plain file, so it can't be sent")
        return sent

    def _upload_file(self, path: Path) -> int:
        with path.open("rb") as file:
            return self._upload(iter(lambda: file.read(p.PIECE_BYTES), b""))

    def _upload(self, chunks: Iterable[bytes | memoryview]) -> int:
        number = next(self._numbers)
        for chunk in chunks:
            for at in range(0, len(chunk), p.PIECE_BYTES):
                self._connection.tell(p.Upload(number, pack(chunk[at : at + p.PIECE_BYTES])))
        return number
