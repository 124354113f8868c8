"""Hiding the keys in a command line."""

import re
from collections.abc import Sequence
from itertools import pairwise

HIDDEN = "HIDDEN"

_NAMES_A_KEY = re.compile(
    r"(secret|passw(or)?d|(api|access|secret|private|wandb)[_-]?key"
    r"|(^-*|\.|hf|hub|api|auth|access)[_-]?token|(?-i:_(KEY|TOKEN)))$",
    re.IGNORECASE,
)
_NAME = re.compile(r"(?<![\w.-])(?:([\w.-]+)=|(-[\w.-]+)\s)")
_URL_USER = re.compile(r"(?<=://)[^/\s]*@")
_URL_QUERY = re.compile(r"(://[^\s?]*\?)\S+")


def without_keys(words: Sequence[str]) -> list[str]:
    """Hide the values of options such as `--api-key` and `HF_TOKEN=`, and a URL's credentials."""
    return [
        HIDDEN if _takes_key(before) and not word.startswith("--") else _in_word(word)
        for before, word in pairwise(["", *words])
    ]


def _takes_key(word: str) -> bool:
    return bool(re.fullmatch(r"-[\w.-]+", word) and _NAMES_A_KEY.search(word))


def _in_word(word: str) -> str:
    """A word may be a whole shell line. A value may have spaces, so all that follows one goes."""
    if key := next((x for x in _NAME.finditer(word) if _NAMES_A_KEY.search(x[1] or x[2])), None):
        word = word[: key.end()] + HIDDEN
    return _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_USER.sub(f"{HIDDEN}@", word))
