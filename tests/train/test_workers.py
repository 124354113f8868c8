import functools
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

from runward import runs, train
from runward.backends import Local
from runward.train.collective import all_gather, barrier, broadcast_from_rank_zero
from tests.train.kit import contents, die, fit, rank, saved

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def test_a_script_needs_no_main_guard_and_runs_once(lab):
    program = lab.python("""
        from runward import train

        print("top of the script")
        def make(offset):
            return lambda config: train.report({"sum": config["base"] + offset})

        result = train.DataParallelTrainer(
            make(2), train_loop_config={"base": 40}, scaling_config=train.ScalingConfig(2)
        ).fit()
        print("got", result.metrics)
    """)
    assert program.output.count("top of the script") == 1
    assert "got {'sum': 42}" in program.output
    assert lab.processes() == []


def test_a_bare_run_imports_no_heavy_library(lab):
    program = lab.python("""
        import sys
        from runward import train

        def heavy():
            return sorted({"numpy", "ray", "rich", "pandas", "to" + "rch"} & {*sys.modules})

        print("here", heavy())
        train.DataParallelTrainer(lambda: print("there", "rich" in sys.modules)).fit()
        print("after", heavy())
    """)
    assert {"here []", "[rank 0] there False", "after []"} <= {*program.output.splitlines()}


def test_workers_find_the_scripts_modules_and_classes(lab):
    lab.write("FACTOR = 7", "beside.py")
    program = lab.python("""
        import pickle
        from runward import train

        class Model:
            size = 6

        def loop():
            import beside
            return pickle.loads(pickle.dumps(Model())).size * beside.FACTOR

        print("got", train.DataParallelTrainer(loop).fit().return_value)
    """)
    assert "got 42" in program.output


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_children_that_are_not_forked_get_the_scripts_code_without_running_it(lab, method):
    program = lab.python(f"""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        from runward import train

        print("top of the script")
        OFFSET = 2

        def add(number):
            return number + OFFSET

        def loop():
            with ProcessPoolExecutor(1, multiprocessing.get_context("{method}")) as pool:
                return pool.submit(add, 40).result()

        trainer = train.DataParallelTrainer(loop, run_config=train.RunConfig(name="run"))
        print("got", trainer.fit().return_value)
    """)
    assert program.output.count("top of the script") == 1
    assert "got 42" in program.output
    assert "[rank 0]" not in program.output


def test_each_of_more_workers_than_cores_is_a_process_that_knows_its_rank():
    size = min(os.cpu_count() + 1, 12)

    def loop():
        context = train.get_context()
        ranks = [context.get_world_rank(), context.get_local_rank(), int(os.environ["RANK"])]
        sizes = [context.get_world_size(), context.get_local_world_size()]
        return all_gather([os.getpid(), ranks, sizes, context.get_experiment_name()])

    seen = fit(loop, size).return_value
    assert len({pid for pid, *_ in seen} | {os.getpid()}) == size + 1
    assert [rest for _, *rest in seen] == [[[r] * 3, [size] * 2, "run"] for r in range(size)]


def test_partials_and_callable_objects_are_training_functions():
    class Loop:
        def __call__(self, config):
            return config

    assert fit(Loop(), config={"a": 1}).return_value == {"a": 1}
    bound = functools.partial(lambda x, config: [x, config], 5)
    assert fit(bound, name="other").return_value == [5, {}]


def test_collectives_carry_any_object():
    def loop():
        barrier()
        double = broadcast_from_rank_zero((lambda x: 2 * x) if rank() == 0 else None)
        large = all_gather(bytes([rank()]) * 3_000_000)
        return all_gather([double(rank()), [(part[0], len(part)) for part in large]])

    parts = [[r, 3_000_000] for r in range(3)]
    assert fit(loop, 3).return_value == [[0, parts], [2, parts], [4, parts]]


def test_ranks_draw_different_random_numbers():
    def loop():
        import numpy as np

        return all_gather([random.random(), np.random.rand()])

    first, second = fit(loop, 2).return_value
    assert len({*first, *second}) == 4


def test_an_array_in_the_config_is_each_workers_own_to_change():
    import numpy as np

    def loop(config):
        config["data"] += rank() + 1
        barrier()
        return all_gather(config["data"].sum())

    assert fit(loop, 2, config={"data": np.zeros(100_000)}).return_value == [100_000, 200_000]


