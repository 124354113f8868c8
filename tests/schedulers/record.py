"""Record real schedulers' replies, so that the parsers are tested where none is installed.

Run it as root from tests/, as `python -m schedulers.record`. It takes about three minutes, most of
them spent waiting for what is too slow to provoke in a test.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from clusters.gridengine import GridEngine
from clusters.slurm import Slurm
from runward.schedulers import Phase, SchedulerError
from schedulers.driver import Answer, Driver, drive

RECORDED = Path(__file__).parent / "recorded"
HOG = "python -c 'bytearray(b\"x\") * 400_000_000'"

SBATCH = (
    "-p gpu", "-A physics", "-q long", "-t soon", "--gres=tpu:2", "--gpus-per-node=3",
    "-C slow&fast", "--mem=64G", "--mem=big", "-c 0", "-c 9", "--tmp=99T", "-w n1 -x n1",
    "--reservation=course", "-L matlab", "-a 9-1", "-d later", "--begin=x", "--nice=-5",
    "--colour", "--p x", "--hold=1", "--mem=1G --mem-per-gpu=1G", "--gpus-per-task=1", "--uid=0",
    "-J two words", "-M other",
)  # fmt: skip
QSUB = (
    "-q gpu", "-P physics", "-l gpu=1", "-pe mpi 4", "-l h_rt=soon", "-l h_vmem=big", "-colour",
    "-w e -pe smp 99", "-N 7up", "-p 100", "-m z", "-ar 5", "-t 0-1", "-l h=n9", "-h -t 1-3",
)  # fmt: skip


def slurm() -> Iterator[tuple[str, Answer]]:
    with Slurm(settings="MinJobAge=2") as cluster:
        driver = drive("slurm", cluster)
        late = driver.start("sleep 600", time_limit_s=60, directives=("-w n1",))
        yield from _submissions(driver, "sbatch --parsable", "#SBATCH", SBATCH)
        yield "no #!", driver.ask("echo true | sbatch")
        yield "CRLF", driver.ask(r"printf '#!/bin/sh\r\ntrue\r\n' | sbatch")
        yield "no sbatch", driver.ask("PATH=/nowhere; sbatch job.sh")
        yield (
            "second job in onejob",
            driver.ask("for _ in 1 2; do sbatch -H -q onejob --wrap true >/dev/null; done"),
        )
        cluster.admin("sacctmgr -i modify qos short set Flags=DenyOnLimit MaxTRES=cpu=2")
        yield "too long for the QOS", driver.ask("sbatch -q short -t 9 --wrap true")
        yield "too large for the QOS", driver.ask("sbatch -q short -t 1 -c 4 --wrap true")
        cluster.admin("scontrol update PartitionName=urgent State=DRAIN")
        yield "drained partition", driver.ask("sbatch -p urgent --wrap true")
        cluster.admin("scontrol update PartitionName=urgent State=UP")

        victim = driver.start("sleep 600", cpus=8, directives=("-w n2",))
        driver.until(victim, Phase.RUNNING)
        driver.start("true", queue="urgent", cpus=8, directives=("-w n2",))
        yield _ending("preempted", driver, victim)
        yield _ending("out of memory", driver, driver.start(HOG, memory_mb=100))
        yield _ending("time limit", driver, late)
        with cluster.controller_stopped():
            yield from _outage("stopped", driver)
        with cluster.controller_stalled():
            yield from _outage("stalled", driver)


def sge() -> Iterator[tuple[str, Answer]]:
    with GridEngine() as cluster:
        driver = drive("sge", cluster)
        yield from _submissions(driver, "qsub", "#$", QSUB)
        yield "no script", driver.ask("qsub missing.sh")
        yield _ending("time limit", driver, driver.start("sleep 600", time_limit_s=2))
        cluster.admin("""
            qconf -sconf | sed '1d; s/^max_u_jobs.*/max_u_jobs 1/' >global
            qconf -Mconf global
        """)
        yield "second job", driver.ask("qsub job.sh")
        with cluster.controller_stopped():
            yield from _outage("stopped", driver)


def _submissions(
    driver: Driver, command: str, prefix: str, directives: tuple[str, ...]
) -> Iterator[tuple[str, Answer]]:
    for directive in directives:
        (driver.folder / "try.sh").write_text(f"#!/bin/sh\n{prefix} {directive}\ntrue\n")
        yield directive, driver.ask(f"{command} try.sh")


def _ending(name: str, driver: Driver, job_id: str) -> tuple[str, Answer]:
    driver.ending(job_id, timeout_s=180)
    return f"post-mortem: {name}", driver.last_answer


def _outage(name: str, driver: Driver) -> Iterator[tuple[str, Answer]]:
    request = driver.write("true")
    steps = {
        "submit": lambda: driver.submit(request),
        "status": lambda: driver.statuses("1"),
        "find": lambda: driver.find(request),
        "cancel": lambda: driver.cancel("1"),
        "probe": driver.probe,
    }
    for step, perform in steps.items():
        with suppress(SchedulerError):
            perform()
        yield f"{step}: {name}", driver.last_answer


if __name__ == "__main__":
    RECORDED.mkdir(exist_ok=True)
    for file, situations in (("sge-8.1.9.json", sge), ("slurm-22.05.json", slurm)):
        rows = (f"{json.dumps(name)}: {json.dumps(answer)}" for name, answer in situations())
        (RECORDED / file).write_text("{\n" + ",\n".join(rows) + "\n}\n")
