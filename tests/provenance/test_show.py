"""What `runward show` says is true of what ran."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from runward import runs, train
from runward._model.errors import UsageError
from runward._values.keys import without_keys
from support import eventually
from tests.provenance.kit import commit, git, made, show

RESTARTS_ONCE = """
import os, pathlib, time
while not pathlib.Path("go").exists():
    pathlib.Path("waiting").touch()
    time.sleep(0.02)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    os.kill(os.getpid(), 9)
"""


@pytest.fixture
def project(lab, monkeypatch):
    (lab.path / "project").mkdir()
    monkeypatch.chdir(lab.path / "project")
    return lab.path / "project"


def install(folder, name, source=None):
    (info := folder / f"{name}.dist-info").mkdir(parents=True)
    if source:
        (info / "direct_url.json").write_text(json.dumps(source))


def commits(name):
    return [(each["attempts"], each["git"]["commit"]) for each in made(name)]


def test_each_attempt_keeps_its_own_commit_diff_and_code(lab, project):
    first = commit(project, {"train.py": "import model\n", "model.py": "1 / 0\n", ".env": ""})
    git(project, "remote", "add", "origin", "https://me:hunter2@example.org/a.git")
    (project / ".env").write_text("KEY=hunter2\n")
    (project / "train.py").write_text("import model  # edited\n")
    lab.cli("run", "--name", "r", "train.py", "--lr", "0.1", expect=1, SOME_VALUE="hunter2")
    second = commit(project, {"model.py": "1 / 1\n"})
    lab.cli("resume", "r", PYTHONHASHSEED="7")

    assert commits("r") == [([1], first), ([2], second)]
    assert runs.get("r").export()["command"] == ["train.py", "--lr", "0.1"]
    shown = show("r").stdout
    for text in ("train.py --lr 0.1", "from https://example.org/a.git", "PYTHONHASHSEED=7"):
        assert text in shown
    assert second not in show("r", "--attempt", 1).stdout
    diff = show("r", "--diff", "--attempt", 1)
    assert "+import model  # edited" in diff.stdout
    assert "may be secret: .env" in diff.stderr
    show("r", "--code", lab.path / "old", "--attempt", 1)
    show("r", "--code", lab.path / "new")
    assert [(lab.path / x / "model.py").read_text() for x in ("old", "new")] == [
        "1 / 0\n",
        "1 / 1\n",
    ]
    assert "no empty folder" in show("r", "--code", project, "--attempt", 1, expect=2).stderr
    assert (project / "model.py").read_text() == "1 / 1\n"
    assert "its last is 2" in show("r", "--attempt", 0, expect=2).stderr

    stored = [path for path in (lab.storage / "r").rglob("*") if path.is_file()]
    own = [path for path in stored if ".source" not in str(path) or str(project) in str(path)]
    assert not [path for path in own if b"hunter2" in path.read_bytes()]
    assert [stat.S_IMODE(x.stat().st_mode) for x in stored if x.suffix == ".diff"] == [0o600]
    one, other = (path for path in own if path.name == "train.py")
    assert one.samefile(other)
    lab.cli("rm", "r", "--yes")
    assert not (lab.storage / "r").exists()


@pytest.mark.parametrize(
    "typed",
    [
        ["--api-key", "{}", "--secret", "--lr", "3", "--eos-token", "end", "sort_key=loss"],
        ["GITHUB_TOKEN={}", "--set=wandb.api_key={}", "hub.token={}", "--passwd={}"],
        ["sh", "-c", "cd x; AWS_SECRET_ACCESS_KEY={}", "the secret garden"],
        ["sh", "-c", "python train.py --hf-token {}"],
        ["--data", "https://{}@example.org/a", "https://example.org/a?{}"],
    ],
)
def test_keys_in_a_command_line_are_hidden(typed):
    hidden = without_keys([word.format("hunter:2") for word in typed])
    assert hidden == [word.format("HIDDEN") for word in typed]


@pytest.mark.parametrize("url", ["ftp://me:hunter2@localhost/a", "local://a?token=hunter2"])
def test_a_url_to_start_from_may_hold_no_credential(lab, url):
    with pytest.raises(UsageError, match="plain URL") as raised:
        train.DataParallelTrainer(lambda: 0, run_config=train.RunConfig(start_from=url)).fit()
    assert "hunter2" not in str(raised.value)


def test_a_restart_has_the_first_commit_and_the_packages_that_it_found(lab, project):
    first = commit(project, {"train.py": f"import numpy{RESTARTS_ONCE}"})
    install(site := lab.path / "site-packages", "My_Lib-1.0")
    install(site, "numpy-1.0")
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    program = lab.start_cli(
        "run", "--name", "r", "--max-restarts", "1", "train.py", PYTHONPATH=path
    )
    eventually(lambda: (project / "waiting").exists() and made("r")[0]["git"])
    eventually(lambda: made("r")[0]["environments"])
    commit(project, {"other.py": ""})
    shutil.rmtree(site / "My_Lib-1.0.dist-info")
    (site / "numpy-1.0.dist-info").rename(
        site / "numpy-2.0.dist-info"
    )  # Its workers have it loaded.
    source = {"url": "https://me:hunter2@example.org/a", "vcs_info": {"commit_id": "abc"}}
    install(site, "My_Lib-2.0", source)
    (project / "go").touch()
    program.wait(0)
    assert commits("r") == [([1], first), ([2], first)]
    assert ": my-lib 1.0 -> 2.0 commit abc\n" in show("r").stdout
    assert "my-lib==1.0\n" in show("r", "--packages", "--attempt", 1).stdout
    assert not [x for x in (lab.storage / "r/provenance").iterdir() if b"hunter" in x.read_bytes()]


def test_an_adopted_job_goes_on_with_its_own_code_and_its_own_packages(lab, project):
    install(lab.path / "on-nodes", "only_there-3")
    (project / "runward.toml").write_text(f"""
        [clusters.here]
        scheduler = "direct"
        poll_interval_s = 0.1
        controllers_in_jobs = false
        setup = ['export PYTHONPATH={lab.path}/on-nodes:$PYTHONPATH']
        """)
    first = commit(project, {"train.py": RESTARTS_ONCE})
    command = ("run", "--name", "r", "--on", "here", "--max-restarts", "1", "train.py")
    program = lab.start_cli(*command)
    eventually(lambda: (project / "waiting").exists() and made("r") and made("r")[0]["git"])
    program.process.kill()
    program.wait()
    commit(project, {"train.py": f"{RESTARTS_ONCE}\nraise ValueError\n"})
    program = lab.start_cli(*command)
    program.wait_for("adopting")
    (project / "go").touch()
    program.wait(0)
    assert commits("r") == [([1, 2], first)]
    assert made("r")[0]["environments"][0]["packages"]["only-there"] == "3"
    show("r", "--code", lab.path / "code")
    assert (lab.path / "code/train.py").read_text() == RESTARTS_ONCE


def test_with_no_snapshot_git_is_asked_again_at_a_resume(lab, project):
    main = """
