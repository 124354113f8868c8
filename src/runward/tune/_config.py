"""`TuneConfig`."""

from dataclasses import dataclass
from datetime import timedelta

from runward._core.children.search import SchedulingRule, SearchRule
from runward._model.errors import UsageError
from runward._values.arguments import amount, one_of, optional, provided, whole
from runward._values.unsupported import unsupported
from runward.tune._base import Metric, Modes, objectives_of
from runward.tune._naming import Creator
from runward.tune.schedulers import TrialScheduler
from runward.tune.search import ConcurrencyLimiter, Searcher
from runward.tune.search._wrappers import unwrapped


@unsupported(
    chdir_to_trial_dir="trials run in the caller's directory; see get_context().get_trial_dir()",
)
@dataclass(frozen=True, kw_only=True)
class TuneConfig:
    """What a sweep looks for, and how.

    Args:
        metric: What trials are ranked on: a reported metric, or one that validation produces.
            With a list, the best trials are those of `ResultGrid.pareto_front()`.
        mode: Whether "max" or "min" is better, or a list with one for each metric.
        search_alg: By default, the grid and random search of `BasicVariantGenerator`.
        scheduler: Stops, pauses or clones trials by their results.
        num_samples: How many trials, or how often the grid is repeated. -1 is no limit.
        max_concurrent_trials: By default, as many as the machine's cores and GPUs can take.
        time_budget_s: After this long, trials are stopped early and no more are started.
        seed: Makes the search repeatable.
        give_up_after: End the sweep if its first so many trials all fail alike. None never does.
        reuse_actors: Either way, each trial is forked from a process that has its libraries loaded.
        trial_name_creator: A function from a `Trial` to its name, which is also its folder's.
        trial_dirname_creator: The same.
    """

    metric: Metric = None
    mode: Modes = None
    search_alg: Searcher | SearchRule | ConcurrencyLimiter | None = None
    scheduler: TrialScheduler | SchedulingRule | None = None
    num_samples: int = 1
    max_concurrent_trials: int | None = None
    time_budget_s: float | timedelta | None = None
    seed: int | None = None
    give_up_after: int | None = 20
    reuse_actors: bool = False
    trial_name_creator: Creator | None = None
    trial_dirname_creator: Creator | None = None

    def __post_init__(self) -> None:
        if not objectives_of(self.metric, self.mode) and (self.metric, self.mode) != (None, None):
            raise UsageError('give both metric and mode, as in metric="loss", mode="min"')
        if self.search_alg is not None:
            unwrapped(self.search_alg, None)
        if not isinstance(self.scheduler, TrialScheduler | None):
            provided("scheduler", self.scheduler, SchedulingRule, TrialScheduler)
        one_of("reuse_actors", self.reuse_actors, True, False, None)
        for creator in (self.trial_name_creator, self.trial_dirname_creator):
            if not (creator is None or callable(creator)):
                raise UsageError(f"a name creator must be a function of a trial, not {creator!r}")
        if self.num_samples != -1:
            whole("num_samples", self.num_samples, 1)
        optional(whole, "max_concurrent_trials", self.max_concurrent_trials, 1)
        optional(whole, "give_up_after", self.give_up_after, 1)
        optional(whole, "seed", self.seed, 0, 2**63 - 1)
        budget_s(self)


def budget_s(config: TuneConfig) -> float | None:
    budget = config.time_budget_s
    seconds = budget.total_seconds() if isinstance(budget, timedelta) else budget
    return optional(amount, "time_budget_s", seconds)
