"""Telling code and configs from data and outputs, by a file's name."""

import os
import re
from collections.abc import Sequence

CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".cfg", ".ini", ".conf", ".gin", ".json5", ".jsonc")
SOURCE_SUFFIXES = (".py", *CONFIG_SUFFIXES)
MAX_CONFIG_BYTES = 1024 * 1024
"""A larger file is data, unless it has one of the suffixes above."""

_DATA_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".log", ".out", ".err", ".lock", ".pid")
_CONFIG_WORD = re.compile(r"conf|(config|cfg|h?param|hyper|setting|option|arg(s|ument))\w*")
_DATA_WORD = re.compile(
    r"(result|metric|score|stat|state|log|out|output|prediction|data|dataset|annotation|label)s?"
    r"|status|progress|history|summary|leaderboard|cache"
)
_SECRET = re.compile(r"secret|credential|password|^\.env", re.IGNORECASE)
_KEY_FILE = (
    r"\.env(\..*)?|\.(envrc|netrc|pypirc|npmrc)|id_(rsa|dsa|ecdsa|ed25519)|kaggle\.json"
    r"|.*\.(env|pem|key|p12|pfx)|(.*[._-])?(secrets?|credentials?|passwords?|api[_-]?keys?)"
    r"([._-].*)?|(\.?|(hf|api|access|auth)[_-])token(\.txt)?"
)
_MAY_BE_KEY = (
    r"\.?(keys?|creds|auth|(.*[._-])?service[_-]?account([._-].*)?|(.*[._-])?"
    r"(wandb|mlflow|comet|neptune|openai|anthropic|hf|huggingface|github|slack|aws|gcp|azure|s3"
    r"|ssh|my|api|auth|access|private|service)[._-]?(key|token|cred)s?)(\.\w+)*|token\.\w+"
)
"""These two are not compiled here, as every worker imports this."""
_VAULTS = ("secrets", "credentials", ".secrets", ".ssh", ".aws")
_KEY_SUFFIXES = ("", ".txt", ".json", ".env", ".pem", ".key", ".p12", ".pfx", *CONFIG_SUFFIXES)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", name.lower())


def says_config(name: str) -> bool:
    """Whether a path is like `model.yaml`, `params.json` or `configs/large.json`."""
    return name.endswith(CONFIG_SUFFIXES) or any(map(_CONFIG_WORD.fullmatch, _words(name)))


def is_config_folder(name: str) -> bool:
    """Like `conf` or `model-configs`, and unlike `hparam_search`."""
    return any(map(_CONFIG_WORD.fullmatch, _words(name)[-1:]))


def is_in_site_packages(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


def is_secret(path: str, roots: Sequence[str] = ()) -> bool:
    """Such a file is never copied into a run's folder, so the program reads the file itself.

    The names of the folders above a project's root say nothing of its files.
    """
    root = max((root for root in roots if path.startswith(root + os.sep)), key=len, default=None)
    *folders, name = path[len(root) :].split(os.sep) if root else path.split(os.sep)[-2:]
    return not name.endswith(".py") and (any(map(is_vault, folders)) or _hints_at_key(name))


def is_vault(folder_name: str) -> bool:
    return folder_name.lower() in _VAULTS


def is_named_like_key(name: str) -> bool:
    """Like `.netrc`, `id_rsa` or `api_key.txt`, and unlike `password_0001.png` or `secrets.py`."""
    is_textual = name.startswith(".") or os.path.splitext(name)[1] in _KEY_SUFFIXES
    return is_textual and bool(re.fullmatch(_KEY_FILE, name, re.IGNORECASE))


def may_be_secret(path: str) -> bool:
    """By its name, or by that of any folder in its path within a project."""
    *folders, name = path.split(os.sep)
    return any(_SECRET.search(each) or is_vault(each) for each in folders) or _hints_at_key(name)


def _hints_at_key(name: str) -> bool:
    """More doubtful names count too, such as `keys.yaml`: enough to keep no copy of a file."""
    is_doubtful = not name.endswith(".py") and re.fullmatch(_MAY_BE_KEY, name, re.IGNORECASE)
    return bool(is_doubtful or _SECRET.search(name)) or is_named_like_key(name)


def says_data(path: str) -> bool:
    """Whether a path is like `results.json`, `train.csv` or `data/train.json`."""
    if path.endswith(SOURCE_SUFFIXES):
        return False
    if path.endswith(_DATA_SUFFIXES):
        return True
    return not says_config(path) and any(map(_DATA_WORD.fullmatch, _words(path)))
