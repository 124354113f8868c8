"""Which URL a run's checkpoints go to, and whether the run may have it.

Only the workers need to reach the URL. If this host can't, their agent makes the claim.
"""

import shlex
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from runward._core import ownership
from runward._core.experiment import setting_of
from runward._core.ownership import Conflict, Owner, Refusal
from runward._core.tree import RunTree
from runward._model.errors import UsageError
from runward._model.spec import RootSpec, Spec, SweepSpec, TrainSpec
from runward._present.changes import listed
from runward._store.checkpoints import marker
from runward._store.checkpoints.bucket import ONCE, Bucket
from runward._store.checkpoints.presence import briefly
from runward._store.intent import Intent

WAIT_S = 15.0


class Claim(NamedTuple):
    """A spec with the URL that its run may have."""

    spec: RootSpec
    owner: Owner | None = None
    """The marker to write, once the run is won."""

    def make(self) -> None:
        if self.owner and (url := _url(self.spec)):
            briefly(partial(marker.write, _bucket(url), self.owner), WAIT_S)


class _Look(NamedTuple):
    url: str
    owner: Owner | None
    refusal: Refusal | None


def keeping_url(intent: Intent, tree: RunTree) -> Intent:
    """A run stays at its URL when it is renamed, or was started afresh below its name's."""
    old = tree.root.spec if tree else None
    was, asked = _url(old), _url(intent.spec)
    if intent.spec and was and asked and ownership.home_of(was) == asked.rpartition("/")[0]:
        return replace(intent, spec=_at(intent.spec, was))
    return intent


def claim_for(intent: Intent, spec: RootSpec, tree: RunTree) -> Claim:
    """Raises if the URL is another run's. It writes nothing."""
    if intent.abort or not spec.training or not (url := spec.training.storage_url):
        return Claim(spec)
    seed = spec.seed if isinstance(spec, SweepSpec) else None
    mine = marker.claimant(intent.folder, spec.training)
    mine = replace(mine, seed=seed, allowed=intent.allowed)
    if intent.fresh:
        is_unused = briefly(lambda: not _bucket(url).names_in(""), WAIT_S)
        fresh = f"{url}/fresh-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"
        return Claim(_at(spec, url if is_unused else fresh), mine)
    old = tree.root.spec if tree else None
    is_new = _url(old) != url
    if (look := briefly(partial(_look, url, mine, is_new=is_new), WAIT_S)) is None:
        return Claim(spec)
    if look.refusal:
        raise _refused(look.url, look.refusal, spec.training)
    mine = ownership.succeeding(look.owner, mine)
    if isinstance(spec, SweepSpec) and mine.seed is not None and not tree:
        spec = replace(spec, seed=mine.seed)
    return Claim(_at(spec, look.url), mine)


def _look(url: str, mine: Owner, *, is_new: bool) -> _Look:
    """A new folder goes on from the latest run of its experiment under this name."""
    urls = [url, *(marker.fresh_urls(_bucket(url)) if is_new else ())][::-1]
    owners = {each: marker.read(_bucket(each)) for each in urls}
    same = (at for at, owner in owners.items() if owner and not ownership.unallowed(owner, mine))
    url = next(same, urls[0])
    return _Look(url, owners[url], marker.refusal(_bucket(url), owners[url], mine))


def _refused(url: str, refusal: Refusal, spec: TrainSpec) -> UsageError:
    keys = list(dict.fromkeys(map(setting_of, refusal.changes)))
    name, allow, fresh = (
        ("--name NEW", "--allow-change", "--fresh")
        if spec.is_script
        else (f"RunConfig({way})" for way in ("name=...", f"allow_changes={keys}", "fresh=True"))
    )
    ways = [
        f"to start a new run, give it another name or storage_path: {name}",
        f"to start anew under this name, and leave those checkpoints as they are: {fresh}",
    ]
    if refusal.why is Conflict.OTHER_EXPERIMENT:
        ways.append(f"if that run's folder is lost, to carry it on with the change: {allow}")
    else:
        ways.append(f"to carry that run on: runward resume {shlex.quote(refusal.owner.folder)}")
    cause = marker.told(url, refusal, listed(refusal.changes))
    return UsageError("\n  ".join([f"{cause}. Nothing was changed. Choose one:", *ways]))


def _bucket(url: str) -> Bucket:
    return Bucket(url, backoff=ONCE)


def _url(spec: Spec | None) -> str | None:
    return spec.training.storage_url if spec and spec.training else None


def _at(spec: RootSpec, url: str) -> RootSpec:
    assert spec.training is not None
    training = replace(spec.training, storage_url=url)
    return replace(spec, trial=training) if isinstance(spec, SweepSpec) else training
