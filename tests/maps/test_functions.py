"""Maps of functions on this machine."""

import math
import os
import signal
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cloudpickle
import numpy
import pytest

from runward import runs
from runward._model.errors import RunwardError, UsageError
from runward._store.tasks import items as stored_items
from runward._values.identity import identity
from runward.jobs import Map, MapFailedError, TaskError
from support import eventually

pytestmark = pytest.mark.usefixtures("lab")


def square(item):
    with open("calls", "a") as file:
        print(item, file=file)
    if Path(f"bad-{item}").exists():
        raise ValueError(f"no good: {item}")
    return item * item


def take_calls():
    calls = Path("calls").read_text().split() if Path("calls").exists() else []
    Path("calls").unlink(missing_ok=True)
    return sorted(map(int, calls))


def failed(*arguments, **keywords):
    with pytest.raises(MapFailedError) as raised:
        Map(*arguments, name="map", **keywords).run()
    return raised.value


def test_values_come_in_the_items_order_and_a_later_process_reads_them(lab):
    values = Map(lambda item: {item: [item]}, range(500), name="map").run()
    assert list(values) == [{item: [item]} for item in range(500)]
    assert (values[-1], values[1:3], values.item(7)) == ({499: [499]}, [{1: [1]}, {2: [2]}], 7)
    read = lab.python("from runward import runs; print(runs.get('map').values()[42])")
    assert read.output == "{42: [42]}\n"


def test_no_items_give_no_values():
    assert list(Map(square, [], name="map").run()) == []


def test_a_second_run_does_only_new_items_in_whatever_order():
    Map(square, [1, 2, 3], name="map").run()
    take_calls()
    assert list(Map(square, [3, 4, 1, 4], name="map").run()) == [9, 16, 1, 16]
    assert take_calls() == [4, 4]
    assert list(Map(square, [2, 1], name="map").run()) == [4, 1]
    assert take_calls() == []


def test_items_that_only_look_alike_are_different_tasks():
    items = [1, 1.0, True, "1", b"1", (1,), [1], {1}, Path("1")]
    assert list(Map(type, items, name="map").run()) == list(map(type, items))


def test_an_item_is_the_same_in_every_process(lab):
    source = """
        from runward.jobs import Map

        def count(item):
            print("called")
            return len(item)

        print(list(Map(count, [set("abcdefgh"), {"a": frozenset("xyz")}], name="map").run()))
    """
    lab.python(source, PYTHONHASHSEED="1")
    assert "[8, 1]" in lab.python(source, PYTHONHASHSEED="2").output
    assert lab.cli("logs", "map").output.count("called") == 2


def test_another_function_under_the_name_is_refused():
    Map(square, [2], name="map").run()
    with pytest.raises(UsageError, match="fresh"):
        Map(str, [2], name="map").run()
    assert list(Map(str, [2], name="map", fresh=True).run()) == ["2"]


def test_failures_are_told_once_with_their_items_and_resume_retries_only_them(lab, capsys):
    for item in (3, 30):
        Path(f"bad-{item}").touch()
    values = failed(square, range(50)).values
    assert capsys.readouterr().err.count("Traceback") == 1
    assert (list(values.errors), values[4]) == ([3, 30], 16)
    with pytest.raises(TaskError, match="no good: 30"):
        values[30]
    export = lab.export("map")
    assert (export["status"], export["tasks"]["done"]) == ("ERRORED", 48)
    assert [sorted(group["items"]) for group in export["tasks"]["failures"]] == [["3", "30"]]

    take_calls()
    for item in (3, 30):
        Path(f"bad-{item}").unlink()
    lab.cli("resume", "map")
    assert take_calls() == [3, 30]
    assert list(runs.get("map").values()) == [item * item for item in range(50)]


def test_a_task_that_kills_or_hangs_its_worker_fails_alone():
    def risky(item):
        if item == 100:
            os.kill(os.getpid(), signal.SIGKILL)
        if item == 200:
            time.sleep(1000)
        if item == 300:
            sys.exit(3)
        return (lambda: (yield))() if item == 400 else item

    values = failed(risky, range(1000), timeout=3).values
    assert list(values.errors) == [100, 200, 300, 400]
    assert all(values[item] == item for item in range(1000) if item not in values.errors)
    for item, said in {100: "SIGKILL", 200: "time", 300: "3", 400: "pickle"}.items():
        assert said in str(values.errors[item])


