"""Replies that `record.py` took from real schedulers. The expected verdicts are model-labelled."""

import json

import pytest

from runward import schedulers
from runward.schedulers import Exit, ExitCode, QueueFull, Request, SchedulerError
from schedulers.record import RECORDED

REPLIES = {path.name.split("-")[0]: json.loads(path.read_text()) for path in RECORDED.iterdir()}

VERDICTS = {
    "slurm": {
        Exit.INVALID_QUEUE: ["-p gpu"],
        Exit.INVALID_ACCOUNT: ["-A physics"],
        Exit.INVALID_QOS: ["-q long"],
        Exit.INVALID_TIME_LIMIT: ["-t soon", "too long for the QOS"],
        Exit.INVALID_RESOURCES: [
            "--gres=tpu:2", "--gpus-per-node=3", "-C slow&fast", "--mem=64G", "-c 9", "--tmp=99T",
            "-w n1 -x n1", "--reservation=course", "-L matlab", "--gpus-per-task=1",
            "too large for the QOS",
        ],
        Exit.INVALID_DEPENDENCY: ["-d later"],
        Exit.INVALID_OPTION: [
            "--mem=big", "-c 0", "-a 9-1", "--begin=x", "--nice=-5", "--colour", "--p x",
            "--hold=1", "--mem=1G --mem-per-gpu=1G", "-M other",
        ],
        Exit.INVALID_SCRIPT: ["-J two words", "no #!", "CRLF"],
        Exit.NOT_PERMITTED: ["--uid=0"],
        Exit.SCHEDULER_MISSING: ["no sbatch"],
        QueueFull: ["second job in onejob"],
        SchedulerError: ["drained partition", "submit: stopped", "submit: stalled"],
    },
    "sge": {
        Exit.INVALID_QUEUE: ["-q gpu"],
        Exit.INVALID_ACCOUNT: ["-P physics"],
        Exit.INVALID_TIME_LIMIT: ["-l h_rt=soon"],
        Exit.INVALID_RESOURCES: [
            "-l gpu=1", "-pe mpi 4", "-l h_vmem=big", "-w e -pe smp 99", "-ar 5", "-l h=n9",
        ],
        Exit.INVALID_OPTION: ["-colour", "-N 7up", "-m z", "-t 0-1"],
        Exit.INVALID_SCRIPT: ["no script"],
        Exit.NOT_PERMITTED: ["-p 100"],
        str: ["-h -t 1-3"],
        QueueFull: ["second job"],
        SchedulerError: ["submit: stopped"],
    },
}  # fmt: skip


@pytest.mark.parametrize(
    ("name", "situation", "expected"),
    [
        (name, situation, verdict)
        for name, verdicts in VERDICTS.items()
        for verdict, situations in verdicts.items()
        for situation in situations
    ],
)
def test_submissions(name: str, situation: str, expected: object) -> None:
    try:
        outcome = schedulers.get(name).parse_submit_output(*REPLIES[name][situation])
    except SchedulerError as error:
        outcome = error
    assert (outcome.status if isinstance(outcome, ExitCode) else type(outcome)) == expected


@pytest.mark.parametrize(
    ("name", "directive"),
    [
        *(("slurm", d) for d in ("-t soon", "--gres=tpu:2", "--mem=big", "-c 9")),
        *(("slurm", d) for d in ("--tmp=99T", "-L matlab", "-a 9-1", "-d later", "--colour")),
        *(("sge", d) for d in ("-l gpu=1", "-pe mpi 4", "-l h_rt=soon", "-N 7up", "-colour")),
    ],
)
def test_only_the_directive_at_fault_is_named(name: str, directive: str) -> None:
    prefix, innocent = {"slurm": ("#SBATCH", "-N 1 -A lab"), "sge": ("#$", "-q main -l s_rt=9")}[
        name
    ]
    scheduler = schedulers.get(name)
    request = scheduler.read_request(f"{prefix} {innocent} {directive}")
    refusal = scheduler.parse_submit_output(*REPLIES[name][directive], request=request)
    assert refusal.message.endswith(f"(see {prefix} {directive})")


@pytest.mark.parametrize(
    ("name", "outage"), [("slurm", "stopped"), ("slurm", "stalled"), ("sge", "stopped")]
)
def test_an_outage_is_never_an_answer(name: str, outage: str) -> None:
    scheduler = schedulers.get(name)
    arguments = {
        "status": {"job_ids": ["1"]},
        "find": {"request": Request(token="a")},
        "cancel": {},
        "probe": {},
    }
    for step, keywords in arguments.items():
        parse = getattr(scheduler, f"parse_{step}_output")
        with pytest.raises(SchedulerError, match=r"Unable to contact|timed out|Connection refused"):
            parse(*REPLIES[name][f"{step}: {outage}"], **keywords)


@pytest.mark.parametrize(
    ("name", "situation", "expected"),
    [
        ("slurm", "time limit", Exit.OUT_OF_WALLTIME),
        ("slurm", "preempted", Exit.PREEMPTED),
        ("slurm", "out of memory", Exit.OUT_OF_MEMORY),
        ("sge", "time limit", Exit.OUT_OF_WALLTIME),
    ],
)
def test_endings(name: str, situation: str, expected: Exit) -> None:
    ending = schedulers.get(name).parse_post_mortem_output(
        *REPLIES[name][f"post-mortem: {situation}"], job_id="1", request=Request(time_limit_s=2)
    )
    assert ending.cause.status == expected