from runward import backends, train
import model
config = train.RunConfig("r", backend=backends.Local(snapshot=False))
train.DataParallelTrainer(model.loop, train_loop_config={"lr": 3}, run_config=config).fit()
"""
    first = commit(project, {"main.py": main, "model.py": "def loop(config): 1 / 0\n"})
    typed = "main.py --max-tokens 5 --api-key {0} hf_token={0} --db=sql://{0}@host/db"
    lab.start(sys.executable, *typed.format("hunter2").split()).wait(1)
    second = commit(project, {"model.py": "def loop(config): pass\n"})
    lab.cli("resume", "r")
    assert commits("r") == [([1], first), ([2], second)]
    commands = [" ".join(each["started_by"]["command"][1:]) for each in made("r")]
    assert commands == [typed.format("HIDDEN")] * 2
    assert not [x for x in lab.storage.glob("r/journal/*") if b"hunter2" in x.read_bytes()]
    shown = show("r").stdout
    assert "lr = 3" in shown
    assert "later edits may have run too" in shown
    assert "no snapshot" in show("r", "--code", lab.path / "code", expect=1).stderr
    assert not (lab.path / "code").exists()
    assert [x.stat().st_mode & 0o77 for x in lab.storage.glob("r/code/*.pickle")] == [0]


def test_a_sweeps_trials_share_its_files_and_keep_the_code_that_each_ran(lab, project):
    script = "import sys\nprint('loss:', 1 / ({}))\n"
    first = commit(project, {"train.py": script.format("int(sys.argv[1])")})
    options = ("--name", "s", "--param", "x=0,1,2,3", "--metric", "loss", "--mode", "min")
    lab.start_cli("sweep", *options, "train.py", "{x}").wait()
    second = commit(project, {"train.py": script.format("int(sys.argv[1]) + 1")})
    lab.cli("resume", "s", "--failed")
    assert commits("s") == [([1], first), ([2], second)]
    assert [len(each["nodes"]) for each in made("s")] == [1, 1]
    fixed, untouched = show("s/trial_00000").stdout, show("s/trial_00002").stdout
    assert [first in fixed, second in fixed, first in untouched] == [True] * 3
    assert second not in untouched
    assert "train.py 2" in untouched
    assert len(list((lab.storage / "s/provenance").iterdir())) == 3


def test_a_map_a_job_and_a_fork_tell_what_is_known_of_them(lab, project):
    main = """
