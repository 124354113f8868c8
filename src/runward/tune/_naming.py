"""Trials that the user names."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from runward._core.children.search import Config
from runward._core.tree import numbered
from runward._model.errors import UsageError
from runward._model.records import Role
from runward._store.folder import check_name
from runward.tune.experiment import Trial

Creator = Callable[[Trial], str]

_OURS = re.compile(
    r"journal|code|requests|logs|outputs|checkpoints|manifests|inventory|views|staging|metrics"
    r"|job(_\d+)?|mailbox|polled|controller\.log|error\.txt|fresh-.*|\..*"
)
"""What a sweep's folder or URL may hold besides its trials."""


@dataclass
class TrialNamer:
    """A trial has one name, which is also its folder's."""

    creators: tuple[Creator, ...]
    trainable_name: str

    def __call__(self, index: int, config: Config) -> str:
        trial = Trial(numbered(Role.TRIAL, index), config, trainable_name=self.trainable_name)
        name, *others = {check_name("a trial's name", create(trial)) for create in self.creators}
        if others:
            raise UsageError(
                "a trial's name is also its folder's, so give one of trial_name_creator and "
                f"trial_dirname_creator: they say {name!r} and {others[0]!r}"
            )
        if _OURS.fullmatch(name.lower()):
            raise UsageError(f"a trial's name can't be {name!r}: the sweep's folder needs that")
        return name
