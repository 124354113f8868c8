"""What only Ray has: nodes that come and go, placement groups, and no shared filesystem."""

import re
import sys

from backends.kit import OnRay
from backends.test_contract import FINISHED, NOISE
from support import eventually


def unshared(site):
    """Move the user to a folder that Ray's nodes can't see."""
    project = (site.path / "project.py").read_text()
    site.path = site.sandbox.unshared_folder()
    site.storage = site.path / "runs"
    site.write("project.py", project)
    return site


def hosts(site):
    return [[worker["host"] for worker in each["workers"]] for each in site.export()["attempts"]]


def test_a_lost_node_restarts_the_group_once_there_is_room_again(on_ray, ray_cluster):
    site = on_ray
    program = site.launch("trainer(three_steps).fit()")
    site.at_gate("go", 2)
    with ray_cluster.node_down("n2"):
        waiting = "2 processes with 1 CPU each, 1 to a node: the cluster has 1 node that large"
        site.until("SCHEDULING", waiting)
        site.open_gate("go")
    output = program.wait(0).output
    assert output.count("the Ray node n2 was lost") == output.count(waiting) == 1, output
    assert not NOISE.search(output), output
    assert site.failures() == [("NODE_FAILURE", [], "restart")]
    assert list(map(sorted, hosts(site))) == [["n1", "n2"]] * 2
    assert site.notes("steps-0") == [1, 2, 3]
    assert not site.leftovers()


def test_gpus_that_are_not_there_are_waited_for_and_a_pause_gives_the_request_up(
    on_ray, ray_cluster
):
    site = on_ray
    program = site.launch("""
        def loop():
            return all_gather(os.environ["CUDA_VISIBLE_DEVICES"])

        for name, workers, gpus in [("run", 1, 5), ("halves", 2, 0.5)]:
            scaling = train.ScalingConfig(workers, True, {"GPU": gpus})
            config = train.RunConfig(name, backend="ray")
            gpu_trainer = train.DataParallelTrainer(loop, scaling_config=scaling, run_config=config)
            note("visible", json.dumps(gpu_trainer.fit().return_value))
        """)
    site.until("SCHEDULING", "1 process with 1 CPU and 5 GPUs: the cluster has 4 GPUs")
    site.cli("pause", "run")
    site.until("PAUSED")
    eventually(lambda: not site.reservations(), "the request to be given up")
    site.cli("resume", "run")
    ray_cluster.add_node("large", {"CPU": 1, "GPU": 5})
    program.wait(0)
    (whole,), halves = site.notes("visible")
    assert sorted(whole.split(",")) == list("01234")
    assert halves in (["0", "0"], ["1", "1"])
    assert hosts(site) == [["large"]]


def test_a_url_stands_in_for_a_shared_filesystem(on_ray, ray_cluster, s3_in):
    server, gates = s3_in(ray_cluster), on_ray.path
    site = unshared(on_ray)
    site.env |= server.env | {"URL": server.folder()}
    site.write("lazy.py", "def fail():\n    raise ValueError('bad batch')\n")
    program = site.launch(f"""
        import ray

        ray.init(runtime_env={{"env_vars": {{"OMP_NUM_THREADS": "3"}}}}, logging_level="error")

        def loop():
            import lazy

            print("threads", os.environ["OMP_NUM_THREADS"])
            note("{gates}/scratch", json.dumps(lazy.__file__.partition("/run/code/")[0]))
            if not saved_step():
                save(1)
                if rank() == 0:
                    note("{gates}/agent", subprocess.getoutput(f"ps -o ppid= {{os.getppid()}}"))
                signal.pause()
            save(2, validation=True)
            lazy.fail()

        def validate(checkpoint):
            return {{"sum": sum(shards(checkpoint))}}

        try:
            trainer(loop).fit()
        except train.TrainingFailedError as error:
            note("refusal", error)
        try:
            trainer(loop, validate=validate, storage_path=os.environ["URL"]).fit()
        except train.TrainingFailedError:
            pass
        """)
    agent = gates / "agent"
    eventually(lambda: (agent.exists() and agent.read_text()) or program.process.poll() is not None)
    site.signal(int(agent.read_text()), "KILL")
    output = program.wait(0).output

    assert re.search(r"n\d doesn't see the run's folder.*or a URL", site.lines("refusal")[0])
    assert len(re.findall(r"the agent on n\d was killed by SIGKILL", output)) == 1, output
    assert output.count("Traceback") == 1, output
    plain = re.sub(r"\n +~*\^+", "", output)  # Python 3.13 underlines the call.
    assert f'in loop\n    lazy.fail()\n  File "{site.path}/lazy.py", line 2, in fail' in plain
    assert not NOISE.search(output), output
    assert site.checkpoints() == [(1, "COMMITTED"), (2, "VALIDATED")]
    assert site.export()["checkpoints"][1]["metrics"] == {"step": 2, "sum": 4}
    [environment] = site.export()["provenance"][-1]["environments"]
    assert environment["variables"]["OMP_NUM_THREADS"] == "3"
    assert re.search(r"and [1-9][\d.]* \w*B at s3://", site.cli("show", "run").output)
    for rank in (0, 1):
        assert len(site.lines(f"runs/run/metrics/rank-{rank}.jsonl")) == 2
        assert site.lines(f"runs/run/logs/rank-{rank}.log").count("threads 3") == 2
    scratch = (gates / "scratch").read_text().split()
    assert len(set(scratch)) == 4
    assert site.shell(f"ls -d {' '.join(scratch)} 2>/dev/null; true") == ""
    assert not site.leftovers()


