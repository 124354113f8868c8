import pytest
from msgspec.structs import replace

from runward._model.faults import Failure, Frame
from runward._present.reasons import headline
from tests.core.kit import BUG, EXITED, KILLED

CUDA_OOM = (
    "CUDA out of memory. Tried to allocate {} MiB. GPU 0 has a total capacity of 79.15 GiB of "
    "which {} MiB is free. Including non-PyTorch memory, this process has 79.14 GiB memory in "
    "use. Of the allocated memory 77.02 GiB is allocated by PyTorch, and 1.61 GiB is reserved by "
    "PyTorch but unallocated. If reserved but unallocated memory is large try setting it lower."
)


def saying(message):
    return replace(BUG, message=message)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("expected 3, got 512", "expected -1, got 7"),
        ("loss is 1.5e-08", "loss is nan"),
        ("no file '/data/a/x.npy'", "no file 's3://bucket/y.npy'"),
        ("<Model at 0x7f3a>", "<Model at 0xdeadbeef>"),
        ("bad blob 3fa9c1d2e4", "bad blob abcdef01ab"),
        ("timeout at 10.0.0.1:29500", "timeout at 192.168.1.20:80"),
        ("failed\nin one way", "failed\nin another"),
        pytest.param(CUDA_OOM.format(20.0, 3.25), CUDA_OOM.format(2048.0, 611.5), id="long"),
    ],
)
def test_faults_that_differ_only_in_numbers_paths_or_addresses_are_alike(one, other):
    assert saying(one).signature == saying(other).signature


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (saying("no key 'lr'"), saying("no key 'momentum'")),
        (BUG, replace(BUG, exception="KeyError")),
        (EXITED, replace(EXITED, exit_code=2)),
        (KILLED, replace(KILLED, signal="SIGSEGV")),
        tuple(replace(BUG, frames=(Frame("train.py", line, "step"),)) for line in (10, 20)),
    ],
)
def test_faults_of_another_type_wording_or_place_are_not(one, other):
    assert one.signature != other.signature


@pytest.mark.parametrize(
    ("faults", "line"),
    [
        ([saying("")], "raised ValueError"),
        ([replace(KILLED, ranks=(1, 3))], "ranks 1, 3 were killed by SIGKILL"),
        ([replace(KILLED, ranks=(1,)), replace(BUG, ranks=(0,))], "rank 1 was killed by SIGKILL"),
        (
            [replace(saying(f"bad row {rank}"), ranks=(rank,)) for rank in (2, 0, 1)],
            "ranks 0-2 raised ValueError: bad row 2",
        ),
    ],
)
def test_a_headline_names_the_cause_and_the_ranks_that_failed_alike(faults, line):
    assert headline(Failure(tuple(faults))) == line