import os, pathlib, time
from runward import backends, jobs, train

def loop():
    pathlib.Path("saved").mkdir(exist_ok=True)
    pathlib.Path("saved/weights").write_bytes(bytes(2**20))
    train.report({}, train.Checkpoint("saved"))

jobs.Map(abs, range(20), name="map").run()
cluster = backends.Cluster("direct", poll_interval_s=0.1)
jobs.Job("job.sh", args=["a b", "--api-key", "hunter2"], name="job", backend=cluster).run()
config = train.RunConfig("base", storage_path="local://bucket")
train.DataParallelTrainer(loop, run_config=config).fit()
os.utime(__file__, (time.time() + 5,) * 2)
config = train.RunConfig("fork", start_from="base", after="job")
train.DataParallelTrainer(loop, run_config=config).fit()
"""
    first = commit(project, {"main.py": main, "job.sh": "#!/bin/sh\ntrue\n"})
    lab.start(sys.executable, "main.py").wait(0)
    assert [commits(name) for name in ("map", "job", "fork")] == [[([1], first)]] * 3
    assert made("map")[0]["environments"][0]["executable"] == sys.executable
    assert made("job")[0]["environments"] == []
    shown = {name: " ".join(show(name).stdout.split()) for name in ("job", "base", "fork")}
    assert "command ./script 'a b' --api-key HIDDEN" in shown["job"]
    assert "hunter2" not in json.dumps(runs.get("job").export())
    assert ["had been edited" in shown[name] for name in ("base", "fork")] == [False, True]
    assert "a batch job chooses its own" in shown["job"]
    assert "and 1 MiB at local://" in shown["base"]
    for text in ("started from base", "after job", "with 1 MiB of checkpoints"):
        assert text in shown["fork"]
    show("job", "--code", lab.path / "code")
    assert (lab.path / "code/script").read_text() == "#!/bin/sh\ntrue\n"


def test_a_notebook_outside_git_keeps_the_cells_that_define_its_code(lab, project):
    cells = [
        "import os; os.environ['SOME_KEY'] = 'hunter2'",
        "def loop():\n    return 42",
        "from runward import train",
        "train.DataParallelTrainer(loop, run_config=train.RunConfig('r')).start().wait()",
    ]
    shell = "import IPython, sys; run = IPython.InteractiveShell.instance().run_cell"
    program = f"{shell}; [run(line).raise_error() for line in sys.stdin.read().split(';;')]"
    env = os.environ | {"IPYTHONDIR": str(lab.path / "ipython")}
    subprocess.run(
        [sys.executable, "-c", program], input=";;".join(cells).encode(), env=env, check=True
    )
    assert made("r")[0]["git"]["problem"] == "no_repository"
    assert "in no repository" in show("r", "--diff", expect=1).stderr
    show("r", "--code", lab.path / "code")
    assert (lab.path / "code/_notebook.py").read_text() == f"# %%\n{cells[1]}\n"


def test_a_short_program_waits_for_a_slow_listing_of_gpus_and_claims_no_python(lab):
    listing = "echo '0, GPU-a, 570.1, Big One'; echo '1, GPU-b, 570.1, Small, Old'"
    lab.write(f"#!/bin/sh\nsleep 1; {listing}", "nvidia-smi").chmod(0o755)
    path = f"{lab.path}:{os.environ['PATH']}"
    lab.cli("run", "--name", "r", "--no-python", "true", PATH=path, CUDA_VISIBLE_DEVICES="1")
    [attempt] = made("r")
    assert attempt["nodes"][0]["gpu_models"] == ["Small, Old"]
    assert (attempt["environments"][0]["python"], attempt["environments"][0]["gpu_driver"]) == (
        None,
        "570.1",
    )
    assert "another program, true" in show("r", "--packages", expect=1).stderr


def test_runs_of_the_last_release_show_what_is_known(lab):
    shutil.copytree(Path(__file__).parents[1] / "release/format-1", lab.storage)
    for name in ("finished", "script", "sweep", "sweep/trial_00001", "job", "in_a_job", "tuned"):
        assert "git unknown: it was not recorded" in " ".join(show(name).stdout.split())
    assert "not recorded" in show("script", "--diff", expect=1).stderr
    assert "no snapshot" in show("script", "--code", lab.path / "code", expect=1).stderr
    show("job", "--code", lab.path / "code")
    assert (lab.path / "code/script").exists()
