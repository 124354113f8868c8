"""Which versions of the code made a run's results."""

from typing import NamedTuple

from runward._core.experiment import PROGRAM, SOURCE
from runward._core.history import Attempt, History
from runward._model.spec import JobSpec, MapSpec, TrainSpec
from runward._present.provenance import specs_of
from runward._store.code.contents import digest_of
from runward._store.folder import Folder
from runward._store.snapshot import Snapshot
from runward._values.fingerprint import digest


class Version(NamedTuple):
    main: str
    """A digest of the script, or of the file that has the function."""
    whole: str | None
    """A digest of the snapshot's modules too, if the run has one on this machine."""


def versions_of(snapshot: Snapshot) -> list[Version]:
    """In order. A run has several if it went on from a checkpoint after an edit."""
    if isinstance(spec := snapshot.settings, JobSpec):
        return [Version(digest(repr((spec.script, sorted(spec.contents.values())))), None)]
    roots = (specs_of(snapshot, attempt)[0] for attempt in _counting(snapshot.run))
    specs = [root.training for root in roots if root and root.training] or [spec]
    distinct = {(each.origin.source, _main(each)): each for each in specs}
    return list(dict.fromkeys(_version(each, snapshot.folder) for each in distinct.values()))


def _counting(run: History) -> list[Attempt]:
    """The attempts since the last that began with no checkpoint. A map keeps the work of all."""
    starts = [at for at, attempt in enumerate(run.attempts) if not attempt.checkpoint]
    return run.attempts if isinstance(run.spec, MapSpec) else run.attempts[max(starts, default=0) :]


def _main(spec: TrainSpec) -> str:
    own = spec.experiment
    return " ".join(own[key] for key in sorted(own) if key == SOURCE or key.startswith(PROGRAM))


def _version(spec: TrainSpec, folder: Folder) -> Version:
    if not spec.origin.source or not (copies := folder.code / spec.origin.source).is_dir():
        return Version(_main(spec), None)
    modules = sorted((file.name, digest_of(str(file))) for file in copies.rglob("*.py"))
    return Version(_main(spec), digest(repr((_main(spec), modules))))
