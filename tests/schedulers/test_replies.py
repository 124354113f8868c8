"""Replies that can't be provoked here: PBS's, LSF's, and those of other Slurm sites.

They are written after the manuals, not recorded, and the expected verdicts are model-labelled.
"""

from pathlib import Path

import pytest

from runward import schedulers
from runward._model.errors import UsageError
from runward.schedulers import Exit, ExitCode, Phase, QueueFull, Request, SchedulerError
from schedulers.driver import Answer, framed, local_shell

NAMES = ("slurm", "sge", "pbs", "lsf", "direct")
FAILED = "sbatch: error: Batch job submission failed:"
POLICY = f"{FAILED} Job violates accounting/QOS policy (job submit limit, user's size)"
NOTHING = (0, "", "")


def verdict(name: str, answer: Answer, **patterns: list[str]) -> object:
    try:
        outcome = schedulers.get(name, **patterns).parse_submit_output(*answer)
    except SchedulerError as error:
        return type(error)
    return outcome.status if isinstance(outcome, ExitCode) else outcome


def summary(name: str, answer: Answer, *job_ids: str) -> list[tuple[object, ...]]:
    statuses = schedulers.get(name).parse_status_output(*answer, job_ids=job_ids)
    return [(s.phase, s.nodes, s.cause and s.cause.status) for s in statuses.values()]


def ending(name: str, job_id: str, *answers: Answer) -> object:
    status = schedulers.get(name).parse_post_mortem_output(
        *framed(*answers), job_id=job_id, request=Request()
    )
    return status.cause.status if status.cause else status.phase


@pytest.mark.parametrize(
    ("name", "stdout", "job_id"),
    [
        ("slurm", "Maintenance in\n2027\nSubmitted batch job 81 on cluster east\n", "81;east"),
        ("slurm", "Welcome\n81;east\n", "81;east"),
        ("sge", "81.1-4:1\n", "81"),
        ("pbs", "Charged to physics\n81.head-1.example\n", "81.head-1.example"),
        ("pbs", "81[].head\n", "81[].head"),
        ("lsf", "Job <81> is submitted to default queue <normal>.\n", "81"),
    ],
)
def test_a_job_id_counts_for_more_than_any_error(name: str, stdout: str, job_id: str) -> None:
    stderr = "error: Invalid account; Unknown queue; No such queue; timed out"
    assert verdict(name, (1, stdout, stderr), refusals=["Invalid"]) == job_id


