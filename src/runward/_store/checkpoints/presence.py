"""Which of the checkpoints in a journal a person has deleted since. In doubt, none is."""

import os
import time
from collections.abc import Collection, Iterable

from runward._model.checkpoints import KeptCheckpoint, Manifest
from runward._store import caches
from runward._store.checkpoints import deleted, inventory, remote
from runward._store.checkpoints.bucket import ONCE, Bucket, try_within
from runward._store.folder import Folder, is_url

WAIT_S = 5.0
"""How long a look at a URL may take. With no answer by then, nothing counts as deleted."""

_LISTING_LASTS_S = 30.0


def is_in_folder(folder: Folder, manifest: Manifest, *, sees_outside: bool = True) -> bool:
    """False once a person has deleted a checkpoint's manifest, its folder or all of its files.

    Files outside the run's folder may be on a disk that only the workers' hosts have.
    """
    if _looks_present(folder, manifest, sees_outside):
        return True
    caches.revalidate(f"{folder.manifests}/{manifest.name}.json")
    if not is_url(manifest.location):
        caches.revalidate(folder.locate(manifest.location))
    return _looks_present(folder, manifest, sees_outside)


def _looks_present(folder: Folder, manifest: Manifest, sees_outside: bool) -> bool:
    try:
        os.stat(f"{folder.manifests}/{manifest.name}.json")
        if is_url(manifest.location) or ("://" in manifest.location and not sees_outside):
            return True
        with os.scandir(folder.locate(manifest.location)) as entries:
            return any(entries) or inventory.read(folder, manifest.name) in ([], ["/"])
    except OSError as error:  # Not being able to look is no sign of a deletion.
        return not isinstance(error, FileNotFoundError | NotADirectoryError)


def gone(bucket: Bucket, manifests: Iterable[Manifest], listed: Iterable[str]) -> set[int]:
    """Return the indexes of the checkpoints whose manifest, or every file, is missing.

    A listing skips the folders that it fails to read, so what is not `listed` is looked for again.
    """
    names = set(listed)
    filled = {name.split("/")[1] for name in names if name.startswith("checkpoints/")}

    def is_there(manifest: Manifest) -> bool:
        key = remote.key_of(bucket.url, manifest)
        if (file := remote.manifest_of(key)) not in names and bucket.read(file) is None:
            return False
        if manifest.location != f"{bucket.url}/checkpoints/{key}" or key in filled:
            return True
        return bucket.has_files(f"checkpoints/{key}") or not remote.had_files(bucket, key)

    return {manifest.index for manifest in manifests if not is_there(manifest)}


class DeletionFinder:
    """Finds deleted checkpoints for a reader. One listing of a URL serves all a sweep's trials."""

    def __init__(self) -> None:
        self._listed_at = 0.0
        self._listed: dict[str, list[str]] | None = None
        self._noted: dict[str, set[int]] | None = None

    def gone(
        self, folder: Folder, storage_url: str | None, kept: Collection[KeptCheckpoint]
    ) -> set[int]:
        if folder.mirror:
            self._noted = deleted.read(folder) if self._noted is None else self._noted
            return self._noted[folder.run]
        url = remote.url_of(storage_url, folder.run)
        if not (url and storage_url):
            return {each.manifest.index for each in kept if not is_in_folder(folder, each.manifest)}
        if time.time() - self._listed_at > _LISTING_LASTS_S:
            self._listed_at = time.time()
            may_ask = _may_ask(folder, storage_url)
            self._listed = try_within(lambda: _by_run(storage_url), WAIT_S) if may_ask else None
        if self._listed is None:
            return set()
        listed = self._listed.get(url, [])
        older = [each.manifest for each in kept if each.committed_at < self._listed_at]
        if remote.MARKER not in listed:  # A manifest with no inventory is then taken on trust.
            older = [manifest for manifest in older if manifest.inventoried]
        return try_within(lambda: gone(Bucket(url, backoff=ONCE), older, listed), WAIT_S) or set()


def _may_ask(folder: Folder, url: str) -> bool:
    """A reader follows no other user's URL, and sends no client off to look for keys."""
    protocol = url.partition("://")[0]
    has_keys = bool(os.environ.get("AWS_ACCESS_KEY_ID") or os.environ.get("AWS_PROFILE"))
    is_open = protocol == "local" or (protocol in ("s3", "s3a") and has_keys)
    return is_open and folder.root.stat().st_uid == os.getuid()


def _by_run(url: str) -> dict[str, list[str]] | None:
    """List the run's URL and each trial's, or return None if the bucket doesn't exist."""
    names = Bucket(url, backoff=ONCE).files()
    if not names and not Bucket("/".join(url.split("/")[:3]) + "/", backoff=ONCE).names_in(""):
        return None
    found = {url: names}
    for name in names:
        run, _, rest = name.partition("/")
        found.setdefault(f"{url}/{run}", []).append(rest)
    return found
