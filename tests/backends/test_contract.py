"""The five promises, on every backend. The user's program is the same on each.

`lag_3` and `lag_30` are Slurm on separate hosts, whose storage has caches of so many seconds.
Starting a run on a cluster takes seconds, so each test checks all that one run can show.
"""

import re

import pytest

from clusters.fixtures import WITH_RAY
from support import eventually

FINISHED = ("FINISHED", "SUCCESS")
NOISE = re.compile(r"srun|slurmstepd|sbatch:|raylet|ray::|ray\.\w|pid=|site-packages|\bINFO\b")


@pytest.fixture(
    params=["local", "toy", "slurm", "lag_3", "lag_30", pytest.param("ray", marks=WITH_RAY)]
)
def site(request):
    return request.getfixturevalue(f"on_{request.param}")


def test_ranks_find_each_other_and_their_shards_make_one_checkpoint(site):
    program = site.launch("""
        def loop():
            context = train.get_context()
            place = [context.get_node_rank(), context.get_local_rank()]
            sizes = [context.get_world_size(), context.get_local_world_size()]
            heard = broadcast_from_rank_zero(f"from {rank()}")
            barrier()
            print("hello")
            for step, score in enumerate([2, 9, 5, 1], 1):
                save(step, score=score + rank())
            return all_gather([rank(), *place, *sizes, heard])

        best = train.CheckpointConfig(num_to_keep=1, checkpoint_score_attribute="score")
        result = trainer(loop, per_node=2, checkpoint_config=best).fit()
        note("ranks", json.dumps(result.return_value))
        note("shards", shards(result.get_best_checkpoint("score", "max")))
        note("shards", shards(result.checkpoint))
        """).wait(0)
    per_node = 4 // site.nodes
    assert site.notes("ranks") == [
        [[rank, *divmod(rank, per_node), 4, per_node, "from 0"] for rank in range(4)]
    ]
    assert site.notes("shards") == [[2, 2, 2, 2], [4, 4, 4, 4]]
    assert site.checkpoints() == [(2, "COMMITTED"), (4, "COMMITTED")]
    assert len(list(site.storage.rglob("shard-*"))) == 8
    assert site.export()["metrics"] == {"step": 4, "score": 1}
    [made] = site.export()["provenance"]
    assert [node["environment"] for node in made["nodes"]] == [0] * site.nodes
    assert "msgspec" in made["environments"][0]["packages"]
    assert "[rank 3] hello" in program.output
    assert "hello" in site.cli("logs", "run", "--rank", "3").output
    assert not NOISE.search(program.output), program.output
    assert site.ending() == FINISHED
    assert not site.leftovers()


def test_ddp_averages_the_ranks_gradients(site):
    site.launch("""
        from runward.train.torch import TorchTrainer, prepare_model

        def loop():
            import torch

            model = prepare_model(torch.nn.Linear(1, 1, bias=False))
            model(torch.tensor([[1.0 + rank()]])).sum().backward()
            return all_gather([torch.distributed.get_backend(), model.module.weight.grad.item()])

        note("ranks", json.dumps(trainer(loop, kind=TorchTrainer).fit().return_value))
        """).wait(0)
    assert site.notes("ranks") == [[["gloo", 1.5], ["gloo", 1.5]]]
    assert not site.leftovers()


def test_finished_comes_after_the_validations_and_after_every_process(site):
    program = site.launch("""
        def loop():
            subprocess.run("sleep 600 & echo $! >>pids", shell=True, start_new_session=True)
            note("pids", os.getpid())
            save(1, validation=True)
            save(2, validation=True)

        def validate(checkpoint):
            pass_gate("go")
            return {"accuracy": 1 / (sum(shards(checkpoint)) - 2)}

        trainer(loop, validate=validate).fit()
        """)
    site.at_gate("go")
    assert site.until(detail="workers done, 2 validations pending")["status"] == "RUNNING"
    assert site.checkpoints() == [(1, "PENDING_VALIDATION"), (2, "PENDING_VALIDATION")]

    site.open_gate("go")
    export = site.until("FINISHED")
    assert not site.reservations()
    assert not site.alive(site.notes("pids") + site.notes("at-go"))
    assert site.checkpoints() == [(1, "VALIDATION_FAILED"), (2, "VALIDATED")]
    assert export["checkpoints"][1]["metrics"]["accuracy"] == 0.5
    assert "ZeroDivisionError" in export["validation_failures"][0]["message"]
    program.wait(0)
    assert not site.leftovers()


def test_a_bug_on_all_ranks_is_told_once_and_not_retried(site):
    program = site.launch("""
        def loop():
            barrier()
            raise ValueError("bad batch")

        try:
            trainer(loop).fit()
        except train.TrainingFailedError as error:
            note("blamed", sorted(error.worker_failures))
        """).wait(0)
    for told in (program.output, site.cli("why", "run").output):
        assert told.count("Traceback") == told.count('raise ValueError("bad batch")') == 1, told
        assert re.findall(r'File ".*/(.*)", line \d+, in (.*)', told) == [("main.py", "loop")]
        assert "Not retried" in told
        assert not NOISE.search(told), told
    assert site.notes("blamed") == [[0, 1]]
    assert len(site.export()["attempts"]) == 1
    site.cli("wait", "run", expect=1)
    assert not site.leftovers()


