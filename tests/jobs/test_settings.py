"""What people give to `runward submit` and to `Job`."""

import datetime
import os
import re
import shlex

import pytest
from click.testing import CliRunner

from runward._cli import main
from runward._model.errors import UsageError
from runward.backends import Cluster
from runward.jobs import Job

SCRIPT = '#!/bin/bash\n#SBATCH --time=10\n#SBATCH -p main\necho "hello $1"\n'


@pytest.fixture(autouse=True)
def project(lab, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(lab.path / "config"))
    lab.write(SCRIPT, "job.sh")


def submit(line):
    return CliRunner().invoke(main, ["submit", *shlex.split(line)], catch_exceptions=False)


def directives(options):
    result = submit(f"--on slurm --dry-run {options} job.sh")
    assert (result.exit_code, result.stderr) == (0, "")
    return re.findall(r"^#SBATCH (.*)", result.stdout.partition("\n\n")[0], re.MULTILINE)


@pytest.mark.parametrize(
    ("options", "directive"),
    [
        ("--nodes 2", "--nodes=2"),
        ("--tasks 4", "--ntasks=4"),
        ("--cpus 8", "--cpus-per-task=8"),
        ("--gpus 2", "--gres=gpu:2"),
        ("--memory 4G", "--mem=4096M"),
        ("--mem .5GiB", "--mem=512M"),
        ("--time 90m", "--time=01:30:00"),
        ("--time .5h", "--time=00:30:00"),
        ("--time '1 hour and 30\N{NO-BREAK SPACE}minutes'", "--time=01:30:00"),
        ("--time-limit '1w, 1d'", "--time=192:00:00"),
        ("--partition urgent", "--partition=urgent"),
        ("--account lab", "--account=lab"),
        ("--qos short", "--qos=short"),
        ("--name first", "--job-name=first.TOKEN"),
        ("--directive=--exclusive", "--exclusive"),
        ("--directive '#SBATCH -C fast'", "-C fast"),
    ],
)
def test_an_option_becomes_a_directive(lab, options, directive):
    assert directive in directives(options)
    assert not lab.storage.exists()


def test_an_option_replaces_the_script_s_directive_and_leaves_the_others():
    written = directives("--queue urgent")
    assert "-p main" not in written
    assert "--time=10" in written


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--time 90 job.sh", "write 90s, 90m or 90h"),
        ("--time 0 job.sh", "not a time above zero"),
        ("--time 1m30m job.sh", "not a time above zero"),
        ("--time 1,5h job.sh", "not a time above zero"),
        ("--memory 0 job.sh", "not a size above zero"),
        ("--cpus 0 job.sh", "cpus must be a whole number of at least 1"),
        ("--nodes 4 --tasks 2 job.sh", "tasks counts those on all 4 nodes"),
        ("--nodes 2 job.sh", "runs a job on one machine"),
        ("--retry-on 0 job.sh", "from 1 to 255"),
        ("--max-failures -2 job.sh", "at least -1"),
        ("--queue '' job.sh", "queue is empty"),
        ("--name '' job.sh", "name is empty"),
        ("--name a/b job.sh", "one path component"),
        ("--host '' job.sh", "host must be a name"),
        ("--host=-v job.sh", "host must be a name"),
        ("--input nothing job.sh", "does not exist"),
        ("--input . job.sh", "holds the run itself"),
        (f"--input {os.devnull} job.sh", "not a file or folder"),
        ("--output ../up job.sh", "below the job's directory"),
        ("--output slurm-%j.out job.sh", "is not filled in"),
        ("python train.py", "A command goes after `--`"),
        ("-- job.sh", "give it with no `--`"),
        ("-- 'make && make test'", "put `bash -c` before it"),
        ("-- ''", "the command is empty"),
        ("--on slrum job.sh", "did you mean 'slurm'?"),
    ],
)
def test_bad_input_gets_one_line_and_starts_nothing(lab, line, message):
    result = submit(f"--on direct {line}")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert not lab.storage.exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("job.sh --on slurm", "before the script"),
        ("--on direct -J main job.sh", "Here it is --name."),
        ("--on direct -G 2 job.sh", "Here it is --gpus."),
        ("--on direct --exclusive job.sh", "go in --directive"),
    ],
)
def test_the_habits_of_sbatch_are_answered(line, message):
    result = submit(line)
    assert result.exit_code == 2
    assert message in result.stderr


def test_an_option_after_the_script_is_the_script_s_with_a_warning():
    result = submit("--on slurm --dry-run job.sh --time=1h --lr 3")
    assert "/script --time=1h --lr 3\n" in result.stdout
    assert "warning: the script is given --time. Options" in result.stderr


