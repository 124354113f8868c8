"""Keeping a deliberate change of a setting, such as the learning rate, when state is restored.

A part's numbers are noted as the code made them, before any training or restoring. A number that
the code now makes differently has been changed on purpose.
"""

from collections.abc import Mapping

Numbers = Mapping[str, float]
"""By their paths in a part's state, such as "param_groups/0/lr"."""


def kept_changes(then: Numbers, now: Numbers, saved: Numbers) -> dict[str, float]:
    """The numbers that are to replace saved ones.

    One that training has altered stands, but a scheduled rate keeps its ratio to its base rate.
    """
    changed = {}
    for path in then.keys() & now.keys() & saved.keys():
        base = _base_rate(path, then)
        if base and now.get(base, then[base]) != then[base]:
            is_at_base = saved[path] == then[base] or not then[base]
            changed[path] = now[base] if is_at_base else saved[path] * now[base] / then[base]
        elif not base and saved[path] == then[path] != now[path]:
            changed[path] = now[path]
    return changed


def _base_rate(path: str, numbers: Numbers) -> str | None:
    """None if this is no learning rate."""
    head, _, last = path.rpartition("/")
    if last == "lr":
        base = f"{head}/initial_lr"
    elif head.endswith("_last_lr"):
        base = f"{head.removesuffix('_last_lr')}base_lrs/{last}"
    else:
        return None
    return base if base in numbers else path
