"""Runs on a cluster that look after themselves once their controller has gone."""

import pytest

from backends.slurm_kit import count_submissions, fill_cluster, fit, job_ids
from backends.test_contract import FINISHED
from backends.test_slurm_sweeps import sweep
from runward._store.folder import Folder
from runward._store.journal.segments import holders
from support import eventually


def controllers(site):
    """For each that has held the run, the first first, whether it was one without a person."""
    return [each.yields for each in holders(Folder(site.storage / "run").journal)][::-1]


def leave(site, controller):
    controller.process.kill()
    controller.wait()
    eventually(lambda: controllers(site)[-1], "a job to take over")


def until_ended(site):
    eventually(lambda: site.export()["exit_code"], "the run to end")
    eventually(lambda: not site.leftovers(), "its jobs to leave")
    return site.ending()


def has_follow_up(site):
    return any("runward-follow" in job for job in site.reservations())


def test_a_job_goes_on_with_a_sweep_and_disturbs_no_trial(on_slurm):
    site = on_slurm
    callback = """
class Noting(train.UserCallback):
    def after_status_change(self, run_context, status, detail):
        if not run_context.trial:
            note("heard", json.dumps([status, "SLURM_JOB_ID" in os.environ]))
"""
    source = sweep(8, "pass_gate('go')", workers_per_node=2, max_jobs=2)
    controller = site.launch(callback + source.replace('"run",', '"run", callbacks=[Noting()],'))
    site.at_gate("go", 4)
    leave(site, controller)
    site.cli("pause", "run")
    holder = next(holders(Folder(site.storage / "run").journal))
    site.signal(holder.pid, "KILL")
    eventually(lambda: len(controllers(site)) > 2, "another to take over")
    site.open_gate("go")
    eventually(lambda: site.export()["status"] == "PAUSED" and len(site.notes("done")) == 4)

    site.cli("resume", "run", "--detach")
    site.cli("wait", "run")
    assert until_ended(site) == FINISHED
    assert (sorted(site.notes("done")), len(site.lines("at-go"))) == (list(range(8)), 8)
    eventually(lambda: site.notes("heard")[-1] == ["FINISHED", False])


@pytest.mark.parametrize(
    ("cluster", "ending"), [({}, FINISHED), ({"setup": "false"}, ("ERRORED", "SETUP_FAILED"))]
)
def test_a_run_whose_caller_left_while_it_was_queued_reaches_its_end(on_slurm, cluster, ending):
    site, blocker = on_slurm, fill_cluster(on_slurm)
    controller = site.launch(
        fit("lambda: save(1, validation=True)", validate="lambda _: {}", **cluster)
    )
    site.until("SCHEDULING", "is waiting")
    controller.process.kill()
    controller.wait()
    assert "and will take over" in site.cli("status", "run").output
    site.shell(f"scancel {blocker}")
    site.cli("wait", "run", expect=int(ending != FINISHED))
    assert until_ended(site) == ending
    assert site.checkpoints() == [(1, "VALIDATED")] * (ending == FINISHED)


def test_a_run_whose_queued_job_is_cancelled_behind_its_back_is_unattended(on_slurm):
    site = on_slurm
    fill_cluster(site)
    controller = site.launch(fit("lambda: None"))
    [job] = site.until("SCHEDULING", "is waiting")["jobs"]
    controller.process.kill()
    controller.wait()
    site.shell(f"scancel {job['id']}")
    assert "UNATTENDED" in site.cli("wait", "run", expect=3).output


def test_a_sweep_comes_back_when_its_controllers_node_dies(on_slurm):
    site = on_slurm
    controller = site.launch(sweep(3, "pass_gate('go')", workers_per_node=1, max_jobs=1))
    site.at_gate("go")
    leave(site, controller)
    eventually(lambda: has_follow_up(site), "a follow-up job")
    with site.sandbox.node_down(site.shell("squeue -h -t R -o %N")):
        site.at_gate("go", 2)
        site.open_gate("go")
        eventually(lambda: site.export()["exit_code"], "the run to end")
    assert until_ended(site) == FINISHED
    assert sorted(site.notes("done")) == [0, 1, 2]


