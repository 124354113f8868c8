"""Clusters that are named in runward.toml."""

import os

import pytest

from runward._batch.settings import find_cluster
from runward._model.errors import UsageError
from runward.backends import Cluster
from runward.jobs import Job

LAB = '[clusters.lab]\nscheduler = "slurm"\n'


@pytest.fixture(autouse=True)
def users_file(lab, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(lab.path / "config"))
    (lab.path / "config/runward").mkdir(parents=True)
    return lab.path / "config/runward/runward.toml"


def test_the_project_s_keys_win_over_the_user_s_from_any_subfolder(lab, users_file, monkeypatch):
    users_file.write_text(LAB + 'queue = "main"\naccount = "ada"')
    lab.write('[clusters.lab]\nqueue = "urgent"', "runward.toml")
    (lab.path / "a/b").mkdir(parents=True)
    monkeypatch.chdir("a/b")
    assert find_cluster("lab") == Cluster("slurm", queue="urgent", account="ada")


def test_a_table_named_after_a_scheduler_sets_its_defaults(lab):
    lab.write('[clusters.slurm]\naccount = "ada"', "runward.toml")
    assert find_cluster("slurm") == Cluster("slurm", account="ada")


def test_a_cluster_s_settings_yield_to_the_script_and_that_to_the_job(lab):
    lab.write(LAB + 'queue = "q1"\naccount = "a1"\ntime_limit = 01:30:00', "runward.toml")
    lab.write("#SBATCH -p q2 -A a2\ntrue", "job.sh")
    lines = set(Job("job.sh", backend="lab", account="a3")._script().splitlines())
    assert {"#SBATCH --time=01:30:00", "#SBATCH -p q2", "#SBATCH --account=a3"} <= lines
    assert not {"#SBATCH --partition=q1", "#SBATCH --account=a1", "#SBATCH -A a2"} & lines


def test_a_name_may_be_a_number_or_have_a_space_after_it(lab):
    lab.write(LAB + 'account = 1234\nqueue = "main\u00a0"', "runward.toml")
    assert find_cluster("lab") == Cluster("slurm", queue="main", account="1234")


def test_with_no_file_the_error_says_where_one_would_be_found(lab, users_file):
    with pytest.raises(UsageError, match=f"none in {lab.path} or above it, nor at {users_file}"):
        find_cluster("lab")


def test_a_file_saved_on_windows_reads_the_same(lab):
    (lab.path / "runward.toml").write_bytes(LAB.replace("\n", "\r\n").encode("utf-8-sig"))
    assert find_cluster("lab") == Cluster("slurm")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (LAB + 'qeue = "main"', "[clusters.lab]: there is no key 'qeue': did you mean 'queue'?"),
        (LAB + 'time-limit = "1h"', "did you mean 'time_limit'?"),
        (LAB + 'partition = "main"', "it is called 'queue'"),
        (LAB + "self = 1", "there is no key 'self'"),
        (LAB + "gpus = 1", "it belongs to each job"),
        (LAB + "time_limit = 90", "write 90s, 90m or 90h"),
        (LAB + "account = 12.5", "account must be text"),
        (LAB + "snapshot = True", "Write true or false"),
        (LAB + "queue: main", "have = between them"),
        (LAB + 'workdir = "C:\\Users"', "goes in single quotes"),
        ('[clusters.Lab]\nscheduler = "slurm"', "names 'Lab', not 'lab'"),
        (LAB + 'queue = ""', "queue is empty"),
        (LAB + 'backoff_s = "5"', "backoff_s must be a number"),
        (LAB + 'ssh_options = "-p 22"', "must be a list"),
        (LAB + 'workdir = "/scratch/$USER/jobs"', "$USER in workdir would not be expanded"),
        (LAB + 'refusals = ["("]', "[clusters.lab]: '(' is not a regular expression"),
        (LAB + "queue = main", "line 3, column 9): 'queue = main'. Text goes in straight quotes"),
        (LAB + "queue = \u201cmain\u201d", "\\u201cmain"),
        (LAB + 'queue =\u00a0"main"', 'queue =\\xa0"main"\'. It has an invisible character'),
        ('[clusters.lab]\nqueue = "main"', 'Set one, as in scheduler = "slurm"'),
        ('[clusters.lab]\nscheduler = "SLURM"', "did you mean 'slurm'?"),
        ("[cluster.lab]", "did you mean 'clusters'?"),
        ("[[clusters]]", "a heading such as [clusters.NAME]"),
        ('[clusters.labs]\nscheduler = "slurm"', "did you mean 'labs'?"),
    ],
)
def test_a_mistake_is_named_with_its_file(lab, source, message):
    (lab.path / "runward.toml").write_bytes(source.encode())
    with pytest.raises(UsageError, match=r"runward\.toml") as raised:
        find_cluster("lab")
    assert message in str(raised.value)


def test_utf_16_is_refused_by_name(users_file):
    users_file.write_bytes(LAB.encode("utf-16"))
    with pytest.raises(UsageError, match="must be saved as UTF-8"):
        find_cluster("lab")


def test_a_stranger_s_file_in_a_folder_open_to_all_is_not_obeyed(lab):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    os.chown(lab.write(LAB, "runward.toml"), 12345, -1)
    assert find_cluster("lab") == Cluster("slurm")
    lab.path.chmod(0o1777)
    with pytest.raises(UsageError, match="you have none"):
        find_cluster("lab")
