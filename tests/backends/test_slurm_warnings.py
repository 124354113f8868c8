"""Slurm warns every process of a job, and the work is done all the same."""

from backends.slurm_kit import fill_cluster, fit, job_ids
from backends.test_contract import FINISHED

READS_FROM_A_LOADER = """
def loop():
    import torch

    step = saved_step()
    for batch, _ in enumerate(torch.utils.data.DataLoader(range(10**6), num_workers=1)):
        if batch == 0:
            note("at-life", step)
        if step:
            return
        if train.get_preemption_info():
            save(1)
        time.sleep(0.05)
"""
SAVES_AND_EXITS = """
    import os, signal, time

    asked = []
    signal.signal(signal.SIGUSR1, lambda *_: asked.append(True))
    is_resumed = os.path.exists("saved")
    print(int(is_resumed), file=open("at-life", "a"), flush=True)
    while not (asked or is_resumed):
        time.sleep(0.05)
    open("saved", "w").close()
    """


def test_a_preemption_spares_a_loaders_children_so_the_workers_save(on_slurm):
    site = on_slurm
    program = site.launch(READS_FROM_A_LOADER + fit("loop", workers_per_node=1, grace_period_s=1))
    site.at_gate("life", 2)
    urgent = fill_cluster(site, "urgent")
    site.until("SCHEDULING", "is waiting")
    site.shell(f"scancel {urgent}")
    program.wait(0)
    assert site.notes("at-life") == [0, 0, 1, 1]
    assert [name for name, _, _ in site.failures()] == ["PREEMPTED"]
    assert site.ending() == FINISHED


def test_a_script_that_saves_and_exits_zero_is_started_again(on_slurm):
    site = on_slurm
    site.write("train.py", SAVES_AND_EXITS)
    program = site.start_cli("run", "--name", "run", "--on", "slurm", "--time", "10m", "train.py")
    site.at_gate("life")
    site.shell(f"scancel --batch --signal=USR1 {job_ids(site)[0]}")
    program.wait(0)
    assert site.notes("at-life") == [0, 1]
    assert site.ending() == FINISHED