@pytest.mark.parametrize("how", ["abort", "scancel"])
def test_an_abort_or_a_cancel_ends_the_chain(on_slurm, how):
    site = on_slurm
    controller = site.launch(fit("three_steps"))
    site.at_gate("go", 2)
    [job] = job_ids(site)
    leave(site, controller)
    eventually(lambda: has_follow_up(site), "a follow-up job")
    site.cli("abort", "run") if how == "abort" else site.shell(f"scancel {job}")
    expected = ("ABORTED", "ABORTED") if how == "abort" else ("ERRORED", "CANCELLED")
    assert until_ended(site) == expected


def test_a_follow_up_job_asks_for_the_least_that_its_qos_will_run(on_slurm):
    site = on_slurm
    controller = site.launch(fit("three_steps", qos="twocores"))
    site.at_gate("go", 2)
    leave(site, controller)
    eventually(lambda: has_follow_up(site), "a follow-up job")
    assert site.shell("squeue -h -n runward-follow -o %C") == "2"


def test_a_follow_up_job_that_is_refused_is_told_of(on_slurm):
    site = on_slurm
    controller = site.launch(fit("three_steps", qos="onejob"))
    site.at_gate("go", 2)
    leave(site, controller)
    eventually(lambda: "a follow-up job was not accepted" in site.cli("status", "run").output)
    site.open_gate("go")
    assert until_ended(site) == FINISHED


def test_fit_takes_the_run_back_from_a_job(on_slurm):
    site = on_slurm
    controller = site.launch(fit("three_steps"))
    site.at_gate("go", 2)
    leave(site, controller)
    again = site.launch(fit("three_steps"))
    eventually(lambda: "adopting run" in again.output)
    site.open_gate("go")
    assert "FINISHED" in again.wait(0).output
    assert (controllers(site), len(site.export()["attempts"])) == ([False, True, False], 1)
    assert until_ended(site) == FINISHED


@pytest.mark.parametrize("command", ["sbatch", "sbatch squeue sinfo scontrol scancel sacct"])
def test_where_nodes_cannot_submit_the_job_does_what_it_can_and_says_so(on_slurm, command):
    site = on_slurm
    refusal = "sbatch: error: Batch job submission failed: Access/permission denied"
    said, status = (refusal, 1) if command == "sbatch" else ("command not found", 127)
    for name in command.split():
        script = f'#!/bin/sh\n[ ! -e {site.path}/gone ] && exec /usr/bin/{name} "$@"\n'
        site.write(f"bin/{name}", f"{script}echo '{said}' >&2; exit {status}").chmod(0o755)
    body = "pass_gate(f'go-{config[\"number\"] // 2}')"
    controller = site.launch(sweep(4, body, workers_per_node=1, max_jobs=1))
    site.at_gate("go-0")
    job = site.shell("/usr/bin/squeue -h -o %i")
    site.write("gone")
    leave(site, controller)
    site.open_gate("go-0")
    site.at_gate("go-1")
    site.shell(f"/usr/bin/scancel --batch --signal=USR1 {job}")
    eventually(lambda: "PREEMPTING" in (site.storage / "run/controller.log").read_text())
    site.open_gate("go-1")
    eventually(lambda: not site.shell("/usr/bin/squeue -h"), "the job to leave")
    (site.path / "gone").unlink()
    status = site.cli("status", "run").output
    assert "UNATTENDED" in status
    assert "compute nodes can't submit jobs here" in status
    site.cli("resume", "run")
    assert sorted(set(site.notes("done"))) == [0, 1, 2, 3]


def test_controllers_that_achieve_nothing_stop_taking_over(on_slurm):
    site, submissions = on_slurm, count_submissions(on_slurm)
    callback = """
class Fatal(train.UserCallback):
    def after_status_change(self, run_context, status, detail):
        if os.path.exists("fatal"):
            os.kill(os.getpid(), signal.SIGKILL)
"""
    source = fit("lambda: pass_gate('go')", workers=1).replace(
        "'run',", "'run', callbacks=[Fatal()],"
    )
    controller = site.launch(callback + source)
    site.at_gate("go")
    site.write("fatal")
    leave(site, controller)
    eventually(lambda: "so no more will" in str(site.export()["warnings"]))
    site.open_gate("go")
    eventually(lambda: not site.leftovers(), "the chain to end")
    assert "UNATTENDED" in site.cli("status", "run").output
    assert submissions() <= 7