@linux_only
@pytest.mark.parametrize(("workers", "cpus"), [(1, None), (2, None), (2, 2)])
def test_threads_are_a_share_of_the_cores(workers, cpus):
    cores = len(os.sched_getaffinity(0))
    result = fit(
        lambda: os.environ["OMP_NUM_THREADS"], workers, resources_per_worker=cpus and {"CPU": cpus}
    )
    assert int(result.return_value) == min(cores, cpus or max(1, cores // workers))


@linux_only
def test_workers_stay_within_the_callers_affinity(lab):
    core = max(os.sched_getaffinity(0))
    program = lab.python(f"""
        import os
        from tests.train.kit import fit

        os.sched_setaffinity(0, [{core}])
        fit(lambda: print(os.sched_getaffinity(0), os.environ["OMP_NUM_THREADS"]))
    """)
    assert f"[rank 0] {{{core}}} 1\n" in program.output


def test_the_users_own_thread_count_is_kept(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert fit(lambda: os.environ["OMP_NUM_THREADS"], 2).return_value == "5"


@pytest.mark.parametrize(
    ("workers", "each", "visible", "gpus"),
    [
        (2, 1, "5,2", [["5"], ["2"]]),
        (3, 0.5, "5,2", [["5"], ["5"], ["2"]]),
        (1, 2, "5,2", [["5", "2"]]),
    ],
)
def test_gpus_come_from_cuda_visible_devices(lab, monkeypatch, workers, each, visible, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2,7")
    result = fit(
        lambda: all_gather(os.environ["CUDA_VISIBLE_DEVICES"]),
        workers,
        use_gpu=True,
        resources_per_worker={"GPU": each},
    )
    assert result.return_value == [visible] * workers
    assert [worker["gpus"] for worker in lab.export("run")["attempts"][0]["workers"]] == gpus


@pytest.mark.parametrize(("visible", "has"), [("0,1", "2"), ("", "none"), ("-1", "none")])
def test_more_gpus_than_exist_is_refused_at_once(lab, monkeypatch, visible, has):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(ValueError, match=f"needs 3 GPUs, but this machine has {has}"):
        fit(lambda: None, 3, use_gpu=True)
    assert runs.find() == lab.processes() == []


def test_a_workers_child_knows_its_rank_but_cannot_report():
    def loop():
        import multiprocessing

        def child():
            try:
                train.report({})
            except RuntimeError as error:
                send.send([rank(), str(error)])

        receive, send = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        return all_gather(receive.recv() if receive.poll() else None)

    seen = fit(loop, 2).return_value
    assert [answer[0] for answer in seen] == [0, 1]
    assert "report() works only in a worker itself" in seen[0][1]


def test_output_goes_to_each_ranks_log_and_to_the_console_with_its_rank(capsys):
    def loop():
        print(f"out {rank()}")
        print(f"err {rank()}", file=sys.stderr)
        os.system(f"echo child {rank()}")
        os.write(1, b"10%\r20%\rno newline \xff")

    logs = Path(fit(loop, 2).path, "logs")
    out, err = (text.splitlines() for text in capsys.readouterr())
    for r in range(2):
        own = [line for line in out if line.startswith(f"[rank {r}] ")]
        assert own == [f"[rank {r}] {text}" for text in (f"out {r}", f"child {r}", "no newline �")]
        assert f"[rank {r}] err {r}" in err
        log = (logs / f"rank-{r}.log").read_bytes().replace(b"err %d" % r, b"")
        assert log.split() == (b"out %d child %d 10%% 20%% no newline \xff" % (r, r)).split()


def test_a_file_left_open_is_flushed():
    def loop():
        sys.left_open = open("notes.txt", "w")  # noqa: SIM115
        sys.left_open.write("kept")

    fit(loop)
    assert Path("notes.txt").read_text() == "kept"


def test_spawned_workers_start_with_nothing_imported_and_restart():
    def loop():
        is_fresh = "nump" + "y" not in sys.modules
        import numpy as np

        if train.get_checkpoint() is None:
            train.report({}, saved(**{f"rank{rank()}": np.int8(1)}), validation=True)
            die()
        return all_gather(is_fresh)

    result = fit(
        loop, 2, validate=lambda c: {"n": len(contents(c))}, backend=Local(start_method="spawn")
    )
    assert result.return_value == [True, True]
    assert result.best_checkpoints == [(result.checkpoint, {"n": 2})]


def test_fit_puts_signal_handlers_back():
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
    before = [signal.getsignal(number) for number in numbers]
    fit(lambda: None)
    assert [signal.getsignal(number) for number in numbers] == before


def test_fit_works_off_the_main_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(fit(lambda: 1)))
    thread.start()
    thread.join()
    assert [result.return_value for result in results] == [1]


def test_worker_functions_say_where_they_work():
    for call in (train.get_context, train.get_checkpoint, barrier, lambda: train.report({})):
        with pytest.raises(RuntimeError, match="works only in a worker"):
            call()


def test_a_child_that_is_terminated_as_it_starts_dies_and_warns_nobody(lab):
    def loop():
        context, codes = multiprocessing.get_context("fork"), set()
        for _ in range(40):
            child = context.Process(target=time.sleep, args=[5])
            child.start()
            child.terminate()
            child.join()
            codes.add(child.exitcode)
        return list(codes), train.get_preemption_info() is None

    assert fit(loop).return_value == [[-signal.SIGTERM], True]


def test_workers_have_the_callers_arguments(lab, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--lr", "5"])

    assert fit(lambda: sys.argv).return_value == ["train.py", "--lr", "5"]
