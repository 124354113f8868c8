"""The submitted script, run by hand with the variables that each scheduler would set."""

import os
import subprocess

import psutil
import pytest

from runward import schedulers
from runward._batch import wrapper
from runward._batch.outcome import read_outcome
from runward._model.jobs import ScriptOutcome, Submission
from runward.jobs import Job
from support import eventually


class Attempt:
    def __init__(self, lab, scheduler, script, **settings):
        job = Job(lab.write(f"#!/bin/bash\n{script}", "job.sh"), backend=scheduler, **settings)
        self.text = wrapper.write(schedulers.get(scheduler), job._spec, Submission(1, "token"))
        self.folder = lab.path / "folder"
        self.folder.mkdir()
        for name, data in (("attempt-1.sh", self.text.encode()), ("script", job._spec.script)):
            (self.folder / name).write_bytes(data)
            (self.folder / name).chmod(0o755)

    def start(self, **env):
        return subprocess.Popen(["./attempt-1.sh"], cwd=self.folder, env=os.environ | env)

    def run(self, **env):
        return self.start(**env).wait()

    def read(self, suffix):
        return (self.folder / f"attempt-1.{suffix}").read_text()

    @property
    def outcome(self):
        return read_outcome(self.read("outcome").encode())


def pbs(number):
    return {"PBS_JOBID": f"{number}.server"}


def lsf(number):
    return {"LSB_JOBID": str(number), "LSB_JOBINDEX": "0"}


@pytest.mark.parametrize(("scheduler", "env"), [("pbs", pbs), ("lsf", lsf)])
def test_of_many_duplicates_at_once_one_runs(lab, scheduler, env):
    attempt = Attempt(lab, scheduler, "echo ran $PBS_JOBID$LSB_JOBID; exit 3")
    jobs = [attempt.start(**env(number)) for number in range(1, 7)]

    assert sorted(job.wait() for job in jobs) == [0, 0, 0, 0, 0, 3]
    assert attempt.read("out") == f"ran {attempt.read('claim')}"
    assert attempt.outcome == ScriptOutcome(3)
    assert list(attempt.folder.glob("*.claim.*")) == []


@pytest.mark.parametrize(
    ("scheduler", "task", "claim"),
    [
        ("pbs", {"PBS_JOBID": "7[{}].server", "PBS_ARRAY_INDEX": "{}"}, "7[].server"),
        ("pbs", {"PBS_JOBID": "7[{}].server", "PBS_ARRAYID": "{}"}, "7[].server"),
        ("lsf", {"LSB_JOBID": "7", "LSB_JOBINDEX": "{}"}, "7"),
    ],
    ids=["pbs", "torque", "lsf"],
)
def test_an_arrays_tasks_share_the_claim_and_the_worst_counts(lab, scheduler, task, claim):
    attempt = Attempt(lab, scheduler, "exit $STATUS")
    for index, status in enumerate((0, 4, 0), 1):
        env = {name: value.format(index) for name, value in task.items()}
        assert attempt.run(**env, STATUS=str(status)) == status

    assert attempt.read("claim") == f"{claim}\n"
    assert attempt.outcome == ScriptOutcome(4)


def test_a_job_that_is_run_again_starts_its_outcome_afresh(lab):
    attempt = Attempt(lab, "pbs", "#PBS -r y\ntrue", setup=["true", '[ -n "$READY" ]'])
    assert "#PBS -r y\n" in attempt.text
    assert (attempt.run(**pbs(1)), attempt.outcome) == (1, ScriptOutcome(1, setup_line=1))
    assert (attempt.run(**pbs(1), READY="yes"), attempt.outcome) == (0, ScriptOutcome(0))


def test_the_users_variables_are_theirs_and_other_schedulers_are_ignored(lab):
    names = ("job", "id", "task", "attempt", "file", "first", "owner", "draft", "variable")
    attempt = Attempt(lab, "lsf", "echo " + " ".join(f"${name}" for name in names))
    attempt.run(**lsf(7), **{name: name for name in names}, SLURM_ARRAY_JOB_ID="99")

    assert attempt.read("out").split() == list(names)
    assert attempt.read("claim") == "7\n"


def test_the_claim_holds_on_a_filesystem_without_hard_links(lab):
    lab.write("#!/bin/sh\nexit 1\n", "ln").chmod(0o755)
    attempt, path = Attempt(lab, "pbs", "echo ran"), f"{lab.path}:{os.environ['PATH']}"

    assert [attempt.run(**pbs(number), PATH=path) for number in (1, 2)] == [0, 0]
    assert (attempt.read("out"), attempt.read("claim")) == ("ran\n", "1.server\n")


@pytest.mark.parametrize(
    ("scheduler", "directive", "file", "expected"),
    [
        ("pbs", "#PBS -o login:{}/log", "log", "new\n"),
        ("pbs", "#PBS -N mine -o {}", "mine.o7", "new\n"),
        ("lsf", "#BSUB -o log.%J", "log.7", "old\nnew\n"),
        ("lsf", "#BSUB -oo log.%J", "log.7", "new\n"),
    ],
)
def test_output_goes_where_the_scheduler_would_put_it(lab, scheduler, directive, file, expected):
    lab.write("old\n", file)
    Attempt(lab, scheduler, f"{directive.format(lab.path)}\necho new").run(**pbs(7), **lsf(7))

    assert (lab.path / file).read_text() == expected


@pytest.mark.parametrize(
    ("data", "outcome"),
    [
        (b"0 started\n0 script\n0 exited 1", None),
        (b"1 started\n2 started\n1 script\n1 exited 0\n", None),
        (b"0 started\n0 script\n0 terminated\n0 exited 0\n", ScriptOutcome(0, terminated=True)),
        (b"0 started\n\0\0\0\n0\n0 setup\n0 exited 2\ned 0\n", ScriptOutcome(2)),
    ],
    ids=["torn", "one task is left", "terminated", "mangled"],
)
def test_an_outcome_is_read_only_from_whole_lines(data, outcome):
    assert read_outcome(data) == outcome


def test_a_set_up_line_that_leaves_quietly_fails_the_job(lab):
    attempt = Attempt(lab, "pbs", "true", setup=["exit 0"])

    assert (attempt.run(**pbs(1)), attempt.outcome) == (1, ScriptOutcome(1, setup_line=0))


def test_a_signal_to_the_whole_job_always_leaves_an_outcome(lab):
    attempt = Attempt(lab, "pbs", "echo up; exec sleep 60")
    for started in range(1, 21):
        job = attempt.start(**pbs(1))
        out = attempt.folder / "attempt-1.out"
        eventually(lambda: out.exists() and out.read_text().count("up") == started)  # noqa: B023
        for process in (*psutil.Process(job.pid).children(), job):
            process.terminate()

        assert job.wait() == 143
        assert attempt.outcome.exit_status == 143
