"""A run's parent and role are what its first record says, whatever its name."""

from runward._core.tree import RunTree
from runward._model import records as r
from runward._model.exit_codes import Exit, Outcome
from runward._model.records import ROOT, Role
from runward._model.spec import Resources, TrialSpec
from runward._model.states import State
from tests.core.batch import job_spec
from tests.core.kit import sweep

TRIAL = TrialSpec(0, {"lr": 0.1}, b"pickled", Resources(3))


def tree_of(**children):
    tree = RunTree()
    tree.apply(r.Entry(ROOT, 0.0, r.Opened(sweep(2))))
    for name, role in children.items():
        spec = TRIAL if role is Role.TRIAL else job_spec()
        tree.apply(r.Entry(name, 0.0, r.Opened(spec, parent=ROOT, role=role)))
    return tree


def test_children_are_listed_by_their_role_in_the_order_of_their_creation():
    tree = tree_of(job_001=Role.TRIAL, trial_00000=Role.ALLOCATION, a=Role.TRIAL)
    assert (list(tree.trials), list(tree.allocations)) == (["job_001", "a"], ["trial_00000"])
    assert (tree.root.parent, tree.root.role) == (None, None)


def test_a_child_s_children_are_not_the_root_s():
    tree = tree_of(a=Role.TRIAL)
    tree.apply(r.Entry("b", 0.0, r.Opened(TRIAL, parent="a", role=Role.TRIAL)))
    assert (list(tree.trials), list(tree.children("a", Role.TRIAL))) == (["a"], ["b"])


def test_opening_a_child_again_keeps_its_parent_and_role():
    tree = tree_of(a=Role.TRIAL)
    tree.apply(r.Entry("a", 1.0, r.Opened(TRIAL)))
    assert (tree["a"].parent, tree["a"].role, list(tree.trials)) == (ROOT, Role.TRIAL, ["a"])


def test_a_job_that_has_succeeded_is_neither_live_nor_a_result():
    tree = tree_of(a=Role.ALLOCATION, b=Role.ALLOCATION, c=Role.TRIAL)
    success = r.Concluded(Outcome.of(Exit.SUCCESS, ""))
    tree.apply(r.Entry("a", 1.0, success))
    tree.apply(r.Entry("a", 1.0, r.Moved(State.FINISHED)))
    assert (list(tree.live_allocations), tree.has_results) == (["b"], False)
    tree.apply(r.Entry("c", 1.0, success))
    assert tree.has_results


def test_a_trial_trains_with_its_parent_s_settings_and_its_own_config():
    tree = tree_of(a=Role.TRIAL, b=Role.ALLOCATION)
    own = tree.training_of("a")
    assert (own.task.code, own.task.overrides) == ("train.pickle", b"pickled")
    assert (own.config, own.resources, tree.training_of("b")) == (TRIAL.config, Resources(3), None)


def test_a_detached_tree_keeps_the_roles_and_no_later_record():
    tree = tree_of(a=Role.TRIAL, b=Role.ALLOCATION)
    copy = tree.detached()
    tree.apply(r.Entry("a", 1.0, r.Moved(State.SCHEDULING)))
    assert (copy.trials["a"].state, list(copy.allocations)) == (State.INITIALIZING, ["b"])
