"""Why the interpreter is closing a generator."""

import dis
import inspect
from enum import Enum, auto
from types import FrameType


class Closing(Enum):
    """What the loop over a generator was doing."""

    BREAK = auto()
    """Or `return`."""
    NEXT = auto()
    """It asked for an item, as when an `islice` ends. But an inner loop may have raised there."""
    OTHER = auto()


_BY_INSTRUCTION = {
    **dict.fromkeys(("POP_TOP", "POP_ITER"), Closing.BREAK),
    **dict.fromkeys(("FOR_ITER", "END_FOR"), Closing.NEXT),
}


def why_closed(generator: FrameType) -> Closing:
    """For a generator that has got `GeneratorExit`, which comes for an exception in the loop too.

    That exception can't be seen from here. But the loop's frame still points at what it last did.
    """
    frame = generator.f_back
    while frame:
        closing = _BY_INSTRUCTION.get(dis.opname[frame.f_code.co_code[frame.f_lasti]])
        if closing or not frame.f_code.co_flags & inspect.CO_GENERATOR:
            return closing or Closing.OTHER
        frame = frame.f_back  # A wrapper, such as tqdm's, is being closed as well.
    return Closing.OTHER
