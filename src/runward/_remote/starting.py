"""A checkpoint to start from that is on another host."""

from pathlib import Path

from runward._model.errors import RunwardError
from runward._remote.fetching import fetch
from runward._remote.launch import say
from runward._store import files
from runward._store.code.starting import StartingFiles, new_name
from runward._store.mirror import Site


class FetchedFiles(StartingFiles):
    """Their source is `ssh://CLUSTER/PATH`."""

    def __init__(self, source: str, site: Site) -> None:
        super().__init__(source)
        self._site = site

    def _copy(self, target: Path) -> None:
        copy = target.with_name(new_name()) / "files"  # A later controller clears such names away.
        try:
            fetch(self._site, self.source.removeprefix(f"ssh://{self._site.name}"), copy, say)
            if not copy.is_dir():
                raise RunwardError(f"{self.source} is no folder of a checkpoint's files")
            copy.rename(target)
        finally:
            files.remove_tree(copy.parent)
