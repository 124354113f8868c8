import subprocess
from typing import Any

import pytest

from runward import schedulers
from runward._model.errors import UsageError
from runward.schedulers import Request
from runward.schedulers._registry import allocations_of
from runward.schedulers._replies import Reply

NAMES = ("slurm", "sge", "pbs", "lsf", "direct")
FULL: dict[str, Any] = {
    "name": "fit", "token": "7f3a", "nodes": 2, "tasks": 4, "cpus": 3, "gpus": 1,
    "memory_mb": 6000, "time_limit_s": 5400, "queue": "main", "account": "lab", "stdout": "log",
    "avoid_nodes": ("n9",),
}  # fmt: skip


def options(scheduler: str, script: str = "", **settings: Any) -> list[str]:
    lines = schedulers.get(scheduler).header(Request(**settings), script).splitlines()[1:]
    return [line.partition(" ")[2] for line in lines if line.startswith("#")]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "slurm",
            "--job-name=fit.7f3a --nodes=2 --ntasks=4 --cpus-per-task=3 --gres=gpu:1 --mem=6000M"
            " --time=01:30:00 --partition=main --account=lab --output=log --exclude=n9"
            " --no-requeue",
        ),
        (
            "sge",
            "-cwd -pe mpi 12 -N fit.7f3a -l gpu=1 -l h_vmem=1000M -l h_rt=01:30:00 -q main -P lab"
            ' -o log -j y -S /bin/sh -r n -l "h=!(n9)"',
        ),
        (
            "pbs",
            "-N fit.7f3a -l select=2:ncpus=6:mpiprocs=2:ngpus=1:mem=6000mb -l place=scatter"
            " -l walltime=01:30:00 -q main -A lab -o log -j oe -S /bin/sh -r n",
        ),
        (
            "lsf",
            "-J fit.7f3a -n 12 -gpu num=1 -M 6000MB -W 1:30 -q main -P lab -o log -rn"
            """ -R "span[ptile=6]" -R "rusage[mem=6000MB/host]" -R "select[hname!='n9']\"""",
        ),
    ],
)
def test_a_request_is_written_once_for_all(name: str, expected: str) -> None:
    assert " ".join(options(name, **FULL)) == expected


@pytest.mark.parametrize("name", NAMES)
def test_a_header_reads_back_and_is_written_the_same_again(name: str) -> None:
    scheduler = schedulers.get(name)
    header = scheduler.header(Request(**FULL | {"nodes": 1}))
    request = scheduler.read_request(header)
    assert (request.job_name, request.time_limit_s, request.stdout) == ("fit.7f3a", 5400, "log")
    assert sorted(scheduler.header(request).splitlines()) == sorted(header.splitlines())


@pytest.mark.parametrize(
    ("name", "line", "settings", "present", "absent"),
    [
        ("slurm", "#SBATCH -pgpu -t 5 # why", {"queue": "a"}, "-t 5", "-pgpu"),
        ("slurm", "#SBATCH --part gpu", {"queue": "a"}, "--partition=a", "--part gpu"),
        ("slurm", "#SBATCH --mem-per-cpu=1G", {"memory_mb": 9}, "--mem=9M", "--mem-per-cpu=1G"),
        ("slurm", "#SBATCH --gres=gpu:a100:1,ssd:1", {"gpus": 2}, "--gres=gpu:a100:2,ssd:1", ""),
        ("slurm", "#SBATCH --gpus=1", {"gpus": 2}, "--gres=gpu:2", "--gpus=1"),
        ("slurm", "#SBATCH -x a[1-2]", {"avoid_nodes": ("b",)}, "--exclude=a[1-2],b", ""),
        ("slurm", "#SBATCH -w a[1-2]", {"avoid_nodes": ("a1",)}, "-w a[1-2]", "--exclude=a1"),
        ("slurm", "#SBATCH --requeue", {}, "--no-requeue", "--requeue"),
        ("slurm", "", {"requeue": True}, "--open-mode=append", "--no-requeue"),
        ("slurm", "#SBATCH -p a", {"directives": ("#SBATCH -p b",)}, "-p b", "-p a"),
        ("slurm", "#SBATCH --comment='a #b' -N 2-4", {}, "--comment='a #b'", ""),
        ("sge", "#$ -l h_rt=60,arch=x", {"time_limit_s": 5}, "-l arch=x", "-l h_rt=60"),
        ("sge", "#$ -pe threads 2", {"cpus": 8}, "-pe threads 8", "-pe threads 2"),
        ("sge", "#$ -pe smp 4 -l mem_free=1G", {"memory_mb": 8}, "-l mem_free=2M", "-w e"),
        ("sge", "#$ -S /bin/bash -p -5", {}, "-p -5", "-S /bin/sh"),
        ("pbs", "#PBS -l select=2:ncpus=4:a=b", {"gpus": 1}, "-l select=2:ncpus=4:a=b:ngpus=1", ""),
        ("pbs", "#PBS -lnodes=2:ppn=4:big,walltime=5", {"cpus": 8}, "-l nodes=2:ppn=8:big", ""),
        ("pbs", "#PBS -l ncpus=4,mem=1gb", {"cpus": 8}, "-l mem=1gb", "-l ncpus=4"),
        ("pbs", "#PBS -J 1-3", {}, "-r y", "-r n"),
        ("lsf", '#BSUB -R "rusage[mem=1:a=2]"', {"memory_mb": 8}, '-R "rusage[a=2]"', ""),
        ("lsf", "#BSUB -R big", {"directives": ("-R fast",)}, "-R big", ""),
        ("lsf", '#BSUB -J "a[1-3]"', {"name": "b", "token": "c"}, '-J "b.c[1-3]"', ""),
        ("lsf", "#BSUB -gpu num=1:mps=yes", {"gpus": 2}, "-gpu num=2:mps=yes", ""),
    ],
)
def test_explicit_settings_win_and_the_rest_is_kept(
    name: str, line: str, settings: dict[str, Any], present: str, absent: str
) -> None:
    merged = options(name, f"#!/bin/bash\n{line}\ntrue\n", **settings)
    assert present in merged
    assert absent not in merged


