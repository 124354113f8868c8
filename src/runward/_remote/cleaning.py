"""Having a host delete a run, its checkpoints or unused project copies, and following suit here."""

from functools import partial
from pathlib import Path

from msgspec.structs import replace

from runward._model.cleaning import Extent, Keep
from runward._model.errors import RunNotFoundError, RunwardError
from runward._present.catalog import Listing
from runward._protocol import remote as p
from runward._remote import mirroring
from runward._remote.connection import UnreachableError, connection_to
from runward._remote.sites import name_there, site_at
from runward._store import removal
from runward._store.cleaning import Plan
from runward._store.folder import Folder
from runward._store.mirror import Site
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
    extent = connection_to(site).call(request, Extent)
    return Plan(folder.name, mirrored.status, extent, partial(_clean, mirrored, request))


def of_mirror(mirrored: Snapshot) -> Plan:
    """For a run that has gone from its host, which clears away what a kill has left of it."""
    folder = mirrored.folder
    request = p.Clean(name_there(site_at(folder), folder), holder="", keep=None)
    extent = Extent("mirror", freed_bytes=removal.bytes_freed_by(_files_of(mirrored)))
    return Plan(folder.name, mirrored.status, extent, partial(_clean, mirrored, request))


def of_unused_copies(site: Site, older_than_s: float | None) -> Plan:
    sizes = connection_to(site).call(p.FindCopies(older_than_s), dict[str, int])
    extent = Extent("copies", len(sizes), sum(sizes.values()))
    return Plan(site.name, "", extent, partial(_confirm, site, p.RemoveCopies(tuple(sizes))))


def _clean(mirrored: Snapshot, request: p.Clean) -> list[str]:
    folder = mirrored.folder
    left = _confirm(site_at(folder), replace(request, is_confirmed=True))
    if request.keep is not None:
        mirroring.refresh(folder)
        return left
    removal.remove_files(mirrored, _files_of(mirrored))
    return left + removal.remove_journal(folder.root)


def _confirm(site: Site, request: p.Clean | p.RemoveCopies) -> list[str]:
    try:
        left = connection_to(site).call(request, list[str])
    except RunNotFoundError:  # The reply to a first try was lost, or another command was quicker.
        return []
    except UnreachableError as error:
        raise RunwardError(f"{error}. Some files may be gone: give the command again") from None
    return [f"{site.host}:{place}" for place in left]


def _files_of(mirrored: Snapshot) -> list[Path]:
    cursors = (mirrored.folder.root / name for name in mirroring.CURSORS)
    return [*cursors, *removal.own_files(mirrored)]