@pytest.mark.parametrize(
    ("name", "stderr", "expected"),
    [
        ("slurm", f"sbatch: error: AssocMaxSubmitJobLimit\n{POLICY}", QueueFull),
        ("slurm", f"sbatch: error: MaxSubmitJobsPerAccount\n{POLICY}", QueueFull),
        ("slurm", f"sbatch: error: AssocGrpBillingMinutes\n{POLICY}", Exit.INVALID_ACCOUNT),
        ("slurm", f"sbatch: error: QOSMinGRES\n{POLICY}", Exit.INVALID_RESOURCES),
        ("slurm", f"sbatch: error: Renew your training\n{POLICY}", Exit.REFUSED_BY_SITE),
        ("slurm", POLICY, SchedulerError),
        (
            "slurm",
            f"sbatch: error: Name a project\n{FAILED} Unspecified error",
            Exit.REFUSED_BY_SITE,
        ),
        ("slurm", f"{FAILED} Unspecified error", SchedulerError),
        ("slurm", "sbatch: error: cli_filter plugin terminated with error", Exit.REFUSED_BY_SITE),
        ("slurm", f"standby has MaxJobsPerUser=5\n{FAILED} Invalid qos", Exit.INVALID_QOS),
        ("slurm", f"sbatch: error: Invalid account?\n{FAILED} Socket timed out", SchedulerError),
        ("slurm", "Submit filter v2\nConnection to a closed by remote host.", SchedulerError),
        ("pbs", "qsub: Unknown queue", Exit.INVALID_QUEUE),
        ("pbs", "qsub: Invalid Account", Exit.INVALID_ACCOUNT),
        ("pbs", "qsub: Job exceeds queue resource limits", Exit.INVALID_RESOURCES),
        ("pbs", "qsub: Unknown resource: ngpu", Exit.INVALID_RESOURCES),
        (
            "pbs",
            "qsub: Illegal attribute or resource value Resource_List.walltime",
            Exit.INVALID_TIME_LIMIT,
        ),
        ("pbs", "qsub: illegal -N value", Exit.INVALID_OPTION),
        ("pbs", "qsub: script file:: No such file or directory", Exit.INVALID_SCRIPT),
        ("pbs", "qsub: Unauthorized Request", Exit.NOT_PERMITTED),
        (
            "pbs",
            "qsub: request rejected as filter hook 'a' encountered an exception",
            Exit.REFUSED_BY_SITE,
        ),
        ("pbs", "qsub: Maximum number of jobs already in queue", QueueFull),
        ("pbs", "qsub: would exceed complex's per-user limit of jobs in 'Q' state", QueueFull),
        ("pbs", "qsub: Queue is not enabled", SchedulerError),
        ("pbs", "qsub: Request rejected as server shutting down", SchedulerError),
        ("lsf", "a: User cannot use the queue. Job not submitted.", Exit.INVALID_QUEUE),
        (
            "lsf",
            "RUNLIMIT: Cannot exceed queue's hard limit(s). Job not submitted.",
            Exit.INVALID_TIME_LIMIT,
        ),
        (
            "lsf",
            "MEMLIMIT: Cannot exceed queue's hard limit(s). Job not submitted.",
            Exit.INVALID_RESOURCES,
        ),
        ("lsf", "Bad resource requirement syntax. Job not submitted.", Exit.INVALID_RESOURCES),
        ("lsf", "Bad user group name. Job not submitted.", Exit.INVALID_ACCOUNT),
        ("lsf", "Bad job name. Job not submitted.", Exit.INVALID_OPTION),
        ("lsf", "Request aborted by esub. Job not submitted.", Exit.REFUSED_BY_SITE),
        ("lsf", "User <a>: Pending job threshold reached. Retrying in 60 seconds...", QueueFull),
        ("lsf", "LSF is down. Please wait ...", SchedulerError),
        ("lsf", "Queue has been closed. Job not submitted.", SchedulerError),
    ],
)
def test_submissions(name: str, stderr: str, expected: object) -> None:
    assert verdict(name, (1, "", f"{stderr}\n")) == expected


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "answer",
    [NOTHING, (1, "", "Something new\n"), (255, "", "ada@a: Permission denied (publickey).\n")],
)
def test_what_nobody_recognises_is_neither_a_refusal_nor_gone(name: str, answer: Answer) -> None:
    assert verdict(name, answer) is SchedulerError
    for reply in (answer, *(framed(*[(1, "?\n", "?\n")] * count) for count in (1, 2, 3))):
        with pytest.raises(SchedulerError):
            summary(name, reply, "1")


@pytest.mark.parametrize("name", NAMES[:4])
def test_a_machine_without_the_scheduler_says_so(name: str, tmp_path: Path) -> None:
    (tmp_path / "job.sh").touch()
    command = schedulers.get(name).submit_command("job.sh", Request())
    done = local_shell(f"PATH=/nowhere; {command}", tmp_path)
    assert verdict(name, (done.returncode, done.stdout, done.stderr)) == Exit.SCHEDULER_MISSING


def test_what_a_login_script_prints_is_no_part_of_the_reply(tmp_path: Path) -> None:
    command = schedulers.get("slurm").submit_command("job.sh", Request())
    sbatch = f"sbatch() {{ echo '{FAILED} Invalid qos specification' >&2; return 1; }}"
    done = local_shell(f"{sbatch}; echo 2027; echo 'Socket timed out' >&2; {command}", tmp_path)
    assert verdict("slurm", (done.returncode, done.stdout, done.stderr)) == Exit.INVALID_QOS


def test_a_submission_that_was_killed_may_have_been_accepted() -> None:
    assert verdict("slurm", (-9, "", "Running the submit filter\n")) is SchedulerError


def test_a_status_cut_short_anywhere_is_an_error() -> None:
    _, stdout, stderr = framed((0, "1|RUNNING|main|n1|None\n2|RUNNING|main|n2|None\n", ""))
    for length in range(len(stdout) - 1):
        with pytest.raises(SchedulerError):
            summary("slurm", (0, stdout[:length], stderr), "1", "2")