def test_a_killed_rank_restarts_the_group_from_the_last_checkpoint(site):
    program = site.launch("trainer(three_steps).fit()")
    first = site.at_gate("go", 2)
    site.signal(site.worker_pids()[1], "KILL")
    site.at_gate("go", 4)
    assert not site.alive(first)

    site.open_gate("go")
    output = program.wait(0).output
    assert output.count("SIGKILL") == 1, output
    assert not NOISE.search(output), output
    assert site.failures() == [("WORKER_LOST", [1], "restart")]
    export = site.export()
    assert export["attempts"][1]["checkpoint"] == export["checkpoints"][0]["name"]
    assert site.notes("steps-0") == site.notes("steps-1") == [1, 2, 3]
    assert not site.leftovers()


def test_warned_workers_save_and_the_restart_spends_no_failure(site):
    program = site.launch("""
        def loop():
            if step := saved_step():
                return step
            pass_gate("go")
            while not (warning := train.get_preemption_info()):
                time.sleep(0.05)
            save(7, signal=warning.signal, ranks=warning.preempted_ranks)
            sys.exit(1)

        result = trainer(loop, failure_config=train.FailureConfig(max_failures=0)).fit()
        note("resumed-from", result.return_value)
        """)
    site.at_gate("go", 2)
    site.signal(site.worker_pids()[1], "USR1")
    site.open_gate("go")
    program.wait(0)
    (checkpoint,) = site.export()["checkpoints"]
    assert checkpoint["metrics"] == {"step": 7, "signal": "SIGUSR1", "ranks": [1]}
    assert [(name, decision) for name, _, decision in site.failures()] == [("PREEMPTED", "restart")]
    assert site.notes("resumed-from") == [7]
    assert not site.leftovers()


def test_resuming_after_the_controller_was_killed_loses_and_repeats_nothing(site):
    controller = site.launch("trainer(three_steps).fit()")
    site.at_gate("go", 2)
    workers = site.worker_pids()
    controller.process.kill()
    controller.wait()

    if site.outlives_controller:  # Its job takes over.
        site.open_gate("go")
        site.cli("wait", "run")
        eventually(lambda: not site.leftovers(), "that job to leave")
    else:
        assert "UNATTENDED" in site.cli("wait", "run", expect=3).output
        eventually(lambda: not site.alive(workers) and not site.leftovers(), "the workers to end")
        site.open_gate("go")
        site.cli("resume", "run")

    assert site.ending() == FINISHED
    assert site.notes("steps-0") == site.notes("steps-1") == [1, 2, 3]
    assert site.checkpoints() == [(step, "COMMITTED") for step in (1, 2, 3)]
    assert len(site.export()["attempts"]) == (1 if site.outlives_controller else 2)
    assert not site.leftovers()


def test_abort_ends_the_workers_and_a_validation_in_flight(site):
    program = site.launch("""
        def loop():
            save(1, validation=True)
            pass_gate("never")

        trainer(loop, validate=lambda checkpoint: pass_gate("never")).fit()
        """)
    pids = site.at_gate("never", 3)
    site.cli("abort", "run")
    assert site.ending() == ("ABORTED", "ABORTED")
    assert not site.reservations()
    assert not site.alive(pids)
    assert site.checkpoints() == [(1, "PENDING_VALIDATION")]
    assert "TrainingFailedError" in program.wait(1).output
    assert not site.leftovers()


def test_a_torchrun_script_runs_unchanged(site):
    site.write(
        "train.py",
        """
        import os, socket, sys, time

        names = "RANK WORLD_SIZE GROUP_RANK LOCAL_RANK LOCAL_WORLD_SIZE"
        print("given", *(os.environ[name] for name in names.split()), *sys.argv[1:])
        master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        if os.environ["RANK"] == "0":
            print("heard", socket.create_server(master).accept()[0].makefile().read())
        else:
            while (peer := socket.socket()).connect_ex(master):
                time.sleep(0.05)
            peer.sendall(b"rank 1")
            peer.close()
        """,
    )
    per_node = 2 // site.nodes
    shape = ("--nnodes", str(site.nodes), "--nproc-per-node", str(per_node))
    program = site.cli("run", "--on", site.backend, "--name", "run", *shape, "train.py", "--lr=1")
    for rank in (0, 1):
        node, local_rank = divmod(rank, per_node)
        given = f"[rank {rank}] given {rank} 2 {node} {local_rank} {per_node} --lr=1"
        assert given in program.output
    assert "[rank 0] heard rank 1" in program.output
    assert not NOISE.search(program.output), program.output
    assert site.ending() == FINISHED
    assert not site.leftovers()


def test_a_sweep_stops_trials_early_and_survives_one_that_fails(site):
    program = site.launch("""
        def trial(config):
            for step in range(1, 6):
                tune.report({"step": step, "score": step * 12 / config["divisor"]})
                note(f"steps-{config['divisor']}", step)

        results = tune.Tuner(
            trial,
            param_space={"divisor": tune.grid_search([1, 0, 2, 12])},
            tune_config=tune.TuneConfig(metric="score", mode="max"),
            run_config=tune.RunConfig("run", backend=backend(), stop={"score": 18}),
        ).fit()
        note("outcome", [results.get_best_result().config["divisor"], results.num_errors])
        """).wait(0)
    trials = site.export()["trials"]
    assert [trial["status"] for trial in trials] == ["FINISHED", "ERRORED", "FINISHED", "FINISHED"]
    # The report that stops a trial never returns.
    assert [len(site.notes(f"steps-{divisor}")) for divisor in (1, 2, 12)] == [1, 2, 5]
    assert site.notes("outcome") == [[1, 1]]
    assert program.output.count("Traceback") == 1, program.output
    assert not NOISE.search(program.output), program.output
    assert site.ending() == FINISHED
    assert not site.leftovers()
