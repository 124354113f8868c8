import re
import sys
import textwrap

import pytest

from runward import runs
from support import PATIENCE_S, is_alive
from tests.train.kit import pass_gate


class Notebook:
    def __init__(self, manager, client):
        self.manager, self._client = manager, client

    def send(self, source):
        return self._client.execute(textwrap.dedent(source))

    def output_of(self, request):
        """All that the cell shows, with its error."""
        shown = ""
        while True:
            message = self._client.get_iopub_msg(timeout=PATIENCE_S)
            content = message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            shown += content.get("text", "") + "\n".join(content.get("traceback", []))
            if content.get("execution_state") == "idle":
                return re.sub(r"\x1b\[[\d;]*m", "", shown)

    def run(self, source):
        return self.output_of(self.send(source))


@pytest.fixture
def notebook(lab, monkeypatch):
    from jupyter_client import KernelManager

    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(lab.path / "jupyter"))
    manager = KernelManager(ip="127.0.0.1")
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(PATIENCE_S)
    notebook = Notebook(manager, client)
    notebook.run("import os, time; from runward import train; from tests.train.kit import *")
    yield notebook
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_cells_train_and_their_source_shows_in_tracebacks(notebook):
    notebook.run("""
        def ratio(divisor):
            return 84 // divisor  # Only this cell has this comment.
    """)
    shown = notebook.run("""
        result = fit(lambda: print("ratio", ratio(2)) or train.report({"x": ratio(2)}), 2)
        print(result.metrics)
    """)
    for text in ("[rank 1] ratio 42", "run FINISHED", "{'x': 42}"):
        assert text in shown

    shown = notebook.run("fit(lambda: ratio(0), name='broken')")
    assert shown.count("Only this cell has this comment.") == 1
    assert "TrainingFailedError: broken ERRORED: rank 0 raised ZeroDivisionError" in shown


def test_interrupting_the_kernel_aborts_the_run_and_spares_the_kernel(notebook):
    request = notebook.send("fit(lambda: (open_gate('running', os.getpid()), time.sleep(600)))")
    worker = int(pass_gate("running"))
    notebook.manager.interrupt_kernel()
    shown = notebook.output_of(request)
    assert "run ABORTED" in shown
    assert "KeyboardInterrupt" in shown
    assert runs.get("run").status == "ABORTED"
    assert not is_alive(worker)
    assert "answer 42" in notebook.run("print('answer', fit(lambda: 42).return_value)")
