import signal
import threading
from pathlib import Path

from runward import runs, train
from runward._controller.callbacks import delivery
from support import eventually
from tests.callbacks.kit import Recorder
from tests.train.kit import fit, open_gate, pass_gate


def three_reports():
    for step in range(3):
        train.report({"step": step})


def couriers():
    return [thread for thread in threading.enumerate() if "runward-callback" in thread.name]


class Clumsy(Recorder):
    def after_report(self, run_context, metrics, checkpoint):
        super().after_report(run_context, metrics, checkpoint)
        raise SystemExit(f"no network for {metrics.pop()} at {'x' * run_context.report}")


class Stuck(Recorder):
    def __init__(self):
        super().__init__()
        self.freed = threading.Event()

    def after_report(self, run_context, metrics, checkpoint):
        super().after_report(run_context, metrics, checkpoint)
        self.freed.wait()


def test_an_error_is_told_once_in_the_users_frames_and_harms_nobody(capsys):
    clumsy, other = Clumsy(), Recorder()
    assert fit(three_reports, callbacks=[clumsy, other]).status == "FINISHED"
    assert clumsy.story == other.story
    assert [metrics for _, metrics, _ in other.of("report")] == [[{"step": n}] for n in range(3)]
    told = capsys.readouterr().err
    assert told.count("the callback Clumsy raised:") == told.count("SystemExit: no network") == 1
    assert [line for line in told.splitlines() if "File " in line and __file__ not in line] == []


def test_without_printed_errors_the_trace_is_in_a_file(capsys, monkeypatch):
    monkeypatch.setenv("RUNWARD_PRINT_ERRORS", "0")
    errors = Path(fit(three_reports, callbacks=[Clumsy()]).path, "error.txt")
    told = capsys.readouterr().err
    assert str(errors) in told
    assert "Traceback" not in told
    assert "in after_report" in errors.read_text()


def test_a_callback_that_stalls_holds_up_nobody_and_then_hears_everything():
    class Rescuer(Recorder):
        def after_status_change(self, run_context, status, detail):
            super().after_status_change(run_context, status, detail)
            if status == runs.get("run").status == "FINISHED":
                stuck.freed.set()

    stuck, rescuer = Stuck(), Rescuer()
    fit(three_reports, callbacks=[stuck, rescuer])
    assert stuck.story == rescuer.story
    assert len(stuck.of("report")) == 3


def until_stuck():
    three_reports()
    pass_gate("stuck")


class Announced(Stuck):
    def after_report(self, run_context, metrics, checkpoint):
        open_gate("stuck")
        super().after_report(run_context, metrics, checkpoint)


def test_fit_gives_up_on_a_callback_that_never_returns(monkeypatch, capsys):
    monkeypatch.setattr(delivery, "QUIET_S", 0.0)
    monkeypatch.setattr(delivery, "STALL_S", 0.0)
    stuck = Announced()
    assert fit(until_stuck, callbacks=[stuck]).status == "FINISHED"
    assert "the callback Announced is still busy" in capsys.readouterr().err
    stuck.freed.set()
    eventually(lambda: not couriers())
    assert stuck.story[-1] == "report 1.1"


def test_ctrl_c_ends_the_wait_for_a_callback_and_keeps_the_result(lab, monkeypatch, capsys):
    monkeypatch.setattr(delivery, "QUIET_S", 0.0)
    stuck, log = Announced(), lab.storage / "run" / "controller.log"

    def interrupt():
        eventually(lambda: log.exists() and "until Ctrl-C" in log.read_text())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert fit(until_stuck, callbacks=[stuck]).metrics == {"step": 2}
    finally:
        signal.signal(signal.SIGINT, previous)
        stuck.freed.set()
    told = capsys.readouterr().err
    assert "the callback Announced is still busy" in told
    eventually(lambda: not couriers())


def test_a_slow_callback_is_waited_for_until_it_has_heard_every_report(lab, monkeypatch):
    monkeypatch.setattr(delivery, "QUIET_S", 0.0)
    slow, log = Announced(), lab.storage / "run" / "controller.log"

    def free_it():
        eventually(lambda: log.exists() and "is behind" in log.read_text())
        slow.freed.set()

    threading.Thread(target=free_it).start()
    fit(until_stuck, callbacks=[slow])
    assert slow.story[-4:] == ["report 1.1", "report 1.2", "report 1.3", "FINISHED"]
