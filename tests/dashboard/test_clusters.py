"""The pages of runs on a real Slurm, at a real URL and behind SSH, in a real browser."""

import os
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from backends.kit import OnSlurm
from tests.dashboard.browsing import comes_to_show
from tests.dashboard.kit import address_of
from tests.remote.conftest import Desk
from tests.remote.test_launch import GATED

SWEEP = """
def trial(config):
    save(1, score=config["rate"])
    pass_gate("end")

tune.Tuner(
    trial,
    param_space={"rate": tune.grid_search([1, 2])},
    tune_config=tune.TuneConfig(metric="score", mode="max"),
    run_config=train.RunConfig("run", backend=backend(setup=["echo set up"])),
).fit()
"""
AT_A_URL = """
config = train.RunConfig("run", storage_path=os.environ["URL"])
train.DataParallelTrainer(lambda: save(1), run_config=config).fit()
"""


@contextmanager
def page_of(browser, server, relay=None):
    port, token = address_of(server)
    errors = []
    with browser.new_context(base_url=f"http://127.0.0.1:{port}") as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.clock.install()
        if relay:
            page.route("**", relay)
        page.goto(f"/?token={token}")
        yield page
        page.unroute_all(behavior="ignoreErrors")
    assert not errors


@pytest.fixture
def user(slurm, lab):
    """Controllers run in the cluster's sandbox, which to the dashboard is another host."""
    user = OnSlurm(lab, slurm)
    user.shell(f"mkdir {user.storage}")
    return user


@pytest.fixture
def page(browser, user, lab):
    with page_of(browser, lab.start_cli("dashboard", user.storage, "--port", "0")) as page:
        yield page


def test_a_sweep_leads_to_its_batch_jobs(page, user):
    controller = user.launch(SWEEP)
    user.at_gate("end")
    page.goto("/runs/run")
    comes_to_show(page, "#jobs .status", "RUNNING")
    expect(page.locator("h1")).to_have_text("run RUNNING")
    user.open_gate("end")
    controller.wait(0)
    comes_to_show(page, "#objective", "The best is trial_00001")
    page.locator("#jobs").get_by_role("link", name="logs").last.click()
    expect(page.locator(".log")).to_contain_text("set up")


def test_a_refused_job_and_a_queued_one_whose_controller_dies_on_another_host(page, user):
    controllers = {
        name: user.start_cli(
            *("submit", "--on", "slurm", "--name", name),
            user.write(f"{name}.sh", f"#!/bin/sh\n#SBATCH {directive}\ntrue\n"),
        )
        for name, directive in {"queued": "--hold", "refused": "-p gpu"}.items()
    }
    comes_to_show(page, "#group-0", "refused")
    page.get_by_role("link", name="refused").click()
    expect(page.locator("#why")).to_contain_text("there are: main, urgent")
    expect(page.locator("#resume")).to_have_count(0)
    page.click("#script summary")
    expect(page.locator("#script").get_by_text("#SBATCH -p gpu")).to_be_visible()

    page.goto("/runs/queued")
    comes_to_show(page, "#attempts", "waiting")
    expect(page.locator("#heading .controls button")).to_have_text(["Pause", "Abort"])
    controllers["queued"].process.kill()
    controllers["queued"].wait()
    (heartbeat,) = user.storage.glob("queued/journal/*.heartbeat")
    os.utime(heartbeat, (0, 0))
    comes_to_show(page, "h1", "UNATTENDED")
    expect(page.locator("#heading .controls button")).to_have_text(["Resume", "Abort"])


def test_checkpoints_at_a_url_are_given_by_their_url(page, user, slurm, s3_in):
    url = s3_in(slurm).folder()
    user.env |= s3_in(slurm).env | {"URL": url}
    user.launch(AT_A_URL).wait(0)
    page.goto("/runs/run")
    page.click("#checkpoints summary")
    expect(page.locator("#checkpoints code")).to_contain_text(f"{url}/run/")


def test_a_run_on_a_host_is_followed_and_aborted(browser, sshd, lab):
    desk = Desk(sshd, lab)

    def relay(route):
        """The browser is outside the laptop's network."""
        sent = route.request
        options = ["-X", sent.method, "-H", f"Authorization: Bearer {token}"]
        ending = ["-w", r"\n%{http_code} %{content_type}"]
        reply = desk.sandbox.run("curl", "-s", *options, *ending, sent.url).stdout
        body, _, last_line = reply.rpartition("\n")
        status, _, content_type = last_line.partition(" ")
        route.fulfill(status=int(status), content_type=content_type, body=body)

    desk.write("train.py", GATED)
    server = desk.start(*desk.runward("dashboard", "--port", "0"))
    desk.cli("run", "--on", "lab", "--name", "r", "--detach", "train.py")
    _, token = address_of(server)
    with page_of(browser, server, relay) as page:
        page.get_by_role("link", name="lab:r").click()
        comes_to_show(page, "#logs", "began")
        page.once("dialog", lambda dialog: dialog.accept())
        page.click("#abort")
        comes_to_show(page, "h1", "ABORTED")
    assert desk.export("r")["status"] == "ABORTED"
