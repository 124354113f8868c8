"""`runward.init`, which chooses the backend of the runs whose `RunConfig` names none."""

from dataclasses import dataclass
from typing import Any

from runward._model.errors import UsageError
from runward._values.arguments import optional, whole
from runward.backends._local import Local
from runward.backends._ray import Ray

_ALWAYS = {"configure_logging": False, "include_dashboard": False, "log_to_driver": True}
"""Ray's arguments that say what runward does anyway, if they have these values."""


@dataclass(frozen=True, kw_only=True)
class Sized(Local):
    """This machine, taken to have so many cores and no more than so many of its GPUs."""

    cpus: int | None = None
    gpus: int | None = None


chosen: Local | Ray | None = None


def init(
    address: str | None = None,
    *,
    num_cpus: int | None = None,
    num_gpus: int | None = None,
    ignore_reinit_error: bool = False,
    **others: Any,
) -> None:
    """Say where runs go that name no backend. It starts nothing, and no program needs it.

    Args:
        address: That of a Ray cluster, or "auto". By default, and with "local", this machine.
        num_cpus: How many cores this machine counts as having, and so how many trials run at once.
        num_gpus: How many of its GPUs may be used.
        ignore_reinit_error: Let a second call do nothing, where it would raise.
    """
    global chosen
    for name, value in others.items():
        if name not in _ALWAYS or value not in (None, _ALWAYS[name]):
            raise UsageError(
                f"init has no argument {name}={value!r:.40}, which only Ray could act on. Give it "
                'to ray.init(), and use RunConfig(backend="ray")'
            )
    if chosen is not None:
        if ignore_reinit_error:
            return
        raise UsageError("init has been called already: call shutdown() first")
    cpus, gpus = optional(whole, "num_cpus", num_cpus, 1), optional(whole, "num_gpus", num_gpus, 0)
    if address not in (None, "local") and (cpus, gpus) != (None, None):
        raise UsageError("a cluster has its own CPUs and GPUs: give address or those, not both")
    chosen = Sized(cpus=cpus, gpus=gpus) if address in (None, "local") else Ray(address)


def shutdown() -> None:
    """Undo `init`. Runs that were started in the background go on."""
    global chosen
    chosen = None


def is_initialized() -> bool:
    return chosen is not None
