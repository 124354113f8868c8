"""The records with which a new controller starts a tree of runs, or carries it on."""

from collections.abc import Iterator, Mapping
from typing import Literal

from msgspec.structs import replace

from runward._core.events import RetryRequested
from runward._core.history import History
from runward._core.tree import Runs, RunTree
from runward._model.exit_codes import Exit, Outcome
from runward._model.reasons import Why, is_for
from runward._model.records import ROOT, Opened
from runward._model.spec import JobSpec, MapSpec, Spec, SweepSpec, TrialSpec
from runward._model.states import State

Errored = Literal["keep", "resume", "restart"]
"""What becomes of children that are ERRORED."""


def open_tree(
    tree: RunTree,
    spec: Spec,
    *,
    has_new_code: bool = False,
    is_changed: bool = False,
    errored: Errored = "keep",
    new_specs: Mapping[str, TrialSpec] | None = None,
    only: str | None = None,
) -> Iterator[tuple[str, Opened]]:
    """`is_changed` says that `spec` is another experiment. `new_specs` are for unended trials.

    `only` is a trial that is to go on even if it has errored, and alone if its sweep has finished.
    """

    def openings() -> Iterator[tuple[str, Opened]]:
        root = tree.get(ROOT)
        yield (
            ROOT,
            _changed(root, spec) if root and is_changed else open_run(root, spec, has_new_code),
        )
        yield from _adopt_jobs(tree)
        yield from ((name, Opened(x.spec)) for name, x in tree.workers.items() if not x.is_terminal)
        for name, trial in tree.trials.items():
            own, has_errored = (new_specs or {}).get(name, trial.spec), trial.state is State.ERRORED
            if only and name != only and tree.root.state is State.FINISHED:
                continue
            if has_errored and errored == "restart":
                yield name, Opened(own, from_scratch=True)
            elif trial.is_blameless or (has_errored and (errored == "resume" or name == only)):
                yield name, _changed(trial, own) if is_changed else Opened(own)
            elif is_changed and not has_errored and trial.success is None:
                yield name, _changed(trial, own)
            elif trial.state not in (State.ERRORED, State.FINISHED):
                yield name, open_run(trial, trial.spec, has_new_code)

    # New code redoes failed validations, unless a live job would tell of the old failures again.
    revalidates = has_new_code and not tree.live_allocations
    for name, opened in openings():
        has_failed = name in tree and bool(tree[name].failed_checkpoints)
        yield name, replace(opened, revalidate=revalidates and has_failed)


def open_to_abort(tree: RunTree) -> Iterator[tuple[str, Opened]]:
    aborted = Outcome.of(Exit.ABORTED, Why.ABORT_REQUESTED())
    yield ROOT, Opened(tree.root.spec, tree.root.spent, aborted)
    yield from _adopt_jobs(tree)


def open_to_carry_on(tree: RunTree) -> Iterator[tuple[str, Opened]]:
    """With no person behind the new controller, nothing is tried again and no abort is dropped."""
    for name, run in tree.items():
        if not run.is_terminal:
            yield name, Opened(run.spec, run.spent, run.outcome or run.success, is_handover=True)


def is_done(tree: RunTree, request: RetryRequested) -> bool:
    """Whether the same code would find nothing left to do."""
    return tree.root.state is State.FINISHED and not retried(tree.trials, request)


def retried(children: Runs, request: RetryRequested) -> list[str]:
    """The children that have ended, and that this request carries on."""

    def is_wanted(name: str, child: History) -> bool:
        if child.state is State.FINISHED or not (outcome := child.final_outcome):
            return False
        if request.only:
            return name == request.only
        if child.state is State.ABORTED:  # One that a time budget left out would be left out again.
            return not is_for(outcome.message, Why.NEVER_STARTED)
        return request.errored_too or child.is_blameless

    return [name for name, child in children.items() if is_wanted(name, child)]


def open_run(history: History | None, spec: Spec, has_new_code: bool = False) -> Opened:
    if history is None or history.state is State.FINISHED or isinstance(spec, SweepSpec | MapSpec):
        return Opened(spec)
    if isinstance(spec, JobSpec) and not history.is_terminal:
        return Opened(spec, history.spent, history.outcome)  # A cancel may have gone out.
    if history.success is not None:
        return Opened(spec, outcome=history.success)
    if history.is_terminal or has_new_code:
        return Opened(spec)
    # Only the controller was lost, which changes neither the budget nor a failure's verdict.
    return Opened(spec, history.spent, None if history.is_aborting else history.outcome)


def _changed(history: History, spec: Spec) -> Opened:
    """With no checkpoint to go on from, another experiment keeps none of the earlier results."""
    return Opened(spec, from_scratch=not (isinstance(spec, SweepSpec) or history.checkpoints))


def _adopt_jobs(tree: RunTree) -> Iterator[tuple[str, Opened]]:
    return ((name, open_run(job, job.spec)) for name, job in tree.live_allocations.items())
