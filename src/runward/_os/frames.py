"""Why the interpreter is closing a generator."""

import dis
import inspect
from types import FrameType

_LEAVING = ("POP_TOP", "POP_ITER", "END_FOR")
"""These drop a loop's iterator, at `break` or `return`. Unlike `FOR_ITER`, they never raise."""


def is_left_on_purpose(generator: FrameType) -> bool:
    """For a generator that has got `GeneratorExit`, which comes for an exception in the loop too.

    That exception can't be seen from here. But the loop's frame still points at what it last did.
    """
    frame = generator.f_back
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR and not _is_leaving(frame):
        frame = frame.f_back  # A wrapper, such as tqdm's, is being closed as well.
    return frame is not None and _is_leaving(frame)


def _is_leaving(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in _LEAVING
