"""The runs of one journal: a root, and the children that are recorded under it."""

import copy
from collections.abc import Mapping

from msgspec.structs import replace

from runward._core.history import History
from runward._model.records import ROOT, AttemptStarted, Entry, Opened, Role
from runward._model.spec import JobSpec, TrainSpec, TrialSpec, invocation_id

Runs = Mapping[str, History]


class RunTree(dict[str, History]):
    """Every run's history by its name. Only `apply` may change it."""

    def __init__(self, runs: Runs | None = None) -> None:
        super().__init__()
        self._children: dict[tuple[str | None, Role | None], dict[str, History]] = {}
        for name, run in (runs or {}).items():
            self._add(name, run)

    def apply(self, entry: Entry) -> None:
        record = entry.record
        if isinstance(record, Opened):
            if entry.run not in self:
                self._add(entry.run, History(record.spec, entry.time, record.parent, record.role))
            elif self[entry.run].role is Role.TRIAL and self[entry.run].is_terminal:
                self._add(entry.run, copy.deepcopy(self[entry.run]))  # `detached` has shared it.
            elif entry.run == ROOT:
                # A busy parent has no records of its own to show how long its controller lived.
                self.root.attend_until(max(run.updated_at for run in self.values()))
        elif isinstance(record, AttemptStarted) and not record.invocation:
            record = replace(record, invocation=invocation_id(self.root.spec))
        self[entry.run].apply(record, entry.time)

    def detached(self) -> "RunTree":
        """A copy that later records don't change. Terminal runs are shared."""
        return RunTree(
            {k: run if run.is_terminal else copy.deepcopy(run) for k, run in self.items()}
        )

    def children(self, parent: str, role: Role) -> Runs:
        """In the order in which they were created."""
        return self._children.get((parent, role), {})

    @property
    def root(self) -> History:
        return self[ROOT]

    @property
    def trials(self) -> Runs:
        return self.children(ROOT, Role.TRIAL)

    @property
    def workers(self) -> Runs:
        return self.children(ROOT, Role.WORKER)

    @property
    def allocations(self) -> Runs:
        """The batch jobs that hold, or held, nodes for workers."""
        return self.children(ROOT, Role.ALLOCATION)

    @property
    def live_allocations(self) -> Runs:
        """Those of `allocations` that may still be in the queue."""
        return {name: job for name, job in self.allocations.items() if not job.is_terminal}

    @property
    def has_standby(self) -> bool:
        """Whether a job that may still be in the queue can host a controller."""
        specs = (job.spec for job in self.live_allocations.values())
        return any(isinstance(spec, JobSpec) and spec.epilogue for spec in specs)

    @property
    def may_be_queued(self) -> bool:
        """Whether any of the runs is a batch job that has not ended."""
        return any(isinstance(run.spec, JobSpec) and not run.is_terminal for run in self.values())

    @property
    def has_results(self) -> bool:
        """Whether the root or one of its trials has a checkpoint, or has done its work."""
        runs = (run for run in self.values() if run.role in (None, Role.TRIAL))
        return any(run.checkpoints or run.success or (run.tasks and run.tasks.done) for run in runs)

    def is_validated(self, metric: str) -> bool:
        """Whether any validation has returned this metric. All trials are then ranked on theirs."""
        return any(metric in done.returned for run in self.values() for done in run.validations)

    def being_cloned(self, donor: str) -> set[int]:
        """The indexes of this trial's checkpoints that other trials have yet to copy."""
        clones = (run.turns.cloning for run in self.trials.values() if run.turns)
        return {clone.manifest.index for clone in clones if clone and clone.donor == donor}

    def training_of(self, name: str) -> TrainSpec | None:
        """The settings of this run's workers. A trial has its parent's, with its own config."""
        run = self[name]
        spec = run.next_spec
        if isinstance(spec, TrialSpec) and (shared := self.training_of(run.parent or ROOT)):
            return shared.for_trial(spec)
        return run.spec.training

    def _add(self, name: str, run: History) -> None:
        self[name] = self._children.setdefault((run.parent, run.role), {})[name] = run


def numbered(role: Role, index: int) -> str:
    """A child's usual name, such as "trial_00003"."""
    return f"{role}_{index:05d}"
