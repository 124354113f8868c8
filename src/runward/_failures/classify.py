"""What kind of failure an exception, or the way a process ended, amounts to."""

import errno
import re
import signal
from collections.abc import Iterator

from runward._failures import stacks
from runward._model.errors import StorageError, StorageOutageError
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind

# torch raises most of these as a bare RuntimeError, so only the words tell them apart.
_TRANSPORT = re.compile(
    r"Connection closed by peer"
    r"|gloo.*(Connection (reset|refused|closed)|Broken pipe|Socket (unexpectedly )?closed"
    r"|(Read|Write) error|Timed out|timeout|connectFullMesh failed)"
    r"|nccl(Remote|System)Error"
    r"|NCCL.*(remote process exited|unhandled system error|communicator was aborted|time(d )?out"
    r"|Connection (reset|refused|closed))"
    r"|Watchdog caught collective operation timeout",
    re.IGNORECASE | re.DOTALL,
)
_TRANSPORT_TYPES = {"DistNetworkError", "DistStoreError"}
_DEVICE_LOST = re.compile(
    r"uncorrectable (ECC|NVLink) error|ECC_?Uncorrectable|fallen off the bus|GPU is lost"
    r"|CUDA.*device[ _-]?(is |was |has been )?lost",
    re.IGNORECASE,
)
_STORAGE_FULL = re.compile(
    r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing file"
)
_OUT_OF_MEMORY = re.compile(r"(CUDA|HIP|MPS).*out of memory|DefaultCPUAllocator.*memory")


def classify(error: BaseException) -> tuple[Kind, Exit]:
    """Frameworks wrap errors, and `finally` blocks raise new ones, so the whole chain counts."""
    for link in _chain(error):
        first = link.args[0] if link.args and isinstance(link, RuntimeError) else ""
        text = first[:4000] if isinstance(first, str) else ""
        code = link.errno if isinstance(link, OSError) else None
        if isinstance(link, StorageError):
            kind = Kind.OUTAGE if isinstance(link, StorageOutageError) else Kind.USER
            return kind, Exit.STORAGE_UNUSABLE
        if isinstance(link, MemoryError) or _OUT_OF_MEMORY.search(text):
            return Kind.USER, Exit.OUT_OF_MEMORY
        if code in (errno.ENOSPC, errno.EDQUOT) or _STORAGE_FULL.search(text):
            return Kind.USER, Exit.STORAGE_FULL
        if code in (errno.ESTALE, errno.EIO) or _DEVICE_LOST.search(text):
            return Kind.LOST, Exit.WORKER_LOST
        if type(link).__name__ in _TRANSPORT_TYPES or _TRANSPORT.search(text):
            return Kind.TRANSPORT, Exit.WORKER_LOST
    return Kind.USER, Exit.EXCEPTION


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def death(returncode: int, output: str, dump: str, *, out_of_memory: bool) -> Fault:
    """The fault of a process that ended with no exception. `dump` is what faulthandler wrote."""
    if returncode >= 0:
        message = f"exited with code {returncode}" + " before returning" * (returncode == 0)
        if _TRANSPORT.search(output):  # A program that we only run prints its own traceback.
            kind, exit_ = Kind.TRANSPORT, Exit.WORKER_LOST
        else:
            kind, exit_ = Kind.USER, Exit.NONZERO_EXIT
        return Fault(kind, exit_, message, exit_code=returncode, output=output)
    name = signal_name(-returncode)
    if out_of_memory:
        message = "was killed by the kernel for running out of memory"
        return Fault(Kind.USER, Exit.OUT_OF_MEMORY, message, signal=name, output=output)
    frames = stacks.parse(dump, crashed=True)
    own = stacks.without_ours(frames) or frames
    return Fault(
        Kind.LOST,
        Exit.WORKER_LOST,
        f"was killed by {name}" + " (a segmentation fault)" * (name == "SIGSEGV"),
        frames=own,
        traceback=stacks.show(own) if own else "",
        full_traceback=dump.strip(),
        signal=name,
        output=output,
    )


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
