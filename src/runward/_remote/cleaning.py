"""Having a host delete a run, its checkpoints or unused project copies, and following suit here."""

import itertools
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from runward._model.cleaning import Extent, Keep
from runward._model.errors import RunNotFoundError, RunwardError
from runward._model.records import ROOT
from runward._present.catalog import Listing
from runward._protocol import remote as p
from runward._remote import mirroring
from runward._remote.connection import UnreachableError, connection_to
from runward._remote.sites import name_there, site_at
from runward._store import cleaning, files
from runward._store.cleaning import Plan
from runward._store.folder import Folder
from runward._store.mirror import RECORD, Site
from runward._store.snapshot import Snapshot


def names_on(site: Site) -> list[str]:
    listings = connection_to(site).call(p.ListRuns(), list[Listing])
    return [each.name for each in listings if each.is_readable]


def is_on_its_host(folder: Folder) -> bool:
    """If so, the mirror is up to date. Raises if the host is out of reach."""
    try:
        mirroring.refresh(folder)
    except RunNotFoundError:
        return False
    return True


def of_run(mirrored: Snapshot, keep: Keep) -> Plan:
    """The host refuses if the run has had another controller since it was `mirrored`."""
    folder, holder = mirrored.folder, mirrored.journal.holder
    assert holder is not None
    site = site_at(folder)
    request = p.Clean(name_there(site, folder), holder.token, keep)

    def perform() -> list[str]:
        left = _confirm(site, replace(request, is_confirmed=True))
        if keep is not None:
            mirroring.refresh(folder, site)
            return left
        return left + _remove_mirror(mirrored)

    return Plan(folder.name, mirrored.status, connection_to(site).call(request, Extent), perform)


def of_mirror(mirrored: Snapshot) -> Plan:
    """For a run that its host doesn't have any more."""
    extent = Extent("mirror", freed_bytes=cleaning.bytes_freed_by(_files_of(mirrored)))
    return Plan(mirrored.folder.name, mirrored.status, extent, partial(_remove_mirror, mirrored))


def of_unused_copies(site: Site, older_than_s: float | None) -> Plan:
    sizes = connection_to(site).call(p.FindCopies(older_than_s), dict[str, int])
    extent = Extent("copies", len(sizes), sum(sizes.values()))
    return Plan(site.name, "", extent, partial(_confirm, site, p.RemoveCopies(tuple(sizes))))


def _confirm(site: Site, request: p.Clean | p.RemoveCopies) -> list[str]:
    try:
        left = connection_to(site).call(request, list[str])
    except RunNotFoundError:  # The reply to a first try was lost, or another command was quicker.
        return []
    except UnreachableError as error:
        raise RunwardError(f"{error}. Some files may be gone: give the command again") from None
    return [f"{site.host}:{place}" for place in left]


def _files_of(mirrored: Snapshot) -> list[Path]:
    root = mirrored.folder.root
    names = (name for name in files.names_below(root) if not name.startswith("journal/"))
    copied = [root / x for x in names if mirroring.is_mirrored(x) or x in mirroring.CURSORS]
    return list(dict.fromkeys([*copied, *cleaning.own_files(mirrored.of(ROOT))]))


def _remove_mirror(mirrored: Snapshot) -> list[str]:
    """What a person has saved in it is moved aside, or it would be in the next mirror's way."""
    root = mirrored.folder.root
    cleaning.remove_run(mirrored, _files_of(mirrored))
    files.remove(root / RECORD)
    with suppress(OSError):  # Only if it is empty.
        root.rmdir()
    if not root.exists():
        return []
    names = (root.with_name(f"{root.name}.left-{number}") for number in itertools.count(1))
    return [str(root.rename(next(itertools.filterfalse(os.path.lexists, names))))]
