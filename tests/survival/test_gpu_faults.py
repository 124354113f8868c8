"""GPUs' faults, in the words of CUDA, NCCL and torch, and the GPUs that a job is given."""

import os
import sys

import pytest
from survival.kit import export, fit

from runward._failures.classify import death, fault_for
from runward._model.exit_codes import Exit
from runward._model.faults import Kind
from runward._os import hardware

ADVICE = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
BACKTRACE = "".join(f"frame #{n}: c10::Error::Error() + 0x57 (in libc10.so)\n" for n in range(30))


def watchdog_abort(error):
    said = f"[PG ID 0 Rank 1] Process group watchdog thread terminated with exception: {error}\n"
    ending = "terminate called after throwing an instance of 'c10::DistBackendError'\n"
    logged = f"[rank1]:[E101 ProcessGroupNCCL.cpp:1515] {said}{BACKTRACE}"
    return f"{logged}{ending}  what():  {said}{BACKTRACE}"


@pytest.mark.parametrize(
    ("text", "is_hardware"),
    [
        ("CUDA error: unknown error", True),
        ("CUDA unknown error - this may be due to an incorrectly set up environment", True),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", True),
        ("CUDA error: all CUDA-capable devices are busy or unavailable", True),
        ("Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized", True),
        ("CUDA error: uncorrectable NVLink error detected during the execution", True),
        ("CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error", True),
        ("CUDA error: uncorrectable ECC error encountered", True),
        ("CUDA error: unspecified launch failure", False),
    ],
)
def test_a_gpu_s_fault_is_a_loss_however_the_process_ends(text, is_hardware):
    raised = fault_for(RuntimeError(text + ADVICE), text)
    printed = death(1, f"RuntimeError: {text}{ADVICE}", "", out_of_memory=False)
    aborted = death(-6, "", "", out_of_memory=False, recent=watchdog_abort(text + ADVICE))
    for fault in (raised, printed, aborted):
        assert (fault.kind, fault.is_hardware) == (Kind.LOST, is_hardware)
    assert text in aborted.message


def test_a_program_that_prints_that_it_is_out_of_memory_is_told_so():
    said = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
    assert death(1, said, "", out_of_memory=False).exit is Exit.OUT_OF_MEMORY


ABORTS = """
    def loop():
        barrier()
        if rank() in {ranks}:
            print({words!r}, file=sys.stderr, flush=True)
            os.abort()
        first_time("failed") and wait_for("never")

    try:
        trainer(loop, workers=3, max_failures={budget}).fit()
    except train.TrainingFailedError:
        pass
    """


def test_a_device_side_assert_that_the_watchdog_aborts_for_is_told_and_not_retried(lab):
    words = watchdog_abort("CUDA error: device-side assert triggered")
    output = fit(lab, ABORTS.format(ranks=[1], words=words, budget=3))
    [attempt] = export()["attempts"]
    assert (attempt["failure"]["ranks"], attempt["failure"]["decision"]) == ([1], "not_retried")
    assert "CUDA error: device-side assert triggered" in output


def test_when_the_watchdog_times_out_the_rank_that_never_came_is_blamed(lab):
    words = watchdog_abort(
        "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)"
    )
    output = fit(lab, ABORTS.format(ranks=[0, 1], words=words, budget=0))
    failure = export()["attempts"][0]["failure"]
    assert (failure["name"], failure["ranks"]) == ("WORKER_HUNG", [2])
    assert "rank 2 did not join the collective" in output


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        ({"SGE_HGR_gpu": "2 3"}, ["2", "3"]),
        ({"SGE_HGR_GPU": "gpu1 gpu3"}, ["1", "3"]),
        ({"ROCR_VISIBLE_DEVICES": "4,6"}, ["0", "1"]),
        ({"ROCR_VISIBLE_DEVICES": "4,6", "HIP_VISIBLE_DEVICES": "1"}, ["1"]),
        ({"SGE_HGR_gpu": "2 3", "CUDA_VISIBLE_DEVICES": "0"}, ["0"]),
    ],
)
def test_a_job_uses_only_the_gpus_that_its_scheduler_names(monkeypatch, variables, gpus):
    monkeypatch.setattr(os, "environ", variables)
    assert hardware.gpus() == gpus


def test_a_script_that_asks_for_no_gpu_still_sees_only_the_job_s(lab, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    script = lab.write("import os; print('sees', os.environ['CUDA_VISIBLE_DEVICES'])")
    assert "sees 2,3" in lab.cli("run", script, SGE_HGR_gpu="gpu2 gpu3").output


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, workers are never forked")
@pytest.mark.parametrize("device", ["nvidia-uvm", "harmless"])
def test_workers_are_not_forked_from_an_import_that_has_started_cuda(lab, device):
    site = lab.path / "site-packages"
    site.mkdir()
    (site / "numpy.py").write_text(
        f"import os\nIMPORTED_BY, DEVICE = os.getpid(), open('{lab.path}/{device}', 'w')"
    )
    script = lab.write("import os, numpy; print(numpy.IMPORTED_BY == os.getpid())")
    output = lab.cli("run", script, PYTHONPATH=str(site)).output
    assert str(device == "nvidia-uvm") in output


def test_a_worker_that_returns_destroys_its_process_group(lab):
    fit(
        lab,
        """
        from runward.train.torch import TorchTrainer

        def loop():
            import torch.distributed as dist

            destroy, own = dist.destroy_process_group, rank()
            dist.destroy_process_group = lambda: (destroy(), mark(f"destroyed-{own}"))

        trainer(loop, kind=TorchTrainer).fit()
        """,
    )
    assert sorted(path.name for path in lab.path.glob("destroyed-*")) == [
        "destroyed-0",
        "destroyed-1",
    ]
