"""Hiding the keys in a command line or a config."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

HIDDEN = "HIDDEN"

_NAMES_A_KEY = re.compile(
    r"(secret|passw(or)?d|(api|access|secret|private|wandb)[._-]?key"
    r"|(^-*|\.|hf|hub|api|auth|access)[_-]?token|(?-i:_(KEY|TOKEN)))$",
    re.IGNORECASE,
)
_NAMES_A_SETTING = re.compile(
    r"(^|[._-])((pad|eos|bos|unk|sep|cls|mask|start|end|stop)[_-]token"
    r"|(sort|label|text|image|input|output|target|metric|group|cache|primary)[_-]key)$",
    re.IGNORECASE,
)
_NAME = re.compile(r"(?<![\w.-])(?:([\w.-]+)=|(-[\w.-]+)\s)")
_URL_USER = re.compile(r"(\b(?:abfss?|wasbs?|ssh|sftp)://[^/\s:@]*@)|(?<=://)[^/\s]*@")
"""The group has what is no key: a login with no password, or an Azure container."""
_URL_QUERY = re.compile(r"(://[^\s?]*\?)(\S+)")
_SIGNED = re.compile(r"^[^=]*$|(^|&)[^&=]*(sig|token|key|secret|pass|pwd|cred|auth|code)", re.I)


def without_keys(words: Sequence[str]) -> list[str]:
    """Hide the values of options such as `--api-key` and `HF_TOKEN=`, and a URL's credentials."""
    return [
        HIDDEN if _takes_key(before) and not word.startswith("--") else _in_word(word)
        for before, word in pairwise(["", *words])
    ]


def config_without_keys(value: Any, name: str = "") -> Any:
    """The same for the texts in nested dicts and lists. `name` is that of the whole value."""
    if isinstance(value, dict):
        return {key: config_without_keys(item, f"{name}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [config_without_keys(item, name) for item in value]
        return without_keys(items) if all(isinstance(item, str) for item in items) else items
    if isinstance(value, str) and value:
        return HIDDEN if names_a_key(name) else _in_word(value)
    return value


def script_without_keys(script: str) -> str:
    """A line that takes its value from a variable or a command holds no key."""
    lines = script.split("\n")
    return "\n".join(x if re.search(r'[= ]"?\$', x) else _in_word(x) for x in lines)


@lru_cache(1024)
def names_a_key(name: str) -> bool:
    name = name.replace("/", ".")
    return bool(_NAMES_A_KEY.search(name)) and not _NAMES_A_SETTING.search(name)


def _takes_key(word: str) -> bool:
    return bool(re.fullmatch(r"-[\w.-]+", word)) and names_a_key(word)


def _in_word(word: str) -> str:
    """A word may be a whole shell line. A value may have spaces, so all that follows one goes."""
    if key := next((x for x in _NAME.finditer(word) if names_a_key(x[1] or x[2])), None):
        word = word[: key.end()] + HIDDEN
    word = _URL_USER.sub(lambda x: x[1] or f"{HIDDEN}@", word)
    return _URL_QUERY.sub(lambda x: x[1] + (HIDDEN if _SIGNED.search(x[2]) else x[2]), word)
