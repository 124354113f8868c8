"""Where things are below a run's URL. A checkpoint's key names its files and its records."""

import importlib.util
import json
import os
import posixpath
import re

from runward._model.checkpoints import Manifest
from runward._model.errors import UsageError
from runward._model.records import ROOT
from runward._store.checkpoints.bucket import Bucket, in_parallel
from runward._values.words import needs_extra

MARKER = ".runward"
KEY = r"report_\d+_[0-9a-f]{8}"
PLACE = re.compile(rf"(.*)/checkpoints/({KEY})")


def check_url(url: str) -> str:
    """Return the URL in its normal form. No request is made: only workers need to reach it."""
    if importlib.util.find_spec("fsspec") is None:
        raise UsageError(needs_extra("a URL as storage_path", "s3"))
    import fsspec

    protocol, _, rest = url.partition("://")
    if not rest.strip("/") or re.search(r"[?#*\s]|::|^[^/]*:[^/]*@", rest) or "::" in protocol:
        raise UsageError(
            "storage_path must be a plain URL, such as s3://bucket/runs. Its endpoint and keys "
            "come from the environment, as in AWS_ENDPOINT_URL"
        )
    if protocol == "memory":
        raise UsageError("memory:// can't hold checkpoints, as each process has its own")
    try:
        fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        advice = needs_extra("it", "s3") if protocol == "s3" else error
        raise UsageError(f"can't use {url}: {advice}") from None
    if protocol == "local":
        return f"local://{os.path.abspath(os.path.expanduser(rest))}"
    return f"{protocol}://{posixpath.normpath(rest)}"


def url_of(storage_url: str | None, run: str) -> str | None:
    return storage_url and (storage_url if run == ROOT else f"{storage_url}/{run}")


def place_for(url: str, report: int, tag: str) -> str:
    return f"{url}/checkpoints/report_{report:06d}_{tag}"


def is_place(url: str) -> bool:
    """Whether a run put a checkpoint at this URL, and so may delete it."""
    return bool(PLACE.fullmatch(url))


def key_of(url: str, manifest: Manifest) -> str:
    ours = PLACE.fullmatch(manifest.location)
    return ours[2] if ours and ours[1] == url else f"outside_{manifest.index:06d}"


def manifest_of(key: str) -> str:
    return f"manifests/{key}.json"


def inventory_of(key: str, rank: int) -> str:
    return f"inventory/{key}/{rank}.json"


def read_inventories(bucket: Bucket, key: str) -> dict[int, dict[str, str]]:
    """Return, by rank and name, a digest of each file that was sent or is about to be."""
    names = bucket.names_in(f"inventory/{key}")
    senders = [int(name[:-5]) for name in names if re.fullmatch(r"\d+\.json", name)]
    found = in_parallel(lambda rank: bucket.read(inventory_of(key, rank)), senders)
    return {rank: json.loads(data) for rank, data in zip(senders, found, strict=True) if data}


def had_files(run: Bucket, key: str) -> bool:
    """Whether the ranks sent any files. With no inventory, they are taken to have."""
    inventories = read_inventories(run, key).values()
    return not inventories or any(not name.endswith("/") for sent in inventories for name in sent)
