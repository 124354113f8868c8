"""Adapts MLflow. All that makes a run, from autolog to Lightning, ends in `create_run`."""

import atexit
from typing import Any

from runward._core.trackers import scope_of
from runward._model.trackers import TrackerRun
from runward._trackers.mlflow import MAX_VALUE, PARENT, STATUSES, as_batch, find, storable, tags_for
from runward._values.fingerprint import digest
from runward._worker.trackers.own_runs import OwnRuns
from runward._worker.trackers.patching import Call, intercept

_NAME = "mlflow.runName"
_STATES = {name: state for state, name in STATUSES.items()}


def adapt(fluent: Any, runs: OwnRuns) -> None:
    if not hasattr(fluent, "MlflowClient"):  # The package mlflow-tracing has no runs.
        return
    adapter = _Adapter(fluent, runs)
    for name in ("create_run", "set_terminated", "log_param", "log_batch"):
        intercept(fluent.MlflowClient, name, getattr(adapter, name), runs)
    intercept(fluent, "start_run", adapter.start_run, runs)
    atexit.register(runs.note_exit)  # It is called before MLflow's own, which ends the active run.


class _Adapter:
    def __init__(self, fluent: Any, runs: OwnRuns) -> None:
        self._fluent, self._runs = fluent, runs
        self._params: dict[str, dict[str, str]] = {}
        """By run, the parameters that earlier attempts have logged."""

    def create_run(self, call: Call) -> Any:
        client, tags = call["self"], call["tags"] or {}
        uri = storable(client.tracking_uri)
        given = {key: value for key, value in tags.items() if not key.startswith("mlflow.")}
        name = call["run_name"] or tags.get(_NAME)
        scope = scope_of([uri, str(call["experiment_id"]), tags.get(PARENT)], name)
        label = digest(repr((name, sorted(given.items())))) if name or given else ""
        with self._runs.opening:
            earlier = self._runs.to_continue(scope, label)
            if run := earlier and self._resume(client, earlier.id, given):
                self._params[run.info.run_id] = dict(run.data.params)
            else:
                run = call(tags=tags_for(self._runs.name, self._runs.sweep) | tags)
            self._runs.opened(TrackerRun("mlflow", {"uri": uri}, run.info.run_id), scope, label)
        return run

    def _resume(self, client: Any, run_id: str, tags: dict[str, Any]) -> Any:
        from mlflow.entities import RunTag

        if not find(client, run_id):
            self._runs.forget(run_id)
            return None
        client.log_batch(run_id, tags=[RunTag(key, str(value)) for key, value in tags.items()])
        client.update_run(run_id, "RUNNING")
        return client.get_run(run_id)

    def start_run(self, call: Call) -> Any:
        """Note a run whose id the user has given, since a kill would leave it running too."""
        run = call()
        if not self._runs.is_open(run.info.run_id):
            place = {"uri": storable(self._fluent.MlflowClient().tracking_uri)}
            self._runs.opened(TrackerRun("mlflow", place, run.info.run_id))
        return run

    def set_terminated(self, call: Call) -> None:
        status = call["status"] or "FINISHED"
        status = "FAILED" if status == "FINISHED" and self._runs.has_failed else status
        call(status=status)
        self._runs.ended(call["run_id"], _STATES[status])

    def log_param(self, call: Call) -> Any:
        params = {call["key"]: str(call["value"])[:MAX_VALUE]}
        if not (tags := as_batch(params, self._params.get(call["run_id"], {}))["tags"]):
            return call()
        pending = call["self"].log_batch(call["run_id"], tags=tags, synchronous=call["synchronous"])
        return pending or call["value"]

    def log_batch(self, call: Call) -> Any:
        if not (logged := self._params.get(call["run_id"])):
            return call()
        batch = as_batch({each.key: str(each.value)[:MAX_VALUE] for each in call["params"]}, logged)
        return call(params=batch["params"], tags=[*call["tags"], *batch["tags"]])
