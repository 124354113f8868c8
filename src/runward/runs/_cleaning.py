"""Finding the runs that a person wants to clean up, and planning that wherever they live."""

import time
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from runward._batch.leftovers import job_folders_of
from runward._model.cleaning import Extent, Keep
from runward._model.errors import RunNotFoundError, RunwardError, UsageError
from runward._present.catalog import Catalog
from runward._remote import cleaning as elsewhere
from runward._remote import mirroring
from runward._remote.sites import mirror_of, named_sites, site_known_as
from runward._store import cleaning, removal
from runward._store.cleaning import Plan
from runward._store.finding import find_run
from runward._store.folder import Folder, absolute, is_url, storage
from runward._store.mirror import Site
from runward.runs._reading import locate, mirrors_of, read, say


def plan_for(folder: Folder, keep: Keep, older_than_s: float | None = None) -> Plan | None:
    """None if there is nothing to delete. Raises if any place with its files is out of reach."""
    is_only_mirror = folder.mirror and not elsewhere.is_on_its_host(folder)
    snapshot = read(folder)
    if older_than_s and time.time() - snapshot.tree.root.updated_at < older_than_s:
        return None
    if is_only_mirror:
        return elsewhere.of_mirror(snapshot) if keep is None else None
    cleaning.check(snapshot, keep)
    if folder.mirror:
        plan = elsewhere.of_run(snapshot, keep)
    else:
        plan = cleaning.plan(snapshot, keep, job_folders_of(snapshot))
    return None if plan.extent.is_empty else plan


def plans_for(names: Sequence[str], keep: Keep, older_than_s: float | None) -> list[Plan]:
    """A run that is named must be cleaned. One that a pattern has found may be passed over."""
    if url := next(filter(is_url, names), None):
        raise UsageError(f"give a run's name or its folder, and not the URL {url}")
    plans: dict[object, Plan | None] = {}
    for name in names or ["*"]:
        site = _site_in(name)
        is_all_there = site is not None and name == f"{site.name}:*"
        remains = _remains_of(name) if keep is None else {}
        plans |= remains
        try:
            folder = _named(name)
        except RunNotFoundError:
            found = list(_matching_on(site, name) if site else _matching_here(name))
            if names and not (found or remains or is_all_there):
                raise
            for each in found:  # A run and a link to it may both be found.
                if plan := _if_possible(each, site, keep, older_than_s):
                    plans[each.path.resolve()] = plan
        else:
            plans[folder.path.resolve()] = plan_for(folder, keep, older_than_s)
        if site and is_all_there:
            plans[site] = elsewhere.of_unused_copies(site, older_than_s)
    return [plan for plan in plans.values() if plan and not plan.extent.is_empty]


def _remains_of(name: str) -> dict[object, Plan | None]:
    """For the runs that this name, path or pattern stood for, until an `rm` of them was killed."""
    here = removal.unfinished(storage())
    roots = [x for x in here if name in (x.name, x.name.partition(":")[2])]
    roots += (x for x in here if fnmatchcase(x.name, name))
    if name and (path := Path(absolute(name))) in removal.unfinished(path.parent):
        roots.append(path)
    extent = Extent("remains")
    return {(x, extent): Plan(x.name, "", extent, partial(removal.finish, x)) for x in roots}


def _if_possible(
    folder: Folder, site: Site | None, keep: Keep, older_than_s: float | None
) -> Plan | None:
    """Clearing this machine's storage with a pattern must not clear a cluster's too."""
    try:
        if folder.mirror and not site:
            there = folder.mirror.site.name
            raise UsageError(f"{folder.name} is on a host: name it, or give '{there}:PATTERN'")
        return plan_for(folder, keep, older_than_s)
    except (RunwardError, OSError) as error:
        say(f"left as it is: {error}")
        return None


def _named(name: str) -> Folder:
    """A name that two runs have is refused, since the same command again would delete the other."""
    mirrors = mirrors_of(name)
    try:
        here = find_run(name)
    except RunNotFoundError:
        return mirrors[0] if len(mirrors) == 1 else locate(name)
    if mirrors:
        raise UsageError(f"{name!r} could be {here.path} or {mirrors[0].name}: say which")
    return here


def _site_in(name: str) -> Site | None:
    cluster, colon, _ = name.partition(":")
    if colon and (
        cluster in named_sites() or any(x.mirror for x in _matching_here(f"{cluster}:*"))
    ):
        return site_known_as(cluster, storage())
    return None


def _matching_here(pattern: str) -> Iterator[Folder]:
    catalog = Catalog(storage())
    listed = (each.name for each in catalog.listings() if each.is_readable)
    return (Folder(catalog.folder(name).root) for name in listed if fnmatchcase(name, pattern))


def _matching_on(site: Site, pattern: str) -> Iterator[Folder]:
    """The host's runs, which get mirrors, and the mirrors of runs that have gone from there."""
    known = {each.root: each for each in _matching_here(pattern)}
    yield from known.values()
    for name in elsewhere.names_on(site):
        folder = mirror_of(site, name, storage())
        if fnmatchcase(folder.name, pattern) and folder.root not in known:
            mirroring.refresh(folder, site)
            yield Folder(folder.root)
