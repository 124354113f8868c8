"""Runs on a real Slurm, as each reader sees them."""

import json
import os
import re

from backends.kit import OnSlurm
from runward._present.export.lines import state_lines, subject
from runward._present.export.watcher import Watcher
from runward._store.folder import Folder
from runward._store.snapshot import Snapshot
from support import eventually
from tests.dashboard.kit import address_of, request
from tests.export.kit import VALIDATOR

PROGRAM = """
class Diary(train.UserCallback):
    def after_report(self, run_context, metrics, checkpoint):
        note("diary", metrics[1]["step"])

def loop():
    save(1)
    pass_gate("go")
    save(2)
    pass_gate("end")

cluster = backend(workers_per_node=1, setup=["echo set up"], controllers_in_jobs=False)
train.DataParallelTrainer(
    loop,
    scaling_config=train.ScalingConfig(2),
    run_config=train.RunConfig("run", backend=cluster, callbacks=[Diary()]),
).fit()
"""

ARRAY_AND_MAP = """
from runward.jobs import Job, Map

script = "#!/bin/sh\\n#SBATCH --array=0-3\\nexit $((SLURM_ARRAY_TASK_ID % 2 * 7))"
with open("array.sh", "w") as file:
    file.write(script)
array = Job("array.sh", name="array", backend=backend()).start()
Map(abs, range(3), name="map", backend=backend(), max_workers=1).run()
array.wait()
"""


def without_a_controller(page):
    """What each UNATTENDED span counts as."""
    return re.findall(r"<td>UNATTENDED</td>\s*<td>(.*?)</td>", page)


def test_a_run_whose_job_outlives_its_controller(slurm, lab):
    site = OnSlurm(lab, slurm)
    controller = site.launch(PROGRAM)
    site.at_gate("go", 2)
    port, token = address_of(lab.start_cli("dashboard", site.storage, "--port", "0"))
    eventually(lambda: site.notes("diary") == [1])
    controller.process.kill()
    controller.wait()
    (heartbeat,) = site.storage.glob("run/journal/*.heartbeat")
    os.utime(heartbeat, (0, 0))  # Readers outside the sandbox have only this to go by.
    site.until("UNATTENDED")

    def get(path):
        reply = request(port, path, Authorization=f"Bearer {token}")
        assert reply.status == 200, reply.text
        return reply.text

    folder = Folder(site.storage / "run")
    watcher = Watcher(folder)
    lines = list(watcher.look())
    site.open_gate("go")
    site.at_gate("end", 2)
    lines += eventually(lambda: [x for x in watcher.look() if x.get("metrics") == {"step": 2}])
    assert without_a_controller(get("/runs/run")) == ["training", "unattended"]
    assert 'runward_controller_state{run="run",state="UNATTENDED"} 1' in get("/metrics")

    resumed = site.start_cli("resume", "run")
    site.until("RUNNING")
    site.open_gate("end")
    resumed.wait(0)
    assert site.notes("diary") == [1, 2]
    page = get("/runs/run")
    assert without_a_controller(page) == ["training"]
    assert 'data-use="lost"' not in page
    assert "set up" in get(re.search(r'href="([^"]*)#logs"', page)[1])

    lines += watcher.look()
    for line in lines:
        VALIDATOR.validate(line)
    assert lines[-1]["status"] == "FINISHED"
    latest = {subject(line): line for line in lines}
    assert list(latest.values()) == list(state_lines(Snapshot.read(folder)))


def test_an_array_shows_its_tasks_and_a_map_its_jobs(slurm, lab):
    site = OnSlurm(lab, slurm)
    site.launch(ARRAY_AND_MAP).wait(0)
    port, token = address_of(lab.start_cli("dashboard", site.storage, "--port", "0"))

    def get(path):
        return request(port, path, Authorization=f"Bearer {token}").text

    array, mapped = json.loads(get("/api/runs/array")), json.loads(get("/api/runs/map"))
    VALIDATOR.validate(array)
    VALIDATOR.validate(mapped)
    assert array["array"] == [{"task": task, "exit_status": task % 2 * 7} for task in range(4)]
    table = get("/runs/array").partition('id="array"')[2].partition("</section>")[0]
    rows = re.findall(r'<th scope="row">(.*?)</th>\s*<td>(.*?)</td>', table)
    assert rows == [("exited with status 7", "1, 3"), ("succeeded", "0, 2")]
    assert f'href="/runs/{mapped["jobs"][0]["name"]}"' in get("/runs/map")
