"""What befalls a training job on Slurm, with a controller to see it and without.

A requeued job waits 11 s before it can start again, so there are as few requeues as will do.
"""

import signal

import pytest

from backends.slurm_kit import count_submissions, fill_cluster, fit, job_ids
from backends.test_contract import FINISHED, NOISE
from support import eventually

SAVES_WHEN_WARNED = """
def loop():
    step = saved_step()
    note("at-life", step)
    while not train.get_preemption_info():
        time.sleep(0.1)
    if not step and not os.path.exists("stuck"):
        save(1)
    time.sleep(600)
"""


def failure_names(site):
    return [name for name, _, _ in site.failures()]


def test_a_crashed_rank_restarts_with_no_controller_and_fit_adopts_the_job(on_slurm):
    site, submissions = on_slurm, count_submissions(on_slurm)
    controller = site.launch(fit("three_steps", needs={"CPU": 5}, controllers_in_jobs=False))
    site.at_gate("go", 2)
    workers, [job] = site.worker_pids(), job_ids(site)
    assert [worker["host"] for worker in site.export()["attempts"][0]["workers"]] == ["n1", "n2"]
    controller.process.terminate()
    controller.wait(-signal.SIGTERM)

    site.signal(workers[1], "KILL")
    site.at_gate("go", 4)
    program = site.launch(fit("three_steps", workers=3))
    program.wait_for("rank 1 was killed by SIGKILL")
    site.open_gate("go")
    output = program.wait(0).output
    assert f"adopting run, with its job {job}" in output
    assert "goes on with the earlier code and settings" in output
    assert site.failures() == [("WORKER_LOST", [1], "restart")]
    assert [site.notes(f"steps-{rank}") for rank in range(3)] == [[1, 2, 3], [1, 2, 3], []]
    assert site.ending() == FINISHED
    assert submissions() == 1


def test_a_lost_node_and_a_preemption_requeue_the_job_and_a_pause_cancels_it(on_slurm, slurm):
    site, submissions = on_slurm, count_submissions(on_slurm)
    program = site.launch(SAVES_WHEN_WARNED + fit("loop", workers_per_node=1, grace_period_s=0.5))
    site.at_gate("life", 2)
    site.write("stuck")
    with slurm.node_down("n2"):
        assert site.until(detail="is waiting")["status"] == "SCHEDULING"
    site.at_gate("life", 4)
    site.until("RUNNING")  # Or the last wait in the queue could be taken for the next.
    (site.path / "stuck").unlink()

    urgent = fill_cluster(site, "urgent")
    site.until("SCHEDULING", "is waiting")
    site.shell(f"scancel {urgent}")
    assert site.at_gate("life", 6) == [0, 0, 0, 0, 1, 1]
    site.until("RUNNING")
    assert failure_names(site) == ["NODE_FAILURE", "PREEMPTED"]

    # Slurm kills the agents one by one, which the last of them must not take for a lost node.
    urgent = fill_cluster(site, "urgent")
    site.until("SCHEDULING", "is waiting")
    site.cli("pause", "run")
    site.until("PAUSED")
    assert job_ids(site) == [urgent]
    site.cli("abort", "run")
    output = program.wait(0).output
    assert failure_names(site) == ["NODE_FAILURE", "PREEMPTED"]
    assert output.count("lost a node") == output.count("was preempted") == 1, output
    assert not NOISE.search(output), output
    assert submissions() == 3  # Two are the urgent jobs.


def test_at_its_time_limit_a_job_requeues_itself_until_it_makes_no_progress(on_slurm):
    site = on_slurm
    cluster = {"workers_per_node": 1, "time_limit": "1m", "grace_period_s": 0.5}
    controller = site.launch(SAVES_WHEN_WARNED + fit("loop", **cluster))
    site.at_gate("life", 2)
    [job] = job_ids(site)
    controller.process.kill()
    controller.wait()
    eventually(lambda: len(site.lines("at-life")) == 4, "the job's second life", timeout_s=150)
    assert site.notes("at-life") == [0, 0, 1, 1]
    site.until("RUNNING", "attempt 2")

    resumed = site.start_cli("resume", "run")
    resumed.wait_for("adopting")
    workers = site.worker_pids()
    site.shell(f"scancel --batch --signal=USR1 {job}")
    site.until(detail="workers may save")
    site.signal(workers[0], "KILL")  # It would sit out the 11 s that it has to save.
    output = resumed.wait(1).output
    assert f"adopting run, with its job {job}" in output
    assert "twice with no checkpoint between" in output
    assert site.ending() == ("ERRORED", "OUT_OF_WALLTIME")
    assert failure_names(site) == ["OUT_OF_WALLTIME"] * 2
    assert site.checkpoints() == [(1, "COMMITTED")]
    assert [each["id"] for each in site.export()["jobs"]] == [job]
    assert not site.leftovers()


