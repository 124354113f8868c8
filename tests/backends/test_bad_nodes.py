"""A run leaves a node that has a hardware fault or keeps losing workers, and says which it was."""

import pytest

from backends.slurm_kit import fit
from backends.test_contract import FINISHED
from clusters.fixtures import WITH_RAY

ECC = "CUDA error: uncorrectable ECC error encountered"

FAILS_ON_ITS_FIRST_NODE = """
def node():
    return os.environ.get("SLURMD_NODENAME") or os.environ["RAY_RAYLET_PID"]

def loop():
    if not os.path.exists("bad"):
        note("bad", node())
    if open("bad").read().strip() == node():
        {fault}
"""


def hosts(site, run=None):
    return [attempt["workers"][0]["host"] for attempt in site.export(run)["attempts"]]


@pytest.mark.parametrize("site", ["slurm", pytest.param("ray", marks=WITH_RAY)], indirect=True)
def test_a_hardware_fault_moves_the_run_at_once(site):
    source = FAILS_ON_ITS_FIRST_NODE.format(fault=f"raise RuntimeError({ECC!r})") + (
        "config = train.RunConfig('run', backend=backend())\n"
        "train.DataParallelTrainer(loop, run_config=config).fit()"
    )
    output = site.launch(source).wait(0).output
    bad, good = hosts(site)
    assert bad != good
    told = f"node {bad} has a hardware fault, so the run is moving off it"
    assert told in output
    assert told in site.cli("why", "run").output
    assert not site.leftovers()


def test_a_second_loss_on_one_node_moves_the_run(on_slurm):
    loop = FAILS_ON_ITS_FIRST_NODE.format(fault="os.kill(os.getpid(), signal.SIGKILL)")
    output = on_slurm.launch(loop + fit("loop", workers=1)).wait(0).output
    assert hosts(on_slurm) == ["n1", "n1", "n2"]
    assert "node n1 has lost workers twice, so the run is moving off it" in output
    assert on_slurm.ending() == FINISHED


def test_with_no_node_to_spare_the_run_restarts_where_it_is_and_names_the_node(on_slurm):
    loop = f"""
def loop():
    if os.environ["SLURMD_NODENAME"] == "n2" and not os.path.exists("once"):
        note("once", 1)
        raise RuntimeError({ECC!r})
    barrier()
"""
    output = on_slurm.launch(loop + fit("loop", workers_per_node=1)).wait(0).output
    assert "node n2 has a hardware fault\n" in output
    assert len({attempt["job"]["id"] for attempt in on_slurm.export()["attempts"]}) == 1
    assert on_slurm.ending() == FINISHED


def test_a_sweep_keeps_its_other_trials_off_the_node(on_slurm):
    on_slurm.launch(f"""
        def trial(config):
            note("nodes", json.dumps(node := os.environ["SLURMD_NODENAME"]))
            if node == "n1":
                raise RuntimeError({ECC!r})

        tune.Tuner(
            trial,
            tune_config=tune.TuneConfig(num_samples=4, max_concurrent_trials=1),
            run_config=tune.RunConfig("run", backend=backend()),
        ).fit()
        """).wait(0)
    assert on_slurm.notes("nodes") == ["n1", "n2", "n2", "n2", "n2"]
    assert not on_slurm.leftovers()
