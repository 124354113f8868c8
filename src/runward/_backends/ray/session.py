"""Joining a Ray cluster, and keeping Ray's own words off the console."""

import json
import logging
import os
import queue
import socket
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

CONNECT_WAIT_S = 10.0
_SESSION_VARIABLE = "_RUNWARD_RAY_SESSION"
_joining = threading.Lock()
_is_ours = False


def for_new_controller() -> dict[str, str]:
    """Variables that have a controller in another process join Ray as this program has."""
    ray: Any = sys.modules.get("ray")
    if ray is None or _is_ours or not ray.is_initialized():
        return {}
    context, node = ray.get_runtime_context(), ray._private.worker._global_node
    given = {"runtime_env": dict(context.runtime_env)}
    if node and node.is_head():  # That cluster ends with this program, and so do its uploads.
        given = {"runtime_env": {"env_vars": context.runtime_env.get("env_vars", {})}}
    elif node:  # Ray Client has none, and doesn't tell its address.
        given["address"] = context.gcs_address
    return {_SESSION_VARIABLE: json.dumps(given)}


def join(address: str | None) -> Any:
    """Returns the `ray` module. A session that we begin lasts as long as this process."""
    global _is_ours
    with _joining:
        import ray

        if not ray.is_initialized():
            options = {"address": address} | json.loads(os.environ.get(_SESSION_VARIABLE, "{}"))
            _knock(options["address"] or os.environ.get("RAY_ADDRESS", ""))
            outcome: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
            threading.Thread(target=_keep, args=(ray, options, outcome), daemon=True).start()
            if error := outcome.get():
                raise error
            _is_ours = True
        return ray


def _knock(address: str) -> None:
    """Ray would try for minutes, and print all the while."""
    if ":" in address:
        parts = urlsplit(address if "://" in address else f"//{address}")
        try:
            socket.create_connection((parts.hostname, parts.port or 10001), CONNECT_WAIT_S).close()
        except OSError as error:
            why = error.strerror or error
            raise ConnectionError(f"there is no answer at {address} ({why})") from None


def _keep(
    ray: Any, options: dict[str, Any], outcome: "queue.SimpleQueue[BaseException | None]"
) -> None:
    """The processes of a local cluster die with the thread that started them."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"ray\b")
            options |= _local(options["address"])
            ray.init(logging_level=logging.CRITICAL, log_to_driver=False, **options)
    except BaseException as error:
        outcome.put(error)
    else:
        outcome.put(None)
        threading.Event().wait()


def _local(address: str | None) -> dict[str, Any]:
    return {} if address or os.environ.get("RAY_ADDRESS") else {"include_dashboard": False}


@contextmanager
def hushed() -> Iterator[None]:
    """Ray prints of every lost node and actor, and has no public way to stop that.

    This is the switch that its debugger uses. In a session of the user's own it is put back.
    """
    from ray._private import worker

    before, worker._worker_logs_enabled = getattr(worker, "_worker_logs_enabled", True), False
    try:
        yield
    finally:
        worker._worker_logs_enabled = before and not _is_ours
