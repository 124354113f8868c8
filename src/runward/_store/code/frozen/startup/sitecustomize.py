"""Any Python that a worker starts finds this on its PYTHONPATH, and so is served the snapshot."""

import os
import sys


def _start():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # The one that this has hidden.
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        if sys.version_info >= (3, 11):  # noqa: UP036 - the child may be any Python.
            _serve(os.path.normpath(os.path.join(here, *[os.pardir] * 5)))


def _serve(package_parent):  # type: (str) -> None
    sys.path.append(package_parent)
    try:
        from runward._store.code.frozen.children import start_child
    except ImportError:  # This Python has another version of runward.
        return
    finally:
        sys.path.pop()
    start_child()


_start()
