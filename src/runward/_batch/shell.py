"""Putting users' text into bash commands as text."""

import os
from shlex import quote

from runward._model.jobs import WILDCARD


def quoted(text: str) -> str:
    """Quote text for bash on one line, since Grid Engine obeys any line that starts with `#$`."""
    if text.isprintable():
        return quote(text)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"


def quoted_glob(pattern: str) -> str:
    """Quote a pattern, except for its wildcards."""
    parts = WILDCARD.split(pattern)
    return "".join(part if at % 2 else quoted(part) for at, part in enumerate(parts) if part)
