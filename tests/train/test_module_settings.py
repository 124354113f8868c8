"""What a program sets in its modules reaches the workers of trainers and sweeps."""

import re
import sys

SETTINGS = """
    import dataclasses, os
    from pathlib import Path

    LR = 1.0
    DATA = Path("data")
    DEPTH = int(os.environ.get("DEPTH", 1))
    ACTIVATION = None
    PID = os.getpid()
    TABLE = dict.fromkeys("ab", 0)
    is_set_up = False

    @dataclasses.dataclass
    class Config:
        width: int

    config = Config(1)

    def set_up():
        global is_set_up
        if not is_set_up:
            is_set_up, os.environ["SET_UP_BY"] = True, str(os.getpid())

    def seen():
        set_up()
        assert PID == os.getpid() == int(os.environ["SET_UP_BY"])
        return f"{LR} {DATA} {DEPTH} {ACTIVATION(-2)} {TABLE['b']} {config.width}"
"""


def test_trainers_validations_and_trials_see_what_the_program_has_set(lab):
    lab.write(SETTINGS, "settings.py")
    lab.write("from settings import LR", "early.py")
    lab.write("from settings import LR", "late.py")
    lab.write("MOMENTUM = 0", "lazy.py")
    lab.write(
        "import os; assert 'RANK' not in os.environ; STYLE = 'plain'; log = None", "plotting.py"
    )
    lab.python("""
        import logging, os, sys, early, lazy, plotting, settings
        from pathlib import Path
        from runward import train, tune

        def seen(*_):
            import lazy
            return {"seen": f"{settings.seen()} {early.LR} {late.LR} {lazy.MOMENTUM}"}

        def loop(config):
            assert not logging.root.handlers
            os.mkdir("saved")
            train.report(seen(), checkpoint=train.Checkpoint("saved"), validation=True)

        def configure():
            settings.LR, settings.DATA, lazy.MOMENTUM = 0.1, Path("other"), 0.9

        logging.basicConfig()
        configure()
        import late
        settings.set_up()
        settings.DEPTH, settings.ACTIVATION = 3, abs
        settings.TABLE["b"], settings.config.width = 4, 5
        plotting.STYLE, plotting.log = "dark", open("log", "w")
        if "--debug" in sys.argv:
            settings.PID = 0

        expected = "0.1 other 3 2 4 5 1.0 0.1 0.9"
        validation = train.ValidationConfig(lambda _: {"validated": seen()["seen"]})
        metrics = train.DataParallelTrainer(loop, validation_config=validation).fit().metrics
        assert metrics["seen"] == metrics["validated"] == expected, metrics
        (trial,) = tune.Tuner(seen).fit()
        assert trial.metrics["seen"] == expected, trial.metrics
    """)


def test_a_process_that_a_worker_spawns_sees_the_settings_too(lab):
    module = """
        import multiprocessing

        LR = 1.0

        def rate():
            return LR

        def loop():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.apply(rate) == 0.1
    """
    lab.write(module, "settings.py")
    lab.python("""
        import settings
        from runward import train

        settings.LR = 0.1
        train.DataParallelTrainer(settings.loop).fit()
    """)


def test_another_setting_from_the_command_line_is_another_experiment(lab):
    lab.write("LR = 1.0\ndef loop(): return LR", "settings.py")
    driver = """
        import sys, settings
        from runward import train

        settings.LR = float(sys.argv[1])
        train.DataParallelTrainer(settings.loop, run_config=train.RunConfig("run")).fit()
    """
    lab.write(driver, "driver.py")
    lab.start(sys.executable, "driver.py", "0.1").wait(0)
    refused = lab.start(sys.executable, "driver.py", "0.2").wait(1)
    assert "LR was 0.1 and is now 0.2" in refused.output


def test_what_belongs_to_a_process_is_left_to_each(lab):
    module = """
        import argparse, dataclasses, os, threading

        def arguments():
            return argparse.Namespace(pid=os.getpid())

        @dataclasses.dataclass
        class Single:
            def __post_init__(self):
                assert "single" not in globals()

        RANK = int(os.environ.get("RANK", 0))
        parsed = arguments()
        local = threading.local()
        single = Single()
        _opened = {}

        def opener():
            if "file" not in _opened:
                _opened["file"] = local.pid = os.getpid()
            return _opened["file"]

        def loop():
            assert (RANK, parsed.pid) == (int(os.environ["RANK"]), os.getpid())
            assert not vars(local) and opener() == os.getpid()
    """
    lab.write(module, "process.py")
    lab.write("RANK = None", "settings.py")
    lab.python("""
        import process, settings
        from runward import train

        settings.RANK = 0
        process.opener()
        train.DataParallelTrainer(process.loop, scaling_config=train.ScalingConfig(2)).fit()
    """)


def test_a_config_tree_and_what_a_later_import_derives_are_as_in_the_program(lab):
    module = """
        class Tree(dict):
            __setattr__ = dict.__setitem__

            def __getattr__(self, name):
                if name not in self:
                    raise AttributeError(name)
                return self[name]

        N = 2
        config = Tree(train=Tree(lr=1))
    """
    lab.write(module, "settings.py")
    model = """
        import os, settings
        from settings import config

        HALF = settings.N // 2
        PID = os.getpid()
        PLACE = f"{PID}/{settings.N}"

        def loop():
            assert (HALF, config.train.lr) == (5, 3)
            assert PLACE.startswith(f"{os.getpid()}/")
    """
    lab.write(model, "model.py")
    lab.python("""
        import settings
        from runward import train

        settings.N = 10
        settings.config.train.lr = 3
        import model
        train.DataParallelTrainer(model.loop).fit()
    """)


def test_secrets_reach_the_workers_and_not_the_disk(lab):
    module = """
        API_KEY = URL = client = None
        PAD_TOKEN = "<pad>"
        DATABASE = {"port": 1}

        class Client:
            def __init__(self, header):
                self.header = header

        def loop():
            found = [API_KEY, URL, client.header, DATABASE["password"]]
            assert all("battery" + str(at) in each for at, each in enumerate(found))
            assert (PAD_TOKEN, DATABASE["port"]) == ("<padding>", 2)
    """
    lab.write(module, "settings.py")
    program = """
        import os, settings
        from runward import train

        word = "correct-battery"
        settings.API_KEY, settings.URL = f"{word}0", f"postgresql://ada:{word}1@localhost/db"
        settings.client = settings.Client("Bearer " + os.environ["HUB_TOKEN"])
        settings.DATABASE.update(port=2, password=f"{word}3")
        settings.PAD_TOKEN = "<padding>"
        train.DataParallelTrainer(settings.loop).fit()
    """
    lab.python(program, HUB_TOKEN="correct-battery" + str(2))
    stored = b"".join(path.read_bytes() for path in lab.storage.rglob("*") if path.is_file())
    assert b"<padding>" in stored
    assert not re.search(rb"battery\d", stored)


def test_a_value_from_before_an_edit_of_the_module_is_no_setting(lab):
    lab.write("LR = 1\nDEPTH = 1\nclass Model:\n    width = 1", "settings.py")
    source = """
        import pathlib, settings
        from runward import train

        def choose():
            settings.DEPTH = 5

        choose()
        file = pathlib.Path("settings.py")
        file.write_text(file.read_text().replace("1", "22"))
        seen = lambda: [settings.LR, settings.DEPTH, settings.Model.width]
        assert train.DataParallelTrainer(seen).fit().return_value == [22, 5, 22]
        """
    lab.python(source, PYTHONDONTWRITEBYTECODE="")
