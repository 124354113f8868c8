"""A script that runs under sbatch behaves the same under `runward submit`."""

from jobs.desk import ABORTED, FINISHED, Desk, gated
from support import eventually

LOOKS_AROUND = """\
#!/bin/bash
#SBATCH --job-name=look --output=logs/%x-%2t-%n-%s-%a-%%.out --error=%u.err --input=in.txt
#SBATCH --chdir=inner --nodefile=nodes.txt --time=7 --wait --quiet
read -r line
echo "$line" "$PWD" "$SLURM_SUBMIT_DIR" "$SLURM_JOB_NAME" "$SLURMD_NODENAME"
echo to-stderr >&2
scontrol show job "$SLURM_JOB_ID" |
    grep -oE '(StdIn|StdErr|WorkDir|Requeue|TimeLimit|Partition)=\\S+'
dirname "$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/ *StdOut=//p')"
"""


def test_a_script_sees_and_leaves_the_same_under_both(on_slurm):
    desk, variables = on_slurm, {"SBATCH_TIMELIMIT": "9", "SBATCH_PARTITION": "urgent"}
    desk.write("inner/in.txt", "from stdin\n")
    desk.write("inner/logs/.keep")
    desk.write("nodes.txt", "n2\n")
    desk.write("job.sh", LOOKS_AROUND)

    def take_files():
        made = [*desk.path.glob("inner/*.err"), *desk.path.glob("inner/logs/*.out")]
        contents = {path.relative_to(desk.path): path.read_text() for path in made}
        for path in made:
            path.unlink()
        return contents

    desk.start("sbatch", "job.sh", **variables).wait(0)
    expected = take_files()
    assert len(expected) == 2
    output = desk.submit(LOOKS_AROUND.encode(), **variables).wait(0).output
    assert take_files() == expected
    assert "from stdin" in output
    assert "to-stderr" in output


def test_a_script_can_requeue_its_own_job(on_slurm):
    script = """
        if [ -z "$SLURM_RESTART_COUNT" ]; then
            echo part one; scontrol requeue "$SLURM_JOB_ID"; exit 0
        fi
        echo part two
        """
    on_slurm.submit(script).wait(0)
    assert on_slurm.ending() == FINISHED
    assert len(on_slurm.jobs()) == 1
    assert on_slurm.lines("runs/job/logs/attempt-1.out") == ["part one", "part two"]


def test_singletons_run_one_after_another_even_if_a_reply_is_lost(on_slurm):
    script = gated("#SBATCH --job-name=chain --dependency=singleton --comment='my words'")
    first = on_slurm.submit(script, name="first")
    on_slurm.wait_for_starts()
    on_slurm.shadow("sbatch", '"$real" "$@" >/dev/null; echo "Socket timed out" >&2; exit 1')
    second = on_slurm.submit(script, name="second")
    on_slurm.until("SCHEDULING", "Dependency", name="second")
    assert on_slurm.job_id("second") != on_slurm.job_id("first")
    queue = on_slurm.shell("squeue -h -o '%j %k'").splitlines()
    assert [line.split()[:3] for line in queue] == [["chain", "my", "words"]] * 2
    on_slurm.release()
    first.wait(0)
    second.wait(0)
    assert on_slurm.lines("starts") == ["1", "1"]


def test_each_task_of_an_array_starts_its_own_file_afresh(on_slurm):
    for task in (1, 2):
        on_slurm.write(f"task-{task}.out", "from an earlier job\n")
    on_slurm.submit("#SBATCH --array=1-2 --output=task-%a.out\necho $SLURM_ARRAY_TASK_ID").wait(0)
    assert [on_slurm.lines(f"task-{task}.out") for task in (1, 2)] == [["1"], ["2"]]


def test_times_and_sizes_are_read_as_sbatch_reads_them(on_slurm):
    options = ("submit", "--on", "here", "--dry-run", "--mem", "3000", "-t", "90", "--", "true")
    lines = on_slurm.cli(*options).output.splitlines()
    assert {"#SBATCH --mem=3000M", "#SBATCH --time=01:30:00"} <= {*lines}


