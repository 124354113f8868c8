"""Slurm as sites set it up: tracking by cgroup, grace times, and CPUs that come with each GPU."""

import pytest

from backends.kit import IMPORTS, OnSlurm
from backends.slurm_kit import fill_cluster, fit, job_ids
from backends.test_contract import FINISHED
from support import eventually

SETTINGS = """
KillWait=17
PartitionName=spot Nodes=n[1-2] PriorityTier=0 GraceTime=100 PreemptMode=CANCEL
PartitionName=gpu Nodes=n[1-2] DefCpuPerGPU=3
"""

NOTES_ITS_WARNING = """
def loop():
    if saved_step():
        return
    heard = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: heard.append(signal.Signals(number).name))
    note("at-life", 0)
    left_s = 0
    while not (heard and left_s > {at_least_s}):
        time.sleep(0.05)
        if info := train.get_preemption_info():
            left_s = info.deadline_ms / 1000 - time.time()
    time.sleep(1)  # A second copy of the signal would have come by now.
    note("warned", json.dumps([heard, left_s]))
    save(1)
"""


@pytest.fixture
def site_with(own_slurm, lab):
    def start(settings="", *, tracks_by_cgroup=True):
        return OnSlurm(
            lab, own_slurm(settings=SETTINGS + settings, tracks_by_cgroup=tracks_by_cgroup)
        )

    return start


def preempted(site, *, at_least_s=0, **cluster):
    """Preempt a one-node run. Returns the signals that its worker heard, and the time it had."""
    loop = NOTES_ITS_WARNING.format(at_least_s=at_least_s)
    site.launch(loop + fit("loop", workers=1, **cluster))
    site.at_gate("life")
    fill_cluster(site, "urgent")
    site.until("SCHEDULING", "is waiting")
    assert site.checkpoints() == [(1, "COMMITTED")]
    site.cli("abort", "run")
    [(heard, left_s)] = site.notes("warned")
    return heard, left_s


@pytest.mark.parametrize("tracks_by_cgroup", [True, False])
def test_at_a_preemption_workers_get_sigterm_and_are_promised_killwait(site_with, tracks_by_cgroup):
    heard, left_s = preempted(site_with(tracks_by_cgroup=tracks_by_cgroup))
    assert heard in (
        ["SIGTERM"],
        ["SIGTERM"] * (1 if tracks_by_cgroup else 2),
    )  # As Slurm sends it.
    assert 0 < left_s <= 17


def test_a_job_on_one_node_has_the_whole_grace_time(site_with):
    heard, left_s = preempted(site_with(), queue="spot", at_least_s=17)
    assert heard == ["SIGTERM"]
    assert left_s <= 100 + 17


def test_the_warning_signal_at_a_preemption_is_not_taken_for_the_time_limit(site_with):
    site = site_with("SlurmctldParameters=preempt_send_user_signal")
    heard, left_s = preempted(site, queue="spot")
    assert heard == ["SIGUSR1"]
    assert 17 < left_s <= 100 + 17
    assert "OUT_OF_WALLTIME" not in [name for name, _, _ in site.failures()]


def test_a_batch_job_that_saves_and_exits_at_that_signal_is_submitted_again(site_with):
    site = site_with("SlurmctldParameters=preempt_send_user_signal")
    script = "#!/bin/bash\ntrap 'exit 0' USR1; echo 0 >>at-life; while :; do sleep 0.1; done"
    site.write("job.sh", script)
    options = ("--queue=spot", "--time=30", "--directive=--signal=B:USR1@60", "--name=run")
    site.start_cli("submit", "--on=slurm", *options, "job.sh")
    site.at_gate("life")
    fill_cluster(site, "urgent")
    site.until("SCHEDULING", "is waiting")
    assert site.failures() == [("PREEMPTED", [], "restart")]


@pytest.mark.parametrize("where", ["directive", "environment"])
def test_a_signal_option_of_the_user_s_does_not_replace_the_warning(on_slurm, where):
    site, asked = on_slurm, "TERM@90"
    site.env |= {"SBATCH_SIGNAL": asked} if where == "environment" else {}
    directives = [f"--signal={asked}"] if where == "directive" else []
    loop = NOTES_ITS_WARNING.format(at_least_s=0)
    # Slurm looks for jobs to warn every 30 s, so the test only checks what it was asked to send.
    spy = '#!/bin/sh\necho "$SBATCH_SIGNAL" >>~/variable; exec /usr/bin/sbatch "$@"'
    site.write("bin/sbatch", spy.replace("~", str(site.path))).chmod(0o755)
    site.launch(loop + fit("loop", workers=1, time_limit="30m", directives=directives))
    site.at_gate("life")
    script = site.lines("runs/run/job_001/job/attempt-1.sh")
    assert [line for line in script if "--signal" in line][-1] == "#SBATCH --signal=B:USR1@90"
    assert site.lines("variable") == [""]
    site.shell(f"scancel --batch --signal=USR1 {job_ids(site)[0]}")
    site.until("SCHEDULING", "is waiting")
    assert site.notes("warned")[0][0] == ["SIGTERM"]
    assert [name for name, _, _ in site.failures()] == ["OUT_OF_WALLTIME"]
    site.cli("abort", "run")


