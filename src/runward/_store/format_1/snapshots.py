"""A snapshot of format 1 has no index. It links to what was not copied, and workers ran in it."""

import json
from contextlib import suppress
from pathlib import Path


def editable_folders(mirror: str) -> list[str]:
    with suppress(FileNotFoundError):
        return list(json.loads(Path(mirror, "editable.json").read_bytes()))
    return []