def test_directives_are_read_as_far_as_the_scheduler_reads() -> None:
    lines = ("#SBATCH -N 2", "", "##SBATCH -p a", " #SBATCH -p b", "x", "#SBATCH -p c", "#$ -q d")
    script = "\ufeff" + "\r\n".join(lines)
    assert schedulers.get("slurm").read_request(script) == Request(nodes=2, directives=("-N 2",))
    assert schedulers.get("sge").read_request(script).queue == "d"


@pytest.mark.parametrize(
    ("name", "line", "seconds"),
    [
        ("slurm", "#SBATCH -t 90", 5400),
        ("slurm", "#SBATCH -t 1:30", 90),
        ("slurm", "#SBATCH -t 1-2", 93_600),
        ("slurm", "#SBATCH -t UNLIMITED", None),
        ("slurm", "#SBATCH -t 0", None),
        ("sge", "#$ -l h_rt=1::", 3600),
        ("pbs", "#PBS -l walltime=90", 90),
        ("lsf", "#BSUB -W 1:30", 5400),
    ],
)
def test_each_scheduler_reads_times_its_own_way(name: str, line: str, seconds: int | None) -> None:
    assert schedulers.get(name).read_request(line).time_limit_s == seconds


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("setting", ["stdout", "shell", "directives"])
def test_a_line_break_cant_get_into_a_header(name: str, setting: str) -> None:
    text = "a\necho b"
    with pytest.raises(UsageError, match="line break"):
        options(name, **{setting: (text,) if setting == "directives" else text})


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("slurm", "#SBATCH --test-only"),
        ("sge", "#$ -sync yes"),
        ("pbs", "#PBS -W block=true"),
        ("lsf", "#BSUB -Is"),
    ],
)
def test_directives_that_cant_work_are_refused(name: str, line: str) -> None:
    with pytest.raises(UsageError, match="remove it"):
        options(name, line, token="a")


@pytest.mark.parametrize("settings", [{"token": "a b"}, {"cpus": 0}, {"gpus": -1}])
def test_a_senseless_request_is_refused(settings: dict[str, Any]) -> None:
    with pytest.raises(UsageError):
        Request(**settings)


@pytest.mark.parametrize("name", NAMES)
def test_commands_parse_as_sh_whatever_text_they_hold(name: str) -> None:
    scheduler, text = schedulers.get(name), "a'b\"c ( `d"
    request = Request(name=text, token="a", stdout=text)
    for command in (
        scheduler.submit_command(text, request),
        scheduler.find_command(request),
        scheduler.status_command([text, "2"]),
        scheduler.post_mortem_command(text, request),
        scheduler.cancel_command([text, "2"]),
        scheduler.probe_command(),
    ):
        subprocess.run(["sh", "-n", "-c", command], check=True)


def test_nodes_are_listed_on_the_cluster_that_is_named_and_must_have_the_memory() -> None:
    support = allocations_of("slurm")
    request = Request(memory_mb=9000, directives=("-M other", "--exclude=c"))
    assert "sinfo --clusters=other " in support.nodes_command(request)
    rows = [("a", 8000, "idle"), ("b", 16000, "mix"), ("c", 16000, "idle"), ("d", 16000, "drain")]
    listing = "CLUSTER: other\n" + "".join("{}|main*|8|{}|(null)|{}\n".format(*row) for row in rows)
    nodes = support.parse_nodes(Reply(0, listing, ""), request)
    assert [(node.name, node.is_up) for node in nodes] == [("b", True), ("d", False)]
