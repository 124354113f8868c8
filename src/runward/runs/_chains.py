"""From the runs that a person names in `after` to how a spec refers to them."""

import os
from collections.abc import Sequence

from runward._model.errors import RunNotFoundError, UsageError
from runward._model.records import ROOT
from runward._model.spec import BackendSpec
from runward._store.chains import reference
from runward._store.folder import Folder, StrPath
from runward._values.arguments import filled
from runward.runs._reading import locate
from runward.runs._run import Run

After = StrPath | Run | Sequence[StrPath | Run]


def names_in(after: After) -> list[str]:
    runs = after if isinstance(after, list | tuple | set) else [after]
    return [x.path if isinstance(x, Run) else filled("a run in 'after'", x) for x in runs]


def references(after: After, folder: Folder, backend: BackendSpec | None = None) -> tuple[str, ...]:
    """A run on another host can wait only for runs that are there too."""
    site = (backend or {}).get("site", {}).get("name")
    found = [_find(name, folder, site) for name in names_in(after)]
    return tuple(
        dict.fromkeys(
            reference(x, by=folder).removeprefix(f"{site}:" if site else "") for x in found
        )
    )


def _find(name: str, folder: Folder, site: str | None) -> Folder:
    is_bare = site and not (":" in name or os.sep in name)
    try:
        found = locate(f"{site}:{name}" if is_bare else name, folder.root.parent)
    except RunNotFoundError as error:
        raise UsageError(f"{folder.name} can't wait for {name}: {error}") from None
    if found.run != ROOT:
        raise UsageError(f"{found.name} is a part of {found.root.name}: wait for all of that")
    if site and not (found.mirror and found.mirror.site.name == site):
        raise UsageError(
            f"a run on {site} can wait only for runs that live there, and {name} doesn't"
        )
    return found
