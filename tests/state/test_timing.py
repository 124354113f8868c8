"""Stragglers and the ledger of real runs."""

import importlib
import os

import pytest

from runward import runs
from support import eventually
from tests.state.runs import export, fit


def timed(config):
    return importlib.import_module("tests.state.timed").loop(config)


@pytest.mark.parametrize(
    ("cause", "micro_batches"), [("compute", None), ("data", None), ("compute", 3)]
)
def test_a_slow_rank_is_named_within_50_steps_with_its_cause(cause, micro_batches):
    [slow] = fit(timed, steps=50, slow=cause, micro_batches=micro_batches).return_value
    assert (slow["rank"], slow["host"], slow["cause"]) == (1, os.uname().nodename, cause)
    assert export()["straggler"] is None
    assert export()["warnings"][0].startswith("rank 1 is 1.")


@pytest.mark.parametrize("is_plain", [False, True])
def test_uneven_shares_of_the_micro_batches_accuse_nobody(is_plain):
    result = fit(timed, 2, steps=50, micro_batches=3, item_s=0.015, is_plain=is_plain)
    assert result.return_value == [None]


def test_the_ledger_adds_up_to_the_runs_time(lab):
    fit(timed, 2, steps=30, item_s=0.05, faults=[[1, 15, "end"]])
    exported = export()
    seconds, whole_s = exported["ledger"]["seconds"], exported["attempts"][-1]["ended_at"]
    assert sum(seconds.values()) == pytest.approx(whole_s - exported["created_at"], rel=0.01)
    assert min(seconds[part] for part in ("starting", "restarting", "saving")) > 0
    assert min(seconds["waiting_for_data"], seconds["training"]) > 1.0
    status = lab.cli("status", "run").output
    assert "waiting for data" in status
    assert status.endswith(f"goodput {exported['ledger']['goodput']:.1%}\n")


def test_the_use_of_a_runs_own_gpus_is_in_its_ledger(lab, monkeypatch):
    listing = "printf '0, GPU-a, 5, 10, 100\\n1, GPU-b, 80, 50, 100\\n2, GPU-c, [N/A], 1, 1\\n'"
    lab.write(f"#!/bin/sh\n{listing}", "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{lab.path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")
    lab.write("import time; time.sleep(60)", "train.py")
    lab.cli("run", "--name", "run", "--tasks", "2", "--gpus", "2", "--detach", "train.py")
    eventually(lambda: export()["ledger"]["gpu_utilization"])
    runs.get("run").abort()
    ledger = export()["ledger"]
    assert (ledger["gpu_utilization"], ledger["gpu_memory"]) == pytest.approx((0.8, 0.5))
    assert ledger["gpu_hours"]["training"] == pytest.approx(
        2 * ledger["seconds"]["training"] / 3600
    )
    assert (
        "the GPUs were 80% busy, with up to 50% of their memory" in lab.cli("status", "run").output
    )