def test_a_site_adds_its_own_patterns() -> None:
    patterns = {"refusals": [r"^Budget \w+ is spent"], "queue_full": ["come back later"]}
    assert verdict("pbs", (1, "", "Hi\nBudget x is spent"), **patterns) == Exit.REFUSED_BY_SITE
    assert verdict("pbs", (1, "", "Unknown queue, come back later"), **patterns) is QueueFull
    for pattern in ("(", ".*"):
        with pytest.raises(UsageError):
            schedulers.get("pbs", refusals=[pattern])


def test_slurm_states() -> None:
    rows = """
        1|COMPLETING|main|a[08-10],b[1,3]-ib|None
        2|PENDING|main,long||PartitionTimeLimit
        3|PENDING|main||AssocGrpCpuLimit
        4|PENDING|main||AssocMaxGRESPerJob
        5|COMPLETED|main|a|None
        5|PENDING|main||JobArrayTaskLimit
    """
    assert summary("slurm", framed((0, rows, "")), *"123456") == [
        (Phase.RUNNING, ("a08", "a09", "a10", "b1-ib", "b3-ib"), None),
        (Phase.WAITING, (), None),
        (Phase.WAITING, (), None),
        (Phase.NEVER_RUNNABLE, (), Exit.INVALID_RESOURCES),
        (Phase.WAITING, (), None),
        (Phase.ABSENT, (), None),
    ]
    with pytest.raises(SchedulerError, match="no state"):
        summary("slurm", framed((0, "1|no state|main||None\n", "")), "1")


@pytest.mark.parametrize("state", ["REVOKED", "NAPPING"])
def test_one_job_s_odd_state_does_not_fail_the_query_for_all(state) -> None:
    answer = framed((0, f"1|{state}|main||None\n2|PENDING|main||Priority\n", ""))
    phases = [phase for phase, _, _ in summary("slurm", answer, "1", "2")]
    assert phases == [Phase.RUNNING, Phase.WAITING]


def test_a_pbs_job_that_no_node_fits_waits_since_the_cluster_may_grow() -> None:
    job = pbs_job(1, job_state="Q", comment="Can Never Run: Insufficient amount of resource: mem")
    assert summary("pbs", framed((0, job, "")), "1.head") == [(Phase.WAITING, (), None)]


def test_slurm_with_no_records_goes_by_the_log() -> None:
    off = (1, "", "Slurm accounting storage is disabled\n")
    purged = (1, "", "slurm_load_jobs error: Invalid job id specified\n")
    log = "error: *** JOB 7 ON a CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***\n"
    assert ending("slurm", "7", off, purged, (0, log, "")) == Exit.OUT_OF_WALLTIME
    assert ending("slurm", "7", off, purged, NOTHING) is Phase.ABSENT
    with pytest.raises(SchedulerError):
        ending("slurm", "7", off, (1, "", "Unable to contact slurm controller\n"), NOTHING)


def pbs_job(number: int, **attributes: object) -> str:
    lines = "".join(f"    {name} = {value}\n" for name, value in attributes.items())
    return f"Job Id: {number}.head.example\n{lines}\n"


def test_pbs_states() -> None:
    stdout = (
        pbs_job(1, job_state="R", exec_host="a/0*4+a/1*4+lo\n\tng/0*4")
        + pbs_job(2, job_state="Q", comment="Not Running: Insufficient amount of resource: ncpus")
        + pbs_job(3, job_state="Q", comment="Can Never Run: Job would exceed user limit on mem")
        + pbs_job(4, job_state="C", exit_status=0)
    )
    stderr = (
        "qstat: 5.head Job has finished, use -x or -H to obtain historical job information\n"
        "qstat: Unknown Job Id 6.head\nqstat: Unknown Job Id Error 7.head\n"
    )
    answer = framed((153, stdout, stderr))
    assert summary("pbs", answer, *(f"{n}.head" for n in range(1, 8))) == [
        (Phase.RUNNING, ("a", "long"), None),
        (Phase.WAITING, (), None),
        (Phase.NEVER_RUNNABLE, (), Exit.INVALID_RESOURCES),
        (Phase.ENDED, (), Exit.SUCCESS),
        (Phase.ENDED, (), None),
        (Phase.ABSENT, (), None),
        (Phase.ABSENT, (), None),
    ]
    with pytest.raises(SchedulerError):
        summary("pbs", answer, "1.head", "8.head")


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"Exit_status": -29}, Exit.OUT_OF_WALLTIME),
        ({"Exit_status": -27}, Exit.OUT_OF_MEMORY),
        ({"exit_status": -11}, Exit.OUT_OF_WALLTIME),
        ({"Exit_status": -2}, Exit.LAUNCH_FAILED),
        ({"Exit_status": 271, "comment": "Job run at 9 and terminated by bo@a"}, Exit.CANCELLED),
        ({"Exit_status": 3, "comment": "Job run at 9 and failed"}, Exit.NONZERO_EXIT),
    ],
)
def test_pbs_endings(attributes: dict[str, object], expected: Exit) -> None:
    history = (0, pbs_job(1, job_state="F", **attributes), "")
    assert (
        ending("pbs", "1.head", history, (35, "", "qstat: 1.head Job has finished\n")) == expected
    )