def test_a_job_cancelled_in_the_queue_is_submitted_again_unless_its_owner_did_it(on_slurm, slurm):
    controller = on_slurm.submit("#SBATCH --hold\ntrue")
    slurm.admin(f"scancel {on_slurm.job_id()}")
    eventually(lambda: len(on_slurm.jobs()) == 2)
    on_slurm.cancel(on_slurm.job_id())
    assert "cancelled by uid 0 before it had started" in controller.wait(1).output
    assert on_slurm.ending() == ("ERRORED", "CANCELLED")
    assert len(on_slurm.jobs()) == 2


def test_a_lost_job_is_aborted_with_the_next_query_and_never_shows_as_running(on_slurm):
    desk = on_slurm
    desk.configure(backoff_tries=2)
    desk.shadow("sbatch", "echo 999999")
    queries = desk.count_calls("squeue")
    controller = desk.submit("true")
    desk.until("PAUSED", "left no outcome")
    before, statuses = queries(), set()
    abort = desk.start_cli("abort", "job")
    eventually(lambda: statuses.add(desk.export()["status"]) or abort.process.poll() is not None)
    abort.wait(0)
    controller.wait(130)
    assert desk.ending() == ABORTED
    assert statuses <= {"PAUSED", "ABORTED"}
    assert queries() - before <= 3


def test_a_step_s_own_output_file_is_emptied_and_not_added_to(on_slurm):
    on_slurm.write("result.csv", "from an earlier job\n")
    on_slurm.submit("srun --output=result.csv echo new", "--mem", "0").wait(0)
    assert on_slurm.lines("result.csv") == ["new"]


def test_a_job_that_is_held_after_its_prolog_failed_is_submitted_again(own_slurm, lab):
    cluster = own_slurm(settings="Prolog={root}/prolog")
    (cluster.root / "prolog").write_text('#!/bin/sh\n[ "$SLURMD_NODENAME" != n1 ]\n')
    (cluster.root / "prolog").chmod(0o755)
    desk = Desk(lab, "slurm", cluster)
    desk.submit("echo $SLURMD_NODENAME >>starts").wait(0)
    assert (desk.lines("starts"), len(desk.jobs())) == (["n2"], 2)


def test_an_array_some_of_whose_tasks_were_cancelled_has_not_finished(on_slurm):
    controller = on_slurm.submit(gated("#SBATCH --array=0-3%1"))
    on_slurm.wait_for_starts()
    on_slurm.shell(f"scancel '{on_slurm.job_id()}_[1-2]'")
    on_slurm.release()
    assert "2 tasks of the array never ran" in controller.wait(1).output
    assert on_slurm.ending() == ("ERRORED", "CANCELLED")


def test_an_array_shows_each_task_and_resubmits_only_those_that_failed(on_slurm):
    on_slurm.submit("""
        #SBATCH --array=0-3
        echo $SLURM_ARRAY_TASK_ID >>starts
        [ -e mended ] || exit $((SLURM_ARRAY_TASK_ID % 2))
    """).wait(1)
    assert "exited with status 1: 1, 3" in on_slurm.cli("status", "job").output
    assert [task["exit_status"] for task in on_slurm.export()["array"]] == [0, 1, 0, 1]
    on_slurm.write("mended")
    on_slurm.cli("resume", "job")
    assert sorted(on_slurm.lines("starts")) == ["0", "1", "1", "2", "3", "3"]
    assert [task["exit_status"] for task in on_slurm.export()["array"]] == [0] * 4


def test_an_array_s_failure_names_its_task_and_quotes_no_other_s_output(on_slurm):
    script = "#SBATCH --array=0-1%1 -o %a.log\necho fine; exit $((7 * SLURM_ARRAY_TASK_ID))"
    on_slurm.submit(script).wait(1)
    told = on_slurm.cli("why", "job").output
    assert "task 1 of the array exited with status 7" in told
    assert "fine" not in told
