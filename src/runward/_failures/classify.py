"""What kind of failure an exception, or the way a process ended, amounts to."""

import errno
import re
import signal
from collections.abc import Iterator

from msgspec.structs import replace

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
_TIMEOUT = re.compile(r"collective operation timeout|gloo.*Timed out waiting", re.I | re.DOTALL)
_HARDWARE = re.compile(
    r"uncorrectable (ECC|NVLink) error|ECC_?Uncorrectable|fallen off the bus|GPU is lost"
    r"|CUDA.*device[ _-]?(is |was |has been )?lost|cudaErrorUnknown|NvlinkUncorrectable"
    r"|(CUDA|HIP) (error: )?unknown error|Cuda failure( 999)? 'unknown error'"
    r"|devices?(\(s\))? (is/are|is|are) busy or unavailable|system not yet initialized"
    r"|peer GPU memory over nvlink",
    re.IGNORECASE,
)
_MAY_BE_HARDWARE = re.compile(r"unspecified launch failure")
_KERNEL_BUG = re.compile(
    r"device-side assert triggered|illegal (memory access|instruction) was enc"
)
_LAST_WORDS = re.compile(r"^ *what\(\): |watchdog thread terminated|Watchdog caught", re.MULTILINE)
"""What a C++ exception, and NCCL's watchdog, print before they abort the process."""
_STORAGE_FULL = re.compile(
    r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing file"
)
_OUT_OF_MEMORY = re.compile(r"(CUDA|HIP|MPS).*out of memory|DefaultCPUAllocator.*memory")


def fault_for(error: BaseException, message: str) -> Fault:
    """Frameworks wrap errors, and `finally` blocks raise new ones, so the whole chain counts."""
    for link in _chain(error):
        first = link.args[0] if link.args and isinstance(link, RuntimeError) else ""
        code = link.errno if isinstance(link, OSError) else None
        if isinstance(link, StorageError):
            kind = Kind.OUTAGE if isinstance(link, StorageOutageError) else Kind.USER
            return Fault(kind, Exit.STORAGE_UNUSABLE, message)
        if isinstance(link, MemoryError):
            return Fault(Kind.USER, Exit.OUT_OF_MEMORY, message)
        if code in (errno.ENOSPC, errno.EDQUOT):
            return Fault(Kind.USER, Exit.STORAGE_FULL, message)
        if code in (errno.ESTALE, errno.EIO):
            return Fault(Kind.LOST, Exit.WORKER_LOST, message)
        if known := _by_words(first[:4000] if isinstance(first, str) else "", message):
            return known
        if type(link).__name__ in _TRANSPORT_TYPES:
            return Fault(Kind.TRANSPORT, Exit.WORKER_LOST, message)
    return Fault(Kind.USER, Exit.EXCEPTION, message)


def _by_words(text: str, message: str) -> Fault | None:
    """NCCL wraps a GPU's own errors in its words, so those are looked for first."""
    if _OUT_OF_MEMORY.search(text):
        return Fault(Kind.USER, Exit.OUT_OF_MEMORY, message)
    if _STORAGE_FULL.search(text):
        return Fault(Kind.USER, Exit.STORAGE_FULL, message)
    if _KERNEL_BUG.search(text):
        return Fault(Kind.USER, Exit.EXCEPTION, message)
    if (is_hardware := bool(_HARDWARE.search(text))) or _MAY_BE_HARDWARE.search(text):
        return Fault(Kind.LOST, Exit.WORKER_LOST, message, is_hardware=is_hardware)
    if _TRANSPORT.search(text):
        is_timeout = bool(_TIMEOUT.search(text))
        return Fault(Kind.TRANSPORT, Exit.WORKER_LOST, message, is_timeout=is_timeout)
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def death(
    returncode: int, output: str, dump: str, *, out_of_memory: bool, recent: str = ""
) -> Fault:
    """The fault of a process that ended with no exception. `dump` is what faulthandler wrote.

    `output` is its last lines, and `recent` reaches back over a C++ backtrace.
    """
    if returncode >= 0:
        message = f"exited with code {returncode}" + " before returning" * (returncode == 0)
        # A program that we only run prints its own traceback. A shell exits 134 for its abort.
        known = _by_words(output, message) or (returncode == 134 and _abort(recent, message))
        if not known or known.exit is Exit.EXCEPTION:
            known = Fault(Kind.USER, Exit.NONZERO_EXIT, message)
        return replace(known, exit_code=returncode, output=output)
    name = signal_name(-returncode)
    if out_of_memory:
        message = "was killed by the kernel for running out of memory"
        return Fault(Kind.USER, Exit.OUT_OF_MEMORY, message, signal=name, output=output)
    frames = stacks.parse(dump, crashed=True)
    own = stacks.without_ours(frames) or frames
    message = f"was killed by {name}" + " (a segmentation fault)" * (name == "SIGSEGV")
    known = _abort(recent, message) if name == "SIGABRT" else None
    return replace(
        known or Fault(Kind.LOST, Exit.WORKER_LOST, message),
        frames=own,
        traceback=stacks.show(own) if own else "",
        full_traceback=dump.strip(),
        signal=name,
        output=output,
    )


def _abort(recent: str, message: str) -> Fault | None:
    """Find the cause in the lines with which a library announced its abort."""
    if not (found := list(_LAST_WORDS.finditer(recent))):
        return None
    lines = recent[recent.rfind("\n", 0, found[-1].start()) + 1 :].splitlines()[:4]
    said = re.sub(r".*(what\(\):|with exception:|\]) +", "", lines[0])
    return _by_words("\n".join(lines), f"{message} after this error: {said}")


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
