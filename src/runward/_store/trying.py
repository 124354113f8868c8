"""Trying a folder of runs out."""

import tempfile
from pathlib import Path

from runward._store import caches, files


def try_storage(home: Path) -> None:
    """Do what a run does to take its lease and to commit."""
    with tempfile.TemporaryDirectory(dir=files.make_folder(home), prefix=".doctor-") as name:
        staged = files.make_folder(Path(name, "staged"))
        files.write_new(staged / "draft", [b"\n"])
        files.publish(staged / "draft", staged / "file")
        caches.fetch_attributes(staged / "file")
        files.sync(staged.rename(Path(name, "committed")))