def test_pbs_with_no_history() -> None:
    off = (1, "", "qstat: PBS is not configured to maintain job history\n")
    assert ending("pbs", "1.a", off, (153, "", "qstat: Unknown Job Id 1.a\n")) is Phase.ABSENT
    find = schedulers.get("pbs").parse_find_output
    assert find(*framed((0, "10.a\n9.a\n", ""), off), request=Request()) == ["9.a", "10.a"]


def test_lsf_states() -> None:
    stdout = (
        "1|RUN|4*a:4*b|-|-\n2|PEND|-|-|New job is waiting for scheduling;\n"
        "3|PEND|-|-|Dependency condition invalid or never satisfied;\n"
        "4|UNKWN|a|-|-\n5|DONE|a|-|-\n6|EXIT|a|140|-\n"
    )
    answer = framed((255, stdout, "Job <7> is not found\n"))
    assert summary("lsf", answer, *"1234567") == [
        (Phase.RUNNING, ("a", "b"), None),
        (Phase.WAITING, (), None),
        (Phase.NEVER_RUNNABLE, (), Exit.INVALID_DEPENDENCY),
        (Phase.RUNNING, ("a",), None),
        (Phase.ENDED, ("a",), Exit.SUCCESS),
        (Phase.ENDED, ("a",), None),
        (Phase.ABSENT, (), None),
    ]
    with pytest.raises(SchedulerError):
        summary("lsf", answer, "1", "8")


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (
            f"Exited with exit code 140.\nCompleted <exit>; TERM_RUN\n{' ' * 21}LIMIT: job killed.",
            Exit.OUT_OF_WALLTIME,
        ),
        ("Completed <exit>; TERM_MEMLIMIT: job killed.", Exit.OUT_OF_MEMORY),
        ("Completed <exit>; TERM_FORCE_ADMIN: job killed.", Exit.CANCELLED),
        ("Exited with exit code 3. The CPU time used is 0.1 seconds.", Exit.NONZERO_EXIT),
        ("Done successfully. The CPU time used is 0.1 seconds.", Exit.SUCCESS),
        ("Started 1 Task(s) on Host(s) <a>;", Phase.ABSENT),
    ],
)
def test_lsf_endings(events: str, expected: object) -> None:
    assert ending("lsf", "1", (0, f"Job <1>, User <ada>\n{events}\n", "")) == expected


def test_lsf_finds_what_only_its_history_has() -> None:
    find, missing = schedulers.get("lsf").parse_find_output, (255, "", "Job <a.b> is not found\n")
    assert find(*framed(missing, (0, "Job <4>, Job Name <a.b>\n", "")), request=Request()) == ["4"]
    with pytest.raises(SchedulerError):
        find(*framed((255, "", "LSF is down. Please wait ...\n"), NOTHING), request=Request())


@pytest.mark.parametrize(
    ("name", "gone"),
    [("pbs", "qdel: Job has finished 1.a\n"), ("lsf", "Job <1>: Job has already finished\n")],
)
def test_cancelling_a_job_that_has_gone_is_no_error(name: str, gone: str) -> None:
    parse = schedulers.get(name).parse_cancel_output
    parse(*framed((1, "", gone)))
    with pytest.raises(SchedulerError):
        parse(*framed((1, "", f"{gone}cannot connect\n")))
