"""A cluster's Python, its refusals, and the dashboard's view of it."""

import sys
from pathlib import Path

from clusters.fixtures import unavailable
from support import eventually
from tests.remote.test_launch import GATED

OTHER_PYTHON = Path(__file__).parents[2] / ".venv-3.13/bin/python"
FUNCTION = """
    from runward import train

    try:
        train.DataParallelTrainer(lambda: None, run_config=train.RunConfig(backend="lab")).fit()
    except ValueError as error:
        print(error)
"""


def test_doctor_tries_the_imports_the_storage_and_a_job(desk):
    desk.write("train.py", "import numpy, os, model")
    desk.write("model.py")
    desk.configure(setup=["echo a banner", "only-on-nodes || true"])
    output = desk.cli("doctor", "lab")
    for line in (
        "the project's imports: numpy",
        f"runs in {desk.workdir}/runs",
        "jobs can submit jobs",
    ):
        assert f"ok      {line}\n" in output
    eventually(lambda: not desk.queue(), "its jobs to leave")


def test_doctor_names_the_command_that_installs_what_is_missing(desk):
    bare = desk.sandbox.folder() / "env"
    desk.sandbox.run(sys.executable, "-m", "venv", "--without-pip", bare)
    [packages] = bare.glob("lib/*/site-packages")
    (packages / "pip.py").write_text("import sys; print('pip', *sys.argv[1:])")
    desk.configure(python=str(bare / "bin/python"))
    told = (
        "lacks click, cloudpickle, msgspec, psutil, rich. To add them: runward doctor lab --install"
    )
    assert told in desk.cli("doctor", "lab", expect=1)
    assert "pip install click>=8.2 cloudpickle" in desk.cli("doctor", "lab", "--install", expect=1)


def test_with_another_python_a_script_is_swept_and_a_function_is_refused(desk):
    if not OTHER_PYTHON.exists():
        unavailable("needs `make .venv-3.13/ready`")
    desk.write("train.py", "import sys; print('minor', sys.version_info[1] + int(sys.argv[1]))")
    desk.configure(python=str(OTHER_PYTHON))
    options = "--on lab --name s --metric minor --mode max --scheduler asha --param x=0,100"
    assert "minor=113" in desk.cli("sweep", *options.split(), "train.py", "{x}")
    assert "lab has Python 3.13, and this is 3.11" in desk.python(FUNCTION)


def test_a_refused_login_is_tried_once(desk):
    desk.write("train.py")
    key = desk.home / ".ssh/key"
    for path in (key, key.with_suffix(".pub")):
        path.unlink()
    log = desk.sandbox.root / "sshd.log"
    before = log.read_text().count("authenticating user")
    assert "Permission denied" in desk.cli("run", "--on", "lab", "train.py", expect=1)
    eventually(lambda: log.read_text().count("authenticating user") > before)
    assert log.read_text().count("authenticating user") == before + 1
    assert not list(desk.storage.glob("*"))


def test_the_dashboard_lists_and_steers_a_run_on_a_host(desk):
    desk.write("train.py", GATED)
    desk.cli("run", "--on", "lab", "--name", "r", "--detach", "train.py")
    server = desk.start(*desk.runward("dashboard", "--port", "0"), RUNWARD_DASHBOARD_TOKEN="t")
    server.wait_for("token=t")
    address = server.output.partition("is at ")[2].partition("/?")[0]

    def get(path, *options):
        curl = ("curl", "-s", "-H", "Authorization: Bearer t", "-H", f"Origin: {address}", *options)
        return desk.sandbox.run(*curl, address + path).stdout

    eventually(lambda: '"name": "lab:r", "kind": "train", "status": "RUNNING"' in get("/api/runs"))
    eventually(lambda: "began" in get("/runs/lab:r"), "its log")
    assert "accepted" in get("/api/runs/lab:r/abort", "-X", "POST")
    eventually(lambda: "ABORTED" in get("/api/runs"))
    assert desk.export("r")["status"] == "ABORTED"
