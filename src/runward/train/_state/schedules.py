"""Following a learning-rate schedule whose shape has been changed, as with more epochs.

Most of torch's schedules work each rate out from the one before. Restored as it was, a cosine that
had come down to zero would stay there, however much longer it was made.
"""

import copy
import warnings
from collections.abc import Callable

from torch.optim import lr_scheduler

from runward.train._state.parts import Part
from runward.train._state.progress import Progress


def is_schedule(part: Part) -> bool:
    return isinstance(part.value, lr_scheduler.LRScheduler | lr_scheduler.ReduceLROnPlateau)


class Schedules:
    """Each schedule that needs no metric and has an optimizer to itself, as it was made."""

    def __init__(self, found: dict[str, Part]) -> None:
        schedules = {name: part.value for name, part in found.items() if is_schedule(part)}
        owners = [id(each.optimizer) for each in schedules.values()]
        self._made = {
            name: (each, copy.deepcopy((each.state_dict(), _rates(each))))
            for name, each in schedules.items()
            if owners.count(id(each.optimizer)) == 1
            and not isinstance(each, lr_scheduler.ReduceLROnPlateau)
        }

    def follow_changes(self, saved: Progress, now: Progress, tell: Callable[[str], None]) -> None:
        """Step each changed schedule from its start to where the restored one stands."""
        for name, (schedule, made) in self._made.items():
            then, steps = saved.settings.get(name, {}), getattr(schedule, "last_epoch", None)
            changed = (key for key, new in now.settings[name].items() if then.get(key) != new)
            is_reshaped = any("_lr" not in key for key in changed)
            is_opaque = isinstance(schedule, lr_scheduler.LambdaLR)
            is_reshaped |= is_opaque and saved.experiment != now.experiment
            (state, rates), before = copy.deepcopy(made), _rates(schedule)
            if not (is_reshaped and isinstance(steps, int) and len(rates) == len(before)):
                continue
            schedule.load_state_dict(state)
            for group, rate in zip(schedule.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
            with warnings.catch_warnings(action="ignore"):  # No optimizer steps in between.
                for _ in range(steps - schedule.last_epoch):
                    schedule.step()
            if (rate := _rates(schedule)[0]) != before[0]:
                tell(f"{name} has changed, and now gives lr={rate:g} at step {saved.step}")


def _rates(schedule: lr_scheduler.LRScheduler) -> list[float]:
    return [group["lr"] for group in schedule.optimizer.param_groups]
