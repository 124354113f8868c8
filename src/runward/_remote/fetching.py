"""Copying a file or a folder from another host, so that it appears whole or not at all."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

from runward._model.errors import RunwardError, UsageError
from runward._protocol import remote as p
from runward._remote.connection import UnreachableError, connection_to
from runward._remote.pieces import held_of, inside, unpack
from runward._store import files
from runward._store.mirror import Site

PATIENCE_S = 60.0


def fetch(site: Site, path: str, target: Path, tell: Callable[[str], None]) -> None:
    """What has come so far waits beside the target, and a later call goes on from it."""
    connection, draft = connection_to(site), target.with_name(f".{target.name}.partial")

    def compare(here: Path, take: Callable[[p.Found | p.Piece], None]) -> dict[str, int]:
        held = {name: held_of(_place(here, name), only_tail=False) for name in _names(here)}
        return connection.ask(p.Fetch(path, held), dict[str, int], take)

    if _names(target):  # The same fetch again does nothing.
        connection.patiently(partial(compare, target, lambda _: refuse_to_replace(target)))
        return
    files.make_folder(target.parent)
    transfer = partial(compare, draft, partial(_write, draft))
    try:
        modes = connection.patiently(transfer)
    except UnreachableError:
        if not draft.exists():
            raise
        modes = connection.patiently(transfer, PATIENCE_S, tell)
    for name in set(_names(draft)) - modes.keys():
        _place(draft, name).unlink()
    for name, mode in ({} if "" in modes else {"": 0}).items() | modes.items():
        if name.endswith("/") or name not in modes:
            files.make_folder(_place(draft, name))
        elif mode & 0o100:
            _place(draft, name).chmod(0o755)
    if len(_names(draft)) != sum(not name.endswith("/") for name in modes):
        raise RunwardError(
            f"{path} has names that this filesystem can't tell apart, as by their case"
        )
    draft.rename(target)


def refuse_to_replace(target: Path) -> NoReturn:
    raise UsageError(f"{target} exists, and holds something else: choose another place")


def _write(draft: Path, piece: p.Found | p.Piece) -> None:
    assert isinstance(piece, p.Piece)
    file = _place(draft, piece.name)
    if piece.offset == 0:  # An earlier transfer may have had a file where this has a folder.
        for path in (
            file,
            *(up for up in file.parents if up.is_relative_to(draft) and up.is_file()),
        ):
            if os.path.lexists(path):
                files.remove(path)
        files.make_folder(file.parent)
    with file.open("r+b" if piece.offset else "wb") as opened:
        opened.seek(piece.offset)
        opened.write(unpack(piece.packed))


def _names(path: Path) -> list[str]:
    return [""] if path.is_file() else [x for x in files.names_below(path) if not x.endswith("/")]


def _place(root: Path, name: str) -> Path:
    return inside(root, name) if name else root
