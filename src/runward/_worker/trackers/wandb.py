"""Adapts W&B, by giving `wandb.init` an id where the user has chosen none."""

import atexit
import os
import sys
from contextlib import suppress
from typing import Any

from runward._core.trackers import scope_of
from runward._model.states import State
from runward._model.trackers import TrackerRun
from runward._trackers.wandb import SERVICE, described, new_id, remove_if_empty, was_deleted
from runward._values.fingerprint import digest, fingerprint
from runward._worker.trackers.own_runs import OwnRuns
from runward._worker.trackers.patching import Call, intercept

_SETTINGS = {"id": "run_id", "name": "run_name", "group": "run_group", "job_type": "run_job_type"}
_VARIABLES = {"id": "RUN_ID", "group": "RUN_GROUP"}
_THEIR_CHOICE = ("id", "fork_from", "resume_from", "sweep_id")


def adapt(module: Any, runs: OwnRuns) -> None:
    adapter = _Adapter(runs)
    intercept(module, "init", adapter.init, runs)
    intercept(module.Run, "finish", adapter.finish, runs)
    intercept(module.Run, "__exit__", adapter.leave, runs)


class _Adapter:
    def __init__(self, runs: OwnRuns) -> None:
        self._runs = runs
        self._open: dict[str, Any] = {}
        self._inherited = os.environ.get(SERVICE)
        self._next_id = new_id()
        """A call that fails or is disabled leaves it for the next, as it has made no run."""

    def init(self, call: Call) -> Any:
        if os.environ.get(SERVICE, "") == self._inherited:
            del os.environ[SERVICE]
        for each in self._runs.earlier.values():
            remove_if_empty(each.run.file)
        grouping = {} if _given(call, "group") else {"group": self._runs.sweep}
        with self._runs.opening:
            if any(_given(call, name) for name in _THEIR_CHOICE):
                is_back = _given(call, "id") in self._runs.earlier and not (
                    _given(call, "fork_from") or _given(call, "resume_from")
                )
                return self._note(call(**grouping, **({"resume": "allow"} if is_back else {})))
            where = [_given(call, name) for name in ("entity", "project", "job_type")]
            scope = scope_of(where, _given(call, "name"))
            traits = [_given(call, "name"), _given(call, "group"), call["config"]]
            label = digest(fingerprint(traits)) if any(x is not None for x in traits) else ""
            if earlier := self._runs.to_continue(scope, label):
                try:
                    return self._note(call(**grouping, id=earlier.id, resume="allow"), scope, label)
                except Exception as error:
                    if not was_deleted(error):
                        raise
                    self._runs.forget(earlier.id)
            run_id = self._next_id
            if not self._open:  # The server has the run long before the call returns.
                self._runs.opened(TrackerRun("wandb", {}, run_id), scope, label)
            return self._note(call(**grouping, id=run_id, resume="allow"), scope, label)

    def _note(self, run: Any, scope: str = "", label: str = "") -> Any:
        if run.id in self._open or run.settings.mode in ("disabled", "shared"):
            return run
        self._open[run.id], self._next_id = run, new_id()
        self._runs.opened(described(run), scope, label)
        if run.id in self._runs.earlier:
            _allow_changes(run.config)
        atexit.unregister(self._finish_all)
        atexit.register(self._finish_all)  # It must come before W&B's own, which was just added.
        return run

    def finish(self, call: Call) -> None:
        call()
        self._ended(call["self"], has_failed=bool(call["exit_code"]))

    def leave(self, call: Call) -> Any:
        swallows = call()
        self._ended(call["self"], has_failed=call["exc_type"] is not None)
        return swallows

    def _ended(self, run: Any, *, has_failed: bool) -> None:
        if self._open.pop(run.id, None):
            self._runs.ended(run.id, State.ERRORED if has_failed else State.FINISHED)

    def _finish_all(self) -> None:
        """W&B sees no exception, since the worker catches them, and would call all finished."""
        self._runs.note_exit()
        try:
            for run in [] if self._runs.is_in_child else list(self._open.values()):
                run.finish(exit_code=int(self._runs.has_failed))
        except Exception:  # A stop has ended W&B's helper. The controller will finish the runs.
            with suppress(Exception):
                sys.modules["wandb"].teardown()  # At exit, this would print a long traceback.


def _given(call: Call, name: str) -> Any:
    """What the user has chosen: by an argument, in `settings`, or by a variable."""
    settings, key = call["settings"], _SETTINGS.get(name, name)
    chosen = settings.get(key) if isinstance(settings, dict) else getattr(settings, key, None)
    return call[name] or chosen or os.environ.get(f"WANDB_{_VARIABLES.get(name, name.upper())}")


def _allow_changes(config: Any) -> None:
    """A resumed run has its old config, and would refuse a setting such as the starting epoch."""
    check = config._sanitize
    vars(config)["_sanitize"] = lambda key, value, *_, **__: check(key, value, True)
