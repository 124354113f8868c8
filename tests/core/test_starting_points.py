"""The checkpoint that a run takes from one that it has waited for."""

from msgspec.structs import replace

from runward._core.opening import open_tree
from runward._core.succession import spec_to_run
from runward._core.tree import RunTree
from runward._model.records import ROOT, Entry, Opened, WaitEnded
from runward._model.spec import Origin, Script, StartingPoint, TrainSpec

UNTAKEN, TAKEN = StartingPoint("a", "a"), StartingPoint("a", "/a/checkpoint", "1.start")
SPEC = TrainSpec(Script(("main.py",)), Origin("/", (), "", ""), after=("a",), start_from=UNTAKEN)


def launched_again_with(spec):
    """The run, whose controller took the checkpoint only after this launch had looked."""
    tree = RunTree()
    for record in (Opened(SPEC), WaitEnded(True, TAKEN)):
        tree.apply(Entry(ROOT, 1.0, record))
    for run, opened in [*open_tree(tree, spec_to_run(tree, spec, new_token="t"))]:
        tree.apply(Entry(run, 2.0, opened))
    return tree.root


def test_a_launch_that_missed_the_taking_keeps_the_checkpoint():
    run = launched_again_with(SPEC)
    assert (run.spec.start_from, run.awaits_runs) == (TAKEN, False)


def test_a_run_that_is_given_another_source_waits_again():
    best = StartingPoint("a:best", "a")
    run = launched_again_with(replace(SPEC, start_from=best))
    assert (run.spec.start_from, run.awaits_runs) == (best, True)
