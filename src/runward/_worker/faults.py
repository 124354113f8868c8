"""The fault of an exception in the user's code, as the user's own files have it."""

import linecache
import traceback
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from runward._model.errors import RunwardError
from runward._model.faults import Fault
from runward._store.code.frozen import imports
from runward._store.code.source import as_written
from runward._worker.session import Session


def quote_snapshot(error: BaseException) -> None:
    """Make a traceback quote the snapshot, as the files may be edited or not on this node."""
    for file in {frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)}:
        with suppress(RunwardError, OSError):
            if file not in linecache.cache and (text := imports.frozen_text(file)):
                imports.quote(file, text)


def in_own_files(fault: Fault, session: Session) -> Fault:
    """Replace the snapshot's paths, which differ by node and make one bug look like several."""
    own = partial(as_written, origin=session.launch.spec.origin, folder=session.folder)
    return replace(
        fault,
        message=own(fault.message) if isinstance(fault.message, str) else fault.message,
        frames=tuple(replace(frame, file=own(frame.file)) for frame in fault.frames),
        traceback=own(fault.traceback),
        full_traceback=own(fault.full_traceback),
    )
