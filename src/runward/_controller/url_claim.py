"""Which URL a run's checkpoints go to, and whether the run may have it.

Only the workers need to reach the URL. If this host can't, their agent makes the claim.
"""

from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from runward._core import ownership
from runward._core.ownership import Owner, Refusal
from runward._core.tree import RunTree
from runward._model.spec import RootSpec, Spec, SweepSpec, WithWorkers
from runward._present.changes import url_refused
from runward._store.checkpoints import marker
from runward._store.checkpoints.bucket import ONCE, Bucket, try_within
from runward._store.intent import Intent

WAIT_S = 15.0


class Claim(NamedTuple):
    """A spec with the URL that its run may have."""

    spec: RootSpec
    owner: Owner | None = None
    """The marker to write, once the run is won."""

    def make(self) -> None:
        if self.owner and (url := _url(self.spec)):
            try_within(partial(marker.write, _bucket(url), self.owner), WAIT_S)


def keeping_url(intent: Intent, tree: RunTree) -> Intent:
    """A run stays at its URL when it is renamed, or was started afresh below its name's."""
    old = tree.root.spec if tree else None
    was, asked = _url(old), _url(intent.spec)
    if intent.spec and was and asked and ownership.home_of(was) == asked.rpartition("/")[0]:
        return replace(intent, spec=_at(intent.spec, was))
    return intent


def claim_for(intent: Intent, spec: RootSpec, tree: RunTree) -> Claim:
    """Choose the run's URL, or raise if another run owns it. Nothing is written yet."""
    if intent.abort or not spec.training or not (url := spec.training.storage_url):
        return Claim(spec)
    seed = spec.seed if isinstance(spec, SweepSpec) else None
    mine = marker.claimant(intent.folder, spec.training)
    mine = replace(mine, seed=seed, allowed=intent.allowed)
    if intent.fresh:
        is_unused = try_within(lambda: not _bucket(url).names_in(""), WAIT_S)
        fresh = f"{url}/fresh-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"
        return Claim(_at(spec, url if is_unused else fresh), mine)
    is_new = not tree or _url(tree.root.spec) != url
    if (look := try_within(partial(_look, url, mine, is_new=is_new), WAIT_S)) is None:
        return Claim(spec)
    chosen, owner, refusal = look
    if refusal:
        raise url_refused(chosen, refusal, spec.training)
    mine = ownership.succeeding(owner, mine)
    if isinstance(spec, SweepSpec) and mine.seed is not None and not tree:
        spec = replace(spec, seed=mine.seed)
    return Claim(_at(spec, chosen), mine)


def _look(url: str, mine: Owner, *, is_new: bool) -> tuple[str, Owner | None, Refusal | None]:
    """Read the markers. A new folder goes on from its experiment's latest run under this name."""
    urls = [url, *(marker.fresh_urls(_bucket(url)) if is_new else ())][::-1]
    owners = {each: marker.read(_bucket(each)) for each in urls}
    same = (at for at, owner in owners.items() if owner and not ownership.unallowed(owner, mine))
    url = next(same, urls[0])
    return url, owners[url], marker.refusal(_bucket(url), owners[url], mine)


def _bucket(url: str) -> Bucket:
    return Bucket(url, backoff=ONCE)


def _url(spec: Spec | None) -> str | None:
    return spec.training.storage_url if spec and spec.training else None


def _at(spec: RootSpec, url: str) -> RootSpec:
    assert isinstance(spec, WithWorkers)
    return spec.with_training(replace(spec.training, storage_url=url))
