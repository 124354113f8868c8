"""Maps on every backend, and maps and chains on Slurm with no controller outside."""

from runward import runs
from runward._store.folder import Folder
from runward._store.journal.segments import holders
from support import eventually

SQUARES = """
    from runward.jobs import Map, MapFailedError

    def square(item):
        if item == 13:
            os._exit(9)
        return item * item

    try:
        Map(square, range(300), name="run", backend=backend(), max_workers=2).run()
    except MapFailedError as error:
        print("got", list(error.values.errors), error.values[299])
"""
TASK = """
    import os, sys, time

    while sys.argv[1] == "last" and not os.path.exists("go"):
        open("waits", "a").write(os.environ["SLURM_JOB_ID"] + "\\n")
        time.sleep(0.2)
    assert not os.path.exists("broken")
    print(sys.argv[1], file=open("done", "a"))
"""


def test_a_map_gives_its_values_and_singles_out_the_task_that_kills_its_worker(site):
    assert "got [13] 89401" in site.launch(SQUARES).wait(0).output
    eventually(lambda: not site.leftovers())


def start_map(site, *options):
    site.write("runward.toml", '[clusters.lab]\nscheduler = "slurm"\npoll_interval_s = 0.3\n')
    site.write("items", "a\nb\nlast\n")
    site.write("task.py", TASK)
    given = ["map", "--on", "lab", "--name", "run", "--items", "items", "-j", "1", "--detach"]
    site.cli(*given, *options, "python", "task.py", "{}")
    eventually(lambda: site.lines("waits"))


def kill_controllers(site, *names):
    for name in names:
        first = list(holders(Folder(site.storage / name).journal))[-1]
        site.signal(first.pid, "KILL")


def test_a_map_goes_on_across_a_time_limit_with_no_controller_outside(on_slurm):
    start_map(on_slurm, "--time", "1m")
    kill_controllers(on_slurm, "run")
    eventually(lambda: len(list(holders(Folder(on_slurm.storage / "run").journal))) > 1)
    on_slurm.shell(f"scancel --batch --signal=USR1 {on_slurm.lines('waits')[0]}")
    eventually(lambda: len({*on_slurm.lines("waits")}) == 2)
    on_slurm.write("go")
    on_slurm.until("FINISHED")
    assert sorted(on_slurm.lines("done")) == ["a", "b", "last"]
    assert len(runs.get(on_slurm.storage / "run").values()) == 3


def test_a_chain_pauses_and_goes_on_with_nobody_logged_in(on_slurm):
    start_map(on_slurm)
    on_slurm.write("gather.sh", "#!/bin/sh\nsort done >gathered")
    on_slurm.write("train.py", "print(open('gathered').read().split(), file=open('trained', 'w'))")
    on_slurm.cli(
        *["submit", "--on", "lab", "--name", "gather", "--after", "run", "--detach", "gather.sh"]
    )
    on_slurm.cli(
        *["run", "--on", "lab", "--name", "train", "--after", "gather", "--detach", "train.py"]
    )
    on_slurm.until(detail="gather", name="train")
    eventually(lambda: len(on_slurm.reservations()) >= 3)
    kill_controllers(on_slurm, "run", "gather", "train")
    on_slurm.write("broken")
    on_slurm.write("go")
    eventually(lambda: "ERRORED" in on_slurm.export("gather")["detail"])
    assert not on_slurm.export("gather")["attempts"]

    (on_slurm.path / "broken").unlink()
    on_slurm.cli("resume", "--detach", "run")
    on_slurm.until("FINISHED", name="train")
    assert on_slurm.lines("trained") == ["['a', 'b', 'last']"]
    eventually(lambda: not on_slurm.leftovers())