NOTES_ITS_SHARE = """
def loop():
    names = ("SLURM_CPUS_ON_NODE", "CUDA_VISIBLE_DEVICES", "SLURM_JOB_PARTITION")
    if rank() == 0:
        note("given", json.dumps([os.environ[name] for name in names]))
"""


def test_gpus_come_with_the_cpus_that_the_site_or_the_user_gives_them(site_with):
    site = site_with()
    cases = [("gpu", []), ("main", []), ("main", ["--cpus-per-gpu=3"]), ("gpu", ["-c", "1"])]
    runs = (
        fit("loop", name=f"run{at}", needs={"GPU": 1}, queue=queue, directives=[" ".join(words)])
        for at, (queue, words) in enumerate(cases)
    )
    site.launch(NOTES_ITS_SHARE + "".join(runs)).wait(0)
    assert [cpus for cpus, _, _ in site.notes("given")] == ["6", "2", "6", "2"]


@pytest.mark.parametrize("gpus", ["1", "fake:1"])
def test_an_allocation_made_with_gpus_for_each_task_shows_all_of_them(site_with, gpus):
    site = site_with()
    site.write("main.py", IMPORTS + NOTES_ITS_SHARE + fit("loop", workers=3, needs={"GPU": 1}))
    options = f"--wait --nodes=2 --ntasks=3 --gpus-per-task={gpus} --output=out"
    site.shell(f"sbatch {options} --wrap 'python main.py'")
    assert site.ending() == FINISHED, site.lines("out")
    assert [visible for _, visible, _ in site.notes("given")] == ["0,1"]


def test_jobs_are_sized_for_the_partition_that_the_environment_names(site_with):
    site = site_with("NodeName=big NodeHostname=localhost Port=17003 CPUs=32 State=FUTURE\n")
    site.sandbox.admin("scontrol update NodeName=big State=DRAIN Reason=test")
    site.sandbox.admin("scontrol update PartitionName=main Nodes=big,n[1-2]")
    site.env["SBATCH_PARTITION"] = "gpu"
    site.launch(NOTES_ITS_SHARE + fit("loop", needs={"CPU": 5})).wait(0)
    assert site.ending() == FINISHED
    assert [worker["host"] for worker in site.export()["attempts"][0]["workers"]] == ["n1", "n2"]
    assert site.notes("given")[0][2] == "gpu"


def test_a_job_submitted_from_inside_another_does_not_inherit_its_memory(on_slurm):
    site = on_slurm
    outer = {"SLURM_MEM_PER_NODE": "7000", "SLURM_MEM_PER_GPU": "1", "SLURM_RESTART_COUNT": "2"}
    site.env |= outer
    site.launch(NOTES_ITS_SHARE + fit("loop", workers_per_node=1)).wait(0)
    assert site.ending() == FINISHED


def test_run_takes_the_resources_that_submit_does_in_sbatch_s_spellings(on_slurm):
    site = on_slurm
    site.write(
        "train.py", "import os; os.system('echo $GREETING; scontrol show job $SLURM_JOB_ID')"
    )
    options = "-N 1 -n 2 -c 2 --gpus 2 --mem 3000 --time 4 -q short -p main -A lab"
    others = ("--directive=--constraint=slow", "--setup", "export GREETING=hello")
    output = site.cli("run", "--on", "slurm", *options.split(), *others, "train.py").output
    shown = "hello MinMemoryNode=3000M TimeLimit=00:04:00 QOS=short Features=slow CPUs/Task=4"
    assert all(each in output for each in [*shown.split(), "gpu:2", "[rank 1]"]), output


WAITS_FOR_ITS_VALIDATION = """
def loop():
    for step in (1, 2):
        save(step, validation=True)
        note("seen", train.get_all_reported_checkpoints()[-1].metrics["score"])
"""


@pytest.mark.parametrize("limit", [{"qos": "onejob"}, {"max_jobs": 1}])
def test_with_one_job_allowed_workers_that_wait_for_validations_host_them(on_slurm, limit):
    site, validate = on_slurm, "lambda checkpoint: {'score': shards(checkpoint)[0]}"
    site.launch(WAITS_FOR_ITS_VALIDATION + fit("loop", workers=1, validate=validate, **limit)).wait(
        0
    )
    assert site.ending() == FINISHED
    assert site.notes("seen") == [1, 2]
    assert not site.leftovers()


@pytest.mark.parametrize("step", ["srun sleep 100", "bash step.sh"], ids=["shown", "hidden"])
def test_a_batch_job_whose_step_is_ended_by_a_grace_time_has_not_finished(site_with, step):
    site = site_with()
    site.write("step.sh", "srun sleep 100")
    site.write("job.sh", f"#!/bin/bash\n{step}; echo done")
    site.start_cli("submit", "--on=slurm", "--queue=spot", "--name=run", "job.sh")
    eventually(lambda: "sleep 100" in site.shell("ps -C sleep -o args= || true"))
    fill_cluster(site, "urgent")
    site.until("SCHEDULING", "is waiting")
    assert site.failures() == [("PREEMPTED", [], "restart")]
