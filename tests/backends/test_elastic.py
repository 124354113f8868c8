"""An elastic group on a cluster: it starts in a gap, grows, and outlives any of its nodes."""

import pytest

from backends.kit import IMPORTS
from backends.slurm_kit import fit, job_ids
from backends.test_contract import FINISHED
from support import eventually

LOOP = """
def loop():
    step = shards(checkpoint)[0] if (checkpoint := train.get_checkpoint()) else 0
    while not any(all_gather(os.path.exists("end"))):
        save(step := step + 1)
        time.sleep(0.1)
"""

SCRIPT = """
    import os, torch
    from runward import train
    from runward.train.collective import all_gather
    from runward.train.torch import State, prepare_model

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    model = prepare_model(torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(4, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(torch.randn(60, 4), 4, shuffle=True)
    state = State(model=model, optimizer=optimizer)
    for step in state.steps(loader, micro_batches=3, max_steps=int(os.environ["STEPS"])):
        for batch in step:
            (model(batch) - batch[:, :1].sin()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        weights = sum(each.sum().item() for each in model.parameters())
        train.report({"step": state.step, "weights": weights})
        if any(all_gather(os.path.exists("end"))):
            break
"""


def trains_on(site, *hosts):
    """Wait until an attempt with workers on just these hosts has made a report."""

    def reached():
        export = site.export()
        assert not export.get("exit_code"), export
        if export["status"] != "RUNNING":
            return False
        last = export["attempts"][-1]
        has_saved = any(kept["attempt"] == last["number"] for kept in export["checkpoints"])
        return has_saved and sorted(worker["host"] for worker in last["workers"]) == [*hosts]

    eventually(reached, f"training on {hosts}")


def hold(site, node):
    options = f"--parsable --nodelist={node} --exclusive --output=/dev/null"
    job = site.shell(f"sbatch {options} --wrap 'exec sleep 500'")
    eventually(lambda: site.shell(f"squeue -h -j {job} -o %T") == "RUNNING")
    return job


def test_a_script_starts_in_a_gap_grows_and_outlives_its_first_node(on_slurm, slurm):
    site, other = on_slurm, hold(on_slurm, "n2")
    site.write("train.py", SCRIPT)
    site.write("runward.toml", '[clusters.lab]\nscheduler = "slurm"\npoll_interval_s = 0.5')
    options = "--name", "run", "--on", "lab", "--nnodes", "1:2", "--max-restarts", "0"
    program = site.start_cli("run", *options, "train.py", STEPS="1000000")
    trains_on(site, "n1")
    site.shell(f"scancel {other}")
    trains_on(site, "n1", "n2")
    survivor = job_ids(site)
    with slurm.node_down("n1"):
        trains_on(site, "n2")
        assert site.export()["attempts"][-1]["job"]["id"] in survivor
        site.open_gate("end")
        program.wait(0)
    assert site.ending() == FINISHED
    assert not site.leftovers()

    last = site.export()["metrics"]
    (site.path / "end").unlink()
    site.start_cli("run", "--name", "fixed", "train.py", STEPS=str(last["step"] + 1)).wait(0)
    assert site.export("fixed")["metrics"] == pytest.approx(last, abs=1e-5)


def test_with_no_controller_outside_a_group_loses_a_further_job_and_gets_another(on_slurm, slurm):
    site = on_slurm
    program = site.launch(LOOP + fit("loop", workers=(1, 2), workers_per_node=1))
    trains_on(site, "n1", "n2")
    program.process.terminate()
    with slurm.node_down("n2"):
        trains_on(site, "n1")
    trains_on(site, "n1", "n2")
    site.cli("resize", "run", "1")
    trains_on(site, "n1")
    eventually(lambda: site.shell("squeue -h -t R -o %N") == "n1", "the further job to end")
    site.open_gate("end")
    site.cli("wait", "run")
    eventually(lambda: not site.leftovers())


def test_a_job_goes_on_without_a_node_and_a_further_job_replaces_that(on_slurm, slurm):
    site = on_slurm
    program = site.launch(LOOP + fit("loop", workers=(2, 3), workers_per_node=1))
    trains_on(site, "n1", "n2")
    eventually(lambda: "too few other nodes" in str(site.export()["warnings"]))
    first = site.export()["attempts"][0]["job"]["id"]
    with slurm.node_down("n2"):
        site.until(detail="is waiting")
    trains_on(site, "n1", "n2")
    assert first in job_ids(site)
    site.open_gate("end")
    assert "Going on with the nodes that are left" in program.wait(0).output
    assert not site.leftovers()


def test_in_the_users_own_job_the_survivors_go_on(on_slurm, slurm):
    site = on_slurm
    site.write("main.py", IMPORTS + LOOP + fit("loop", workers=(1, 4), workers_per_node=1))
    site.shell("sbatch --nodes=2 --no-kill --wrap 'python main.py'")
    trains_on(site, "n1", "n2")
    with slurm.node_down("n2"):
        trains_on(site, "n1")
        site.open_gate("end")
        site.until("FINISHED")
    assert site.failures() == [("NODE_FAILURE", [1], "restart")]


def test_on_ray_the_group_grows_and_shrinks_with_the_cluster(on_ray, ray_cluster):
    site = on_ray
    program = site.launch(
        LOOP
        + "scaling = train.ScalingConfig((1, 3), resources_per_worker={'CPU': 3})\n"
        + "config = train.RunConfig('run', backend=backend())\n"
        + "train.DataParallelTrainer(loop, scaling_config=scaling, run_config=config).fit()"
    )
    trains_on(site, "n1", "n2")
    ray_cluster.add_node("n3")
    trains_on(site, "n1", "n2", "n3")
    home = site.export()["attempts"][-1]["workers"][0]["host"]
    with ray_cluster.node_down(home):
        trains_on(site, *sorted({"n1", "n2", "n3"} - {home}))
        site.open_gate("end")
        program.wait(0)
    assert not site.leftovers()
