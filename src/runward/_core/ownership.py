"""A URL holds one run. Which run may have it, and why another may not."""

import re
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from runward._core.experiment import Allowed, Difference, Experiment, differences, is_allowed
from runward._model.data import Data

FRESH = re.compile(r"fresh-\d{8}-\d{6}-\d{6}")
"""The folder, below the URL of a name, of a run that was started afresh under that name."""


class Owner(Data, frozen=True):
    """The content of a URL's marker."""

    token: str
    experiment: Experiment = {}
    host: str = ""
    folder: str = ""
    seed: int | None = None
    """A sweep's, so that a recovered sweep draws the same trials."""
    allowed: Allowed = False
    """How a recovered sweep's trials may differ from those that made their checkpoints."""
    former: tuple[str, ...] = ()
    """The tokens of the runs that have lost the URL to a later one."""


class Conflict(Enum):
    OTHER_EXPERIMENT = auto()
    OTHER_FOLDER = auto()
    TAKEN_OVER = auto()


class Refusal(NamedTuple):
    why: Conflict
    owner: Owner
    changes: tuple[Difference, ...] = ()


def unallowed(owner: Owner, claimant: Owner) -> tuple[Difference, ...]:
    """The differences that `allow_changes` lacks. There are none if an experiment is unknown."""
    if not (owner.experiment and claimant.experiment):
        return ()
    found = differences(owner.experiment, claimant.experiment)
    return tuple(each for each in found if not is_allowed(each, claimant.allowed))


def refusal(owner: Owner, claimant: Owner, *, lives_in: str | None) -> Refusal | None:
    """`lives_in` is another folder than the claimant's in which the owner's run still exists."""
    owner = replace(owner, folder=lives_in or owner.folder)
    if claimant.token in owner.former:
        return Refusal(Conflict.TAKEN_OVER, owner)
    if owner.token != claimant.token and (changes := unallowed(owner, claimant)):
        return Refusal(Conflict.OTHER_EXPERIMENT, owner, changes)
    return Refusal(Conflict.OTHER_FOLDER, owner) if lives_in else None


def succeeding(owner: Owner | None, claimant: Owner) -> Owner:
    if owner is None:
        return claimant
    if owner.token == claimant.token:
        return replace(claimant, former=owner.former, allowed=claimant.allowed or owner.allowed)
    seed = claimant.seed if owner.seed is None else owner.seed
    return replace(claimant, seed=seed, former=(*owner.former, owner.token))


def home_of(url: str) -> str:
    """The `storage_path` that led to a run's URL."""
    home, _, last = url.rpartition("/")
    return home.rpartition("/")[0] if FRESH.fullmatch(last) else home