def test_a_sweep_spreads_over_placement_groups_and_gives_them_back(on_ray):
    site = on_ray
    program = site.launch("""
        def trial(config):
            pass_gate("go")

        tune.Tuner(
            tune.with_resources(trial, {"cpu": 4}),
            tune_config=tune.TuneConfig(num_samples=3),
            run_config=tune.RunConfig("run", backend="ray"),
        ).fit()
        pass_gate("exit")
        """)
    site.at_gate("go", 2)
    site.until("RUNNING", "the cluster's 8 CPUs are in use")
    site.open_gate("go")
    eventually(lambda: site.lines("at-exit"), "fit() to return")
    assert not site.reservations()
    assert [trial["status"] for trial in site.export()["trials"]] == ["FINISHED"] * 3
    site.open_gate("exit")
    assert not NOISE.search(program.wait(0).output), program.output


def test_with_no_cluster_a_detached_run_starts_its_own(lab, sandbox):
    site = OnRay(lab, sandbox)
    site.launch("""
        config = train.RunConfig("run", backend="ray")
        train.DataParallelTrainer(lambda: save(1), run_config=config).start()
        """).wait(0)
    site.until("FINISHED")
    assert site.ending() == FINISHED
    eventually(lambda: not re.search("ray|gcs", site.shell("ps -A -o comm=")), "Ray to end")
    log = "\n".join(site.lines("runs/run/controller.log"))
    assert not NOISE.search(log), log


def test_an_address_where_ray_does_not_answer_can_be_aborted(lab, sandbox):
    site = OnRay(lab, sandbox)
    site.write("train.py")
    # Without a token, Ray would give up before it tried the address.
    site.env |= {"RAY_ADDRESS": "127.0.0.1:9000", "RAY_AUTH_MODE": "disabled"}
    program = site.start_cli("run", "--on=ray", "--name=run", "train.py")
    site.until("SCHEDULING", "can't reach Ray: there is no answer at 127.0.0.1:9000")
    mute = """
        import signal, socket

        server = socket.create_server(("127.0.0.1", 9000))
        knock, call = server.accept(), server.accept()
        print("Ray has called", flush=True)
        signal.pause()
        """
    site.start(sys.executable, site.write("mute.py", mute)).wait_for("Ray has called")
    site.cli("abort", "run")
    assert not NOISE.search(program.wait(130).output), program.output


def test_start_uses_the_cluster_and_the_variables_that_the_program_gave_ray(on_ray):
    site = on_ray
    site.launch("""
        import ray

        ray.init(runtime_env={"env_vars": {"DATASET": "7"}}, logging_level="error")
        os.environ["RAY_ADDRESS"] = "127.0.0.1:1"
        trainer(lambda: note("dataset", os.environ["DATASET"])).start()
        """).wait(0)
    site.cli("wait", "run")
    assert site.notes("dataset") == [7, 7]