def test_it_stops_once_the_first_twenty_have_failed_alike():
    error = failed(lambda item: item.missing, range(100_000))
    assert "AttributeError" in str(error)
    assert 20 <= len(error.values.errors) < 1000


def test_a_slow_task_strands_no_others_and_values_can_be_read_as_they_come():
    def waits_at_500(item):
        while item == 500 and not Path("go").exists():
            time.sleep(0.01)
        return -item

    seen = []
    run = Map(waits_at_500, range(2000), name="map", cpus=0.5, max_workers=2).start()
    for item, value in run.values().as_completed():
        seen.append((item, value))
        if len(seen) == 1999:
            Path("go").touch()
    assert seen[-1] == (500, -500)
    assert sorted(seen) == [(item, -item) for item in range(2000)]


def test_after_a_kill_of_everything_only_unrecorded_tasks_run_again(lab):
    source = """
        import os, time
        from runward.jobs import Map

        def task(item):
            while item >= 30 and not os.path.exists("go"):
                time.sleep(0.01)
            with open("calls", "a") as file:
                print(item, file=file)
            return item

        assert list(Map(task, range(60), name="map", max_workers=1).run()) == list(range(60))
    """
    driver = lab.start_python(source)
    eventually(lambda: Path("calls").exists() and lab.export("map")["tasks"]["done"] == 30)
    driver.process.kill()
    eventually(lambda: not lab.processes())
    Path("go").touch()
    lab.python(source)
    assert take_calls() == list(range(60))


def test_each_task_sees_only_its_own_gpu(monkeypatch):
    def sees(item):
        Path(f"at-{item}").touch()
        while len(list(Path().glob("at-*"))) < 2:
            time.sleep(0.01)
        return os.environ["CUDA_VISIBLE_DEVICES"]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    assert sorted(Map(sees, range(2), gpus=1, cpus=0.5).run()) == ["4", "5"]


@pytest.mark.parametrize(
    ("function", "items", "said"),
    [
        (square, "abc", "must be a list"),
        (lambda a, b: 0, [1], "one item"),
        ("gzip {}", [1], "or a list"),
        (square, [(x for x in ())], "pickle"),
        (square, range(11), "10"),
    ],
)
def test_what_cannot_work_is_refused_at_once(function, items, said, monkeypatch):
    monkeypatch.setattr(stored_items, "MAX_ITEMS", 10)
    with pytest.raises(UsageError, match=said):
        Map(function, items)


def scaling(factor):
    return lambda x: x * factor


@dataclass
class Holder:
    held: object


def test_items_that_differ_deep_inside_are_different_tasks():
    pairs = [
        (Holder(scaling(2)), Holder(scaling(3))),
        (partial(map, scaling(2)), partial(map, scaling(3))),
        (lambda x: x in (1, 2), lambda x: x in (1, 3)),
        (Holder(1), Holder(1.0)),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (numpy.arange(3), numpy.arange(3.0)),
        ([1].count, [2].count),
    ]
    for one, other in pairs:
        assert identity(one) == identity(cloudpickle.loads(cloudpickle.dumps(one)))
        assert identity(one) != identity(other)


def test_a_second_run_gives_instances_of_its_own_classes(lab):
    source = """
        import dataclasses, enum
        from runward.jobs import Map

        class Grade(enum.Enum):
            GOOD = 1

        @dataclasses.dataclass
        class Found:
            item: int
            grade: Grade

        values = Map(lambda item: Found(item, Grade.GOOD), range(2), name="map").run()
        assert list(values) == [Found(item, Grade.GOOD) for item in range(2)]
    """
    lab.python(source)
    lab.python(source)
    assert runs.get("map").values()[1].grade.name == "GOOD"


