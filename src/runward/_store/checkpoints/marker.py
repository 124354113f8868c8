"""The marker file at a URL, which names the run that owns the URL."""

import glob
import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from runward._core import ownership
from runward._core.experiment import Part, described, setting_of
from runward._core.keys import experiment_without_keys
from runward._core.ownership import FRESH, Conflict, Owner, Refusal
from runward._model.errors import RunwardError, StorageError
from runward._model.records import ROOT
from runward._model.spec import TrainSpec
from runward._store.checkpoints.bucket import Bucket
from runward._store.checkpoints.remote import MARKER
from runward._store.folder import Folder, is_run
from runward._store.journal.segments import read_journal


def read(bucket: Bucket) -> Owner | None:
    """Return None if the marker is missing or empty."""
    data = bucket.read(MARKER)
    try:
        return msgspec.json.decode(data, type=Owner) if data else None
    except msgspec.DecodeError as error:
        message = f"{bucket.url}/{MARKER} is damaged ({error}). If the URL is this run's, delete it"
        raise StorageError(message) from None


def write(bucket: Bucket, owner: Owner) -> None:
    bucket.write(MARKER, msgspec.json.encode(owner))


def claimant(folder: Folder, spec: TrainSpec) -> Owner:
    experiment = experiment_without_keys(spec.experiment)
    return Owner(spec.token, experiment, os.uname().nodename, str(folder.root))


def fresh_urls(bucket: Bucket) -> list[str]:
    """Return the URLs of the runs that were started afresh under this name, oldest first."""
    return [f"{bucket.url}/{name}" for name in bucket.names_in("") if FRESH.fullmatch(name)]


def refusal(bucket: Bucket, owner: Owner | None, mine: Owner) -> Refusal | None:
    """A run that left neither a folder nor a checkpoint has nothing to protect."""
    if owner is None:
        return None
    lives_in = _other_folder(owner, mine)
    found = ownership.refusal(owner, mine, lives_in=lives_in)
    if found and found.why is Conflict.OTHER_EXPERIMENT and not lives_in:
        return found if has_checkpoints(bucket) else None
    return found


def is_held_by(owner: Owner, mine: Owner) -> bool:
    """A copy of a run's folder has its token too. One that was moved has left no run behind.

    If this host can't see where the owner was, the owner may still be there.
    """
    can_tell = owner.host == mine.host or os.path.isdir(os.path.dirname(owner.folder))
    return owner.token == mine.token and can_tell and not _other_folder(owner, mine)


def has_checkpoints(bucket: Bucket) -> bool:
    return any(re.match(r"([^/]+/)?manifests/", name) for name in bucket.files())


def _other_folder(owner: Owner, mine: Owner) -> str | None:
    """Find the owner's folder, if this host can see it. `fresh` may have moved it aside."""
    for path in (owner.folder, *glob.glob(f"{glob.escape(owner.folder)}.[0-9]*")):
        with suppress(OSError, RunwardError):
            if is_run(Path(path)) and os.path.realpath(path) != os.path.realpath(mine.folder):
                spec = read_journal(Folder(Path(path)).journal).tree.root.spec.training
                if spec and spec.token == owner.token:
                    return path
    return None


def told(url: str, refused: Refusal, changes: str) -> str:
    """Word a refusal's cause. It is here because agents, which can't use `_present`, refuse too."""
    whose = f"the run {refused.owner.folder} on {refused.owner.host}"
    return {
        Conflict.OTHER_EXPERIMENT: f"{url} belongs to another experiment, {whose}: {changes}",
        Conflict.OTHER_FOLDER: f"{url} belongs to {whose}, which still exists",
        Conflict.TAKEN_OVER: f"{url} has been taken over by {whose}",
    }[refused.why]


def _error(url: str, refused: Refusal) -> StorageError:
    names = ", ".join(dict.fromkeys(map(setting_of, refused.changes)))
    cause = told(url, refused, f"they differ in {names}")
    return StorageError(f"{cause}. Choose another name or storage_path, or start afresh")


def claim(root: Bucket, folder: Folder, spec: TrainSpec) -> None:
    """Claim the URL before a group starts, since its controller may be unable to reach it.

    A marker is always written, so that a wrong bucket or key shows before any training.
    """
    try:
        owner, mine = read(root), claimant(folder, spec)
    except StorageError:
        root.names_in("")  # S3 gives its reason for refusing a listing, and not for a read.
        raise
    if owner and owner.token == mine.token:
        mine = replace(owner, experiment=mine.experiment)
    else:
        if refused := refusal(root, owner, mine):
            raise _error(root.url, refused)
        if owner and (later := fresh_urls(root)):
            raise StorageError(
                f"the run at {root.url} has been replaced by the one at {later[-1]}. To recover "
                "that, remove this run's folder and start it on a host that can reach the URL"
            )
        mine = ownership.succeeding(owner, mine)
    if folder.run == ROOT or mine != owner:
        write(root, mine)
    if folder.run != ROOT:
        _claim_for_trial(Bucket(f"{root.url}/{folder.run}", root.on_setback), mine, spec)


def _claim_for_trial(bucket: Bucket, sweep: Owner, spec: TrainSpec) -> None:
    """A recovered sweep's searcher may give this number to another config."""
    shown = experiment_without_keys(described(Part.CONFIG, spec.config or {}))
    config = {key: "an object" if " at 0x" in text else text for key, text in shown.items()}
    owner, mine = read(bucket), replace(sweep, experiment=config, former=())
    changes = ownership.unallowed(owner, mine) if owner and owner.token != mine.token else ()
    if owner and changes and has_checkpoints(bucket):
        raise _error(bucket.url, Refusal(Conflict.OTHER_EXPERIMENT, owner, changes))
    write(bucket, mine)


def check_owner(root: Bucket, token: str) -> None:
    if (owner := read(root)) and owner.token != token:
        raise _error(root.url, Refusal(Conflict.TAKEN_OVER, owner))