def test_another_scheduler_s_directives_get_a_warning():
    assert "in job.sh: #SBATCH is another scheduler's" in submit("--on sge --dry-run job.sh").stderr
    assert submit("--on direct --dry-run job.sh").stderr == ""
    with pytest.warns(UserWarning, match="pbs ignores") as caught:
        Job("job.sh", backend="pbs")
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("script", "warning"),
    [
        (
            "#SBATCH -p a\n  #SBATCH -c 2\n#sbatch -t 5",
            "'  #SBATCH -c 2' and 1 more in job.sh: #SBATCH must begin",
        ),
        (
            "set -e\n#SBATCH -p a",
            "'#SBATCH -p a' in job.sh: directives must come before the first command",
        ),
        ("#SBATCH -p a\n# SBATCH -c 2\n##SBATCH -t 5", None),
        ("cat >next.sh <<END\n#SBATCH -p a\nEND", None),
    ],
)
def test_a_directive_that_would_be_passed_over_gets_a_warning(lab, script, warning):
    lab.write(f"{script}\ntrue", "job.sh")
    printed = submit("--on slurm --dry-run job.sh").stderr
    assert warning in printed if warning else printed == ""


@pytest.mark.parametrize("line", ["#!bin/bash", "#!/bin/bash\u00a0", "#! bash"])
def test_a_first_line_that_the_kernel_could_not_follow_is_refused(lab, line):
    lab.write(f"{line}\ntrue", "job.sh")
    with pytest.raises(ValueError, match=r"the first line of job\.sh"):
        Job("job.sh", backend="slurm")


@pytest.mark.parametrize(
    "saved",
    [
        SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"),
        SCRIPT.replace("\n", "\r\r\n").encode(),
        SCRIPT.replace("\n", "\r").encode(),
        f"\n  {SCRIPT}".encode(),
        SCRIPT.rstrip().encode(),
    ],
)
def test_a_script_is_the_same_however_it_was_saved(lab, saved):
    clean = submit("--on slurm --dry-run job.sh").stdout_bytes
    (lab.path / "job.sh").write_bytes(saved)
    assert submit("--on slurm --dry-run job.sh").stdout_bytes == clean


def test_bytes_within_a_line_of_a_script_are_kept(lab):
    script = b"tr -d '\r' <caf\xe9\n"
    (lab.path / "job.sh").write_bytes(script)
    assert submit("--on slurm --dry-run job.sh").stdout_bytes.endswith(script)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.sh", SCRIPT.encode("utf-16"), "save it as UTF-8"),
        ("a.sh", b" \r\n", "is empty"),
        ("a.sh", b"#" * (4 * 1024 * 1024 + 1), "larger than 4 MiB"),
        ("a.py", b"print(1)\n", "has no #! line"),
    ],
    ids=["utf-16", "blank", "huge", "python"],
)
def test_what_is_no_script_is_refused(lab, name, data, message):
    (lab.path / name).write_bytes(data)
    with pytest.raises(UsageError, match=message):
        Job(name, backend="direct")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"partition": "main"}, "it is called 'queue'"),
        ({"ouputs": ["a"]}, "did you mean 'outputs'"),
        ({"memory": 4096}, "has no unit"),
        ({"time_limit": 60}, "has no unit"),
        ({"time_limit": datetime.timedelta()}, "above zero"),
        ({"gpus": "2"}, "whole number"),
        ({"args": [1]}, "args must be text"),
        ({"args": ["a\0"]}, "has a NUL"),
        ({"setup": None}, "setup must be text"),
        ({"retry_on": [ValueError]}, "exit code in retry_on"),
        ({"storage_path": 3}, "storage_path must be text"),
        ({"backend": None}, "a Cluster or a name"),
    ],
)
def test_a_bad_argument_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        Job("job.sh", **{"backend": "direct", **settings})


def test_set_up_text_may_have_commands_that_span_lines(lab):
    cluster = Cluster(
        "direct",
        setup="""
            # The site's part.
            if [ -d . ]; then
                for n in 1 2; do export A=$A$n; done
            fi
            export B=b \\
                C=c
            greet() {
                export D=d
            }
            greet
        """,
    )
    command = ["sh", "-c", "echo $A$B$C$D$E >seen"]
    Job(command, backend=cluster, setup="true &&\r\n export E=e\r\n", retry_on=3).run()
    assert (lab.path / "seen").read_text() == "12bcde\n"


def test_each_line_of_set_up_text_is_checked(lab):
    lab.write('[clusters.direct]\nsetup = """\nif true; then :; fi\nfalse\ntrue"""', "runward.toml")
    output = lab.cli("submit", "--on", "direct", "job.sh", expect=1).output
    assert "the set-up line 'false' failed" in output


def test_inputs_go_to_the_job_and_outputs_come_back(lab):
    (lab.path / "data").mkdir()
    lab.write("x", "data/in.txt")
    options = ["--name", "copy", "--input", "data/*.txt", "--output", "*.out"]
    lab.cli("submit", "--on", "direct", *options, "--", "cp", "data/in.txt", "a.out")
    assert (lab.storage / "copy/outputs/a.out").read_text() == "x"
    assert not (lab.path / "a.out").exists()
