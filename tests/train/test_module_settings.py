"""What a program sets in its modules reaches the workers of trainers and sweeps."""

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