def test_tasks_see_what_the_program_has_set_in_its_modules(lab):
    module = """
        import dataclasses, logging, os

        PID = os.getpid()
        THRESHOLD = 1 / 2
        ready = False
        reader = None

        class Limits:
            most = 1

        def set_up():
            global ready, reader
            if not ready:
                ready, reader = True, str.upper
        TABLE = {}

        @dataclasses.dataclass
        class Config:
            depth: int = 1

        config = Config()

        def seen(item):
            logging.info("at %s", item)
            os.chdir("..")
            set_up()
            assert (reader("a"), Limits.most) == ("A", 2)
            return THRESHOLD, TABLE, config.depth, PID == os.getpid(), os.getcwd()
    """
    lab.write(module, "settings.py")
    lab.python("""
        import logging, os, settings
        from runward.jobs import Map

        logging.basicConfig(level=logging.INFO)
        settings.set_up()
        settings.Limits.most = 2
        settings.THRESHOLD, settings.config.depth, settings.TABLE["k"] = 0.1, 2, [7]
        values = Map(settings.seen, range(3), name="map", max_workers=1).run()
        assert list(values) == [(0.1, {"k": [7]}, 2, True, os.path.dirname(os.getcwd()))] * 3
    """)
    assert "at 2" in lab.cli("logs", "map").output


def test_workers_never_repeat_each_other_s_random_draws(lab):
    lab.write("import numpy, random; numpy.random.seed(0); random.seed(0)", "seeded.py")
    lab.python("""
        import os, random, time, numpy, seeded
        from runward.jobs import Map, MapFailedError

        unseeded, shared = numpy.random.default_rng(), numpy.random.default_rng(0)

        def draws(item):
            open(f"at-{item}", "w").close()
            while not os.path.exists(f"at-{1 - item}"):
                time.sleep(0.01)
            return seeded.random.random(), numpy.random.random(), unseeded.random()

        first, second = Map(draws, range(2), cpus=0.5).run()
        assert not {*first} & {*second}
        for draw in lambda: shared.random(), lambda: shared.spawn(1)[0].random():
            try:
                Map(lambda item: item and draw(), range(2)).run()
            except MapFailedError as error:
                assert "default_rng(item)" in str(error.values.errors[1]) and error.values[0] == 0
            else:
                assert False
        reused = random.Random()
        values = Map(lambda item: reused.seed(item) or reused.random(), range(3)).run()
        assert list(values) == [random.Random(item).random() for item in range(3)]
    """)


def test_other_captured_data_under_the_name_is_refused():
    def total(data):
        return Map(lambda item: float(data.sum()), [0], name="map").run()[0]

    assert total(numpy.arange(3)) == total(numpy.arange(3)) == 3
    with pytest.raises(UsageError, match="data has changed"):
        total(numpy.arange(4))


def test_values_follow_the_map_and_notice_when_it_is_started_anew():
    Path("bad-1").touch()
    values = failed(square, range(3)).values
    Path("bad-1").unlink()
    Map(square, range(3), name="map").run()
    assert (values.errors, sorted(values.as_completed())) == ({}, [(0, 0), (1, 1), (2, 4)])
    values = runs.get("map").values()
    Map(square, [5], name="map", fresh=True).run()
    with pytest.raises(RunwardError, match="started anew"):
        values[0]


def test_it_stops_once_the_first_twenty_new_items_have_failed_alike():
    Map(math.sqrt, [1], name="map").run()
    assert 20 <= len(failed(math.sqrt, [1, *range(-100_000, 0)]).values.errors) < 1000


def test_a_worker_is_called_a_worker(lab, capsys):
    def kills_its_worker_once(item):
        if not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getppid(), signal.SIGKILL)
            signal.pause()

    class Unloadable:
        __call__ = str

        def __reduce__(self):
            return int, ("no number",)

    Map(kills_its_worker_once, [1], name="map").run()
    with pytest.raises(MapFailedError):
        Map(Unloadable(), [1], name="broken").run()
    told = capsys.readouterr().err + lab.cli("why", "broken", expect=None).output
    assert "worker_00000: the worker was killed by SIGKILL" in told
    assert "the worker raised" in told
    assert "rank 0" not in told
    export = runs.get("map/worker_00000").export()
    assert (export["kind"], export["map"], "sweep" in export) == ("worker", "map", False)
    assert export["attempts"][0]["failure"]["message"] == "the worker was killed by SIGKILL"
