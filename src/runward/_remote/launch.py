"""Sending a project and a run's code to a cluster, and starting the run there."""

import itertools
import os
import sys
from collections.abc import Iterable, Sequence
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
from runward._remote.project import Project, is_executable
from runward._remote.relocation import Relocation
from runward._remote.sites import name_there
from runward._store.code.pickles import Code, Pickled, python_version
from runward._store.code.selection import root_of
from runward._store.code.source import Source
from runward._store.intent import Intent
from runward._store.mirror import Site, site_of

MAX_TRIES = 5
PATIENCE_S = 60.0
"""How long a launch that has begun goes on trying after its connection has failed."""


def launch(intent: Intent, code: Sequence[Code]) -> p.Started:
    """Returns once a controller there holds the run, and the run has a mirror here."""
    site, folder = site_of(intent.spec), intent.folder
    assert site is not None
    assert intent.spec is not None
    assert intent.spec.training is not None
    projects = _projects(intent.spec.training, site)
    if large := [name for project in projects for name in project.large]:
        more = f" and {len(large) - 5} more" * (len(large) > 5)
        _say(
            f"these are large, and stay behind unless named as inputs: {', '.join(large[:5])}{more}"
        )
    sending = _Sending(site, replace(intent, token=os.urandom(8).hex()), code, projects)
    connection = connection_to(site)
    try:
        started = connection.patiently(sending.run)
    except UnreachableError:
        if not sending.has_begun:
            raise
        try:
            started = connection.patiently(sending.run, PATIENCE_S, _say)
        except RunwardError as error:
            raise RunwardError(
                f"{error}. The run may have started: see runward status {folder.handle}"
            ) from None
    for note in started.notes:
        _say(f"warning: {note}")
    connection.patiently(lambda: mirroring.refresh(folder, site), PATIENCE_S, _say)
    return started


def _say(text: str) -> None:
    print(f"runward: {text}", file=sys.stderr, flush=True)


def _projects(training: TrainSpec, site: Site) -> list[Project]:
    """The working directory's project, and any other folder from which code is imported."""
    cwd = training.origin.cwd
    roots = [root_of(cwd, cwd)]
    for entry in sorted(training.origin.sys_path, key=len):
        is_apart = not any(Path(entry).is_relative_to(root) for root in roots)
        if is_apart and os.path.isdir(entry) and "/." not in entry:
            roots.append(entry)
    inputs = [_input(name, cwd, roots) for name in site.inputs]
    projects = [Project(r, [x for x in inputs if Path(x).is_relative_to(r)]) for r in roots]
    if isinstance(training.task, Script) and os.path.isfile(script := training.task.argv[0]):
        for each in projects:
            name = os.path.relpath(os.path.abspath(script), each.root)
            if not name.startswith("../") and name not in each.files:
                raise UsageError(
                    f"{script} would stay behind, as git ignores it: name it as an input"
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


class _Sending:
    """One launch. Sent again after a lost reply, it is known by its token and starts nothing."""

    def __init__(
        self, site: Site, intent: Intent, code: Sequence[Code], projects: Sequence[Project]
    ) -> None:
        self._site, self._intent, self._projects = site, intent, projects
        self._pickles = [each for each in code if isinstance(each, Pickled)]
        self._named = [text for each in code if isinstance(each, Source) for text in each.arguments]
        self._connection, self._numbers = connection_to(site), itertools.count()
        self.has_begun = False

    def run(self) -> p.Started:
        for _ in range(MAX_TRIES - 1):
            with suppress(ChangedMeanwhileError):
                return self._try()
        return self._try()

    def _try(self) -> p.Started:
        keys = tuple(project.key for project in self._projects)
        compared = self._connection.ask(p.Compare(keys), p.Compared)
        self.has_begun = True
        self._check_python(compared.python)
        places = {each.root: compared.copies[each.key].path for each in self._projects}
        moved = Relocation(places | {f"ssh://{self._site.name}/": "/"})
        changes = {x.key: self._send(x, compared.copies[x.key].digests) for x in self._projects}
        pickles = {x.name: self._upload(x.chunks(moved.pickled(x.data))) for x in self._pickles}
        request = p.Launch(
            name_there(self._site, self._intent.folder),
            msgspec.json.encode(moved.intent(self._intent)),
            changes,
            pickles,
            tuple(map(moved.text, self._named)),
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

    def _send(self, project: Project, there: dict[str, str]) -> p.Changes:
        """What is no longer sent is removed once it differs here, so nothing there is stale."""
        written = {}
        for name, status in project.files.items():
            if (
                (digest := project.digest(name))
                and digest != there.get(name)
                and name.isprintable()
            ):
                with open(os.path.join(project.root, name), "rb") as file:
                    number = self._upload(iter(lambda: file.read(p.PIECE_BYTES), b""))
                written[name] = p.Sent(number, digest, is_executable(status))
        others = there.keys() - project.files.keys()
        return p.Changes(written, tuple(x for x in others if project.digest(x) != there[x]))

    def _upload(self, chunks: Iterable[bytes | memoryview]) -> int:
        number, is_empty = next(self._numbers), True
        for chunk in chunks:
            for at in range(0, len(chunk), p.PIECE_BYTES):
                self._connection.tell(p.Upload(number, pack(chunk[at : at + p.PIECE_BYTES])))
                is_empty = False
        if is_empty:
            self._connection.tell(p.Upload(number, pack(b"")))
        return number
