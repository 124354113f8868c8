"""What becomes of a new spec that is given under the name of an existing run."""

from msgspec.structs import replace

from runward._core.experiment import SEED
from runward._core.tree import RunTree
from runward._model.reasons import Reason, Why
from runward._model.spec import JobSpec, MapSpec, RootSpec, StartingPoint, SweepSpec, with_start
from runward._model.states import State


def refusal_of(tree: RunTree, new: RootSpec) -> Reason | None:
    """Why the run can't be carried on with this spec. `experiment` has the rules on its config."""
    run, old = tree.root, tree.root.spec
    if old.kind != new.kind:
        return Why.NAME_OF_OTHER_KIND(kind=old.kind, wanted=new.kind)
    if not (old.training and new.training):  # A batch job is sent again only if it never ran.
        if run.is_terminal and (run.state is not State.ERRORED or run.job_may_have_run):
            why = Why.JOB_FINISHED_BEFORE if run.state is State.FINISHED else Why.JOB_ENDED_BEFORE
            return why(state=run.state)
    elif tree.live_allocations and old.training.backend["type"] != new.training.backend["type"]:
        return Why.BACKEND_IN_USE()
    elif isinstance(old, MapSpec) and isinstance(new, MapSpec):
        is_same = old.tasks.digest == new.tasks.digest
        return Why.ITEMS_IN_USE() if tree.live_allocations and not is_same else None
    elif old.training.storage_url != new.training.storage_url and (
        tree.live_allocations or any(each.checkpoints for each in tree.values())
    ):
        url = old.training.storage_url
        return Why.CHECKPOINTS_AT_URL(url=url) if url else Why.CHECKPOINTS_IN_FOLDER()
    return None


def spec_to_run(tree: RunTree, new: RootSpec | None, *, new_token: str) -> RootSpec:
    """A run keeps its token and a sweep its seed. A batch job that is live is adopted as it is."""
    old = tree.root.spec if tree else new
    assert isinstance(old, RootSpec)
    if new is None or isinstance(new, JobSpec):
        return new if new and tree and tree.root.is_terminal else old
    if new.untaken_start and (own := lasting_start(tree, new.untaken_start.asked)):
        new = with_start(new, own)  # A controller has taken it since the launch looked.
    token = old.training.token if tree and old.training else new_token
    if not isinstance(new, SweepSpec):
        return new.with_training(replace(new.training, token=token))
    seed = new.trial.experiment.get(SEED, old.seed if isinstance(old, SweepSpec) else new.seed)
    return replace(new, trial=replace(new.trial, token=token), seed=int(seed))


def taken_start(tree: RunTree, asked: str) -> StartingPoint | None:
    """The run's own copy of what `asked` stood for, if it has one."""
    training = tree.root.spec.training if tree else None
    own = training.start_from if training else None
    return own if own and own.code and own.asked == asked else None


def lasting_start(tree: RunTree, asked: str) -> StartingPoint | None:
    """A run that is live or has results keeps its files, whatever the source has by now."""
    own = taken_start(tree, asked)
    return own if own and (tree.has_results or not tree.root.is_terminal) else None