def test_a_killed_agent_costs_a_new_job_and_scancel_ends_the_run(on_slurm):
    site = on_slurm
    site.write("noted.sh", 'echo $$ >"agent-$SLURM_NODEID"\nexec "$@"')
    program = site.launch(fit("three_steps", workers_per_node=1, launcher="sh noted.sh"))
    for lives, node in enumerate((0, 1), 1):
        workers = site.at_gate("go", 2 * lives)
        site.signal(site.lines(f"agent-{node}")[0], "KILL")
        site.at_gate("go", 2 * lives + 2)
        assert not site.alive(workers)

    site.shell("scancel --me")
    output = program.wait(0).output
    assert failure_names(site) == ["WORKER_LOST", "NODE_FAILURE", "CANCELLED"]
    assert site.ending() == ("ERRORED", "CANCELLED")
    assert "the agent on n2 was lost" in output
    assert not NOISE.search(output.partition("the agent on n2")[2]), output
    assert site.notes("steps-0") == [1]
    assert not site.leftovers()


@pytest.mark.usefixtures("slurm_with_memory_limits")
def test_a_worker_that_outgrows_its_job_s_memory_is_not_retried(on_slurm):
    greedy = fit("lambda: b'x' * 400 * 2**20", workers=1, needs={"memory": 200 * 2**20})
    on_slurm.launch(greedy).wait(0)
    assert on_slurm.ending() == ("ERRORED", "OUT_OF_MEMORY")
    assert len(on_slurm.export()["attempts"]) == 1


def test_work_that_ended_with_no_controller_is_not_done_again_after_an_abort(on_slurm):
    site, submissions = on_slurm, count_submissions(on_slurm)
    controller = site.launch(fit("lambda: pass_gate('go')", workers=1, controllers_in_jobs=False))
    site.at_gate("go")
    controller.process.kill()
    controller.wait()
    site.open_gate("go")
    [news] = site.storage.glob("run/job_001/mailbox/news-1.jsonl")
    eventually(lambda: "ended" in news.read_text().lower(), "the workers to return")

    site.cli("abort", "run")
    assert site.ending() == ("ABORTED", "ABORTED")
    assert not site.reservations()
    site.cli("resume", "run")
    assert site.ending() == FINISHED
    assert len(site.lines("at-go")) == submissions() == 1


def test_an_outage_pauses_the_run_and_a_third_ctrl_c_leaves_the_abort_for_later(on_slurm):
    site = on_slurm
    outage = "slurm_load_jobs error: Unable to contact slurm controller (connect failure)"
    for command in ("sinfo", "scancel"):
        script = f'[ ! -e {site.path}/down ] || {{ echo "{outage}" >&2; exit 1; }}'
        script = f'#!/bin/sh\n{script}\nexec /usr/bin/{command} "$@"'
        site.write(f"bin/{command}", script).chmod(0o755)
    blocker = fill_cluster(site)
    down = site.write("down")
    program = site.launch(fit("three_steps", backoff_tries=1))
    program.wait_for("PAUSED")
    assert program.output.count(outage) == 1, program.output
    site.cli("pause", "run")  # This gives up the first allocation, which has no job yet.
    down.unlink()
    site.cli("resume", "run")
    program.wait_for("submitted job")

    site.write("down")
    program.process.send_signal(signal.SIGINT)
    assert site.until(detail="could not cancel the job")["detail"].startswith("aborting")

    def has_left():
        program.process.send_signal(signal.SIGINT)
        return "To complete the abort: runward abort run" in program.output

    eventually(has_left, "the controller to leave")
    program.wait()
    assert len(job_ids(site)) == 2
    down.unlink()
    site.cli("abort", "run")
    assert site.ending() == ("ABORTED", "ABORTED")
    assert job_ids(site) == [blocker]

    site.start_cli("resume", "run").wait_for("submitted job")
    assert sorted(path.name for path in site.storage.glob("run/job_*")) == ["job_002", "job_003"]
    site.cli("abort", "run")
