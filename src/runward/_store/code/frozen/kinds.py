"""Telling code and configs from data and outputs, by a file's name."""

import os
import re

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
"""Not compiled here, as every worker imports this."""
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


def is_secret(path: str) -> bool:
    """Such a file is never copied into a run's folder."""
    return not path.endswith(".py") and bool(_SECRET.search(os.path.basename(path)))


def is_named_like_key(name: str) -> bool:
    """Like `.netrc`, `id_rsa` or `api_key.txt`, and unlike `password_0001.png` or `secrets.py`."""
    is_textual = name.startswith(".") or os.path.splitext(name)[1] in _KEY_SUFFIXES
    return is_textual and bool(re.fullmatch(_KEY_FILE, name, re.IGNORECASE))


def may_be_secret(path: str) -> bool:
    """By its name, or by that of any folder in its path within a project."""
    *folders, name = path.split(os.sep)
    is_in_vault = any(_SECRET.search(each) or each in (".ssh", ".aws") for each in folders)
    return is_in_vault or bool(_SECRET.search(name)) or is_named_like_key(name)


def says_data(path: str) -> bool:
    """Whether a path is like `results.json`, `train.csv` or `data/train.json`."""
    if path.endswith(SOURCE_SUFFIXES):
        return False
    if path.endswith(_DATA_SUFFIXES):
        return True
    return not says_config(path) and any(map(_DATA_WORD.fullmatch, _words(path)))
