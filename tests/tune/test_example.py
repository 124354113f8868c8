import sys

from runward import runs


def test_the_digits_sweep_finds_a_good_network_and_hands_over_its_checkpoint(lab, pytestconfig):
    printed = lab.start(sys.executable, pytestconfig.rootpath / "examples/sweep_digits.py").wait(0)
    [run] = runs.find()
    results = run.result()
    accuracy = results.get_best_result().metrics["accuracy"]
    assert (run.status, results.num_terminated) == ("FINISHED", 12)
    assert accuracy > 0.9
    assert f"its checkpoint scores {accuracy:.1%}" in printed.output
