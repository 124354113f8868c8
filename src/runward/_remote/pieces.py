"""Files as compressed pieces, from where the other end's copy stops."""

import hashlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from runward._model.errors import RunwardError
from runward._protocol.remote import PIECE_BYTES, TAIL_BYTES, Piece


def digest_before(file: BinaryIO, end: int, *, only_tail: bool) -> str:
    """Of a file that is only appended to, the tail is enough to show that it is the same one."""
    digest, at = hashlib.sha256(), file.seek(max(0, end - TAIL_BYTES) if only_tail else 0)
    while at < end and (data := file.read(min(PIECE_BYTES, end - at))):
        digest.update(data)
        at += len(data)
    return digest.hexdigest()[:32]


def held_of(path: Path, *, only_tail: bool) -> tuple[int, str]:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        return size, digest_before(file, size, only_tail=only_tail)


def pieces_of(
    file: BinaryIO,
    name: str,
    held: tuple[int, str] | None,
    *,
    only_tail: bool,
    end: int | None = None,
) -> Iterator[Piece]:
    is_begun = held and digest_before(file, held[0], only_tail=only_tail) == held[1]
    end = file.seek(0, os.SEEK_END) if end is None else end
    at = file.seek(held[0] if held and is_begun else 0)
    if not (end or is_begun):
        yield Piece(name, 0, pack(b""))
    while at < end and (data := file.read(min(PIECE_BYTES, end - at))):
        yield Piece(name, at, pack(data))
        at += len(data)


def pack(data: bytes | memoryview) -> bytes:
    """Weights hardly shrink, and compressing them would be slower than most networks."""
    is_worth_it = len(zlib.compress(data[:16384], 1)) < 0.8 * min(len(data), 16384)
    return zlib.compress(data, int(is_worth_it))


def unpack(packed: bytes) -> bytes:
    return zlib.decompressobj().decompress(packed, PIECE_BYTES)


def inside(folder: Path, name: str) -> Path:
    """Nothing that the other end sends is a link, so a plain name can't lead out of the folder."""
    if "\0" in name or {"", ".", ".."} & {*name.removesuffix("/").split("/")}:
        raise RunwardError(f"the other host has sent a file named {name!r:.200}, which is refused")
    return folder / name
