"""Runs in MLflow, through its `MlflowClient`, which leaves the process's active run alone."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from runward._model.states import State
from runward._model.trackers import Place, Point, TrackerRun
from runward._trackers.base import Title
from runward._values.metrics import flatten

PARENT = "mlflow.parentRunId"
STATUSES = {
    State.RUNNING: "RUNNING",
    State.PAUSED: "SCHEDULED",
    State.FINISHED: "FINISHED",
    State.ERRORED: "FAILED",
    State.ABORTED: "KILLED",
}
MAX_KEY, MAX_VALUE = 250, 6000
_KEY = "runward.run_id"


class MLflowConnection:
    """Opens a run again or, if it has no id yet or was deleted, makes it under its `title`."""

    def __init__(self, run: TrackerRun, title: Title | None = None) -> None:
        import mlflow

        uri = run.place.get("uri") or storable(mlflow.get_tracking_uri())
        self._client = mlflow.MlflowClient(_with_credentials(uri))
        found = find(self._client, run.id) if run.id else None
        if found is None and title:
            found, run = self._create(run.place, title), replace(run, sent=0)
        self.run, self._is_gone = run, found is None
        if found:
            place = {"uri": uri, "experiment": found.info.experiment_id}
            self.run = replace(run, place=place, id=found.info.run_id, status=State.RUNNING)
            self._params = dict(found.data.params)
            self._client.update_run(self.run.id, STATUSES[State.RUNNING])

    def _create(self, place: Place, title: Title) -> Any:
        from mlflow.tracking.context.registry import resolve_tags

        experiment = place.get("experiment") or self._experiment_id(place.get("experiment_name"))
        made = self._client.search_runs([experiment], f"tags.`{_KEY}` = '{title.key}'")
        if made:  # A controller was killed before it could store the id.
            return made[0]
        tags = {_KEY: title.key, **tags_for(title.name, title.sweep)}
        tags |= {PARENT: title.parent.id} if title.parent else {}
        tags |= {"runward.tags": ",".join(title.tags)} if title.tags else {}
        return self._client.create_run(experiment, tags=resolve_tags(tags), run_name=title.name)

    def _experiment_id(self, name: str | None) -> str:
        from mlflow.exceptions import MlflowException

        if not (name := name or os.environ.get("MLFLOW_EXPERIMENT_NAME")):
            return os.environ.get("MLFLOW_EXPERIMENT_ID") or "0"
        if not self._client.get_experiment_by_name(name):
            try:
                self._client.create_experiment(name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        return str(self._client.get_experiment_by_name(name).experiment_id)

    def configure(self, config: Mapping[str, Any]) -> None:
        params = {_key(name): str(value)[:MAX_VALUE] for name, value in flatten(config).items()}
        self._client.log_batch(self.run.id, **as_batch(params, self._params), synchronous=True)
        self._params = params | self._params

    def log(self, points: Sequence[Point], first: int) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(_key(name), float(value), int(point.time * 1000), point.step)
            for point in points
            for name, value in point.values.items()
        ]
        self._client.log_batch(self.run.id, metrics, synchronous=True)
        self.run = replace(self.run, sent=first + len(points))

    def close(self, status: State, latest: Mapping[str, float]) -> None:
        if status is not State.RUNNING and not self._is_gone:
            self._client.set_terminated(self.run.id, STATUSES[status])
        self.run = replace(self.run, status=status)


def make_local_store(uri: str | None) -> None:
    """Make a SQLite store that is missing. Two processes that did so at once would both fail."""
    import mlflow

    uri = uri or mlflow.get_tracking_uri()
    if (found := re.match(r"sqlite:///([^?]+)", uri)) and not os.path.exists(found[1]):
        mlflow.MlflowClient(storable(uri))


def find(client: Any, run_id: str) -> Any:
    """Return the run, or None if it has been deleted."""
    from mlflow.exceptions import MlflowException

    try:
        run = client.get_run(run_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
    return run if run.info.lifecycle_stage == "active" else None


def tags_for(name: str, sweep: str | None) -> dict[str, str]:
    return {"runward.name": name} | ({"runward.sweep": sweep} if sweep else {})


def as_batch(params: Mapping[str, str], logged: Mapping[str, str]) -> dict[str, list[Any]]:
    """MLflow refuses a parameter's second value, so that goes in a tag."""
    from mlflow.entities import Param, RunTag

    changed = {key for key, value in params.items() if logged.get(key, value) != value}
    return {
        "params": [Param(key, value) for key, value in params.items() if key not in changed],
        "tags": [RunTag(f"runward.changed.{key}"[:MAX_KEY], params[key]) for key in changed],
    }


def storable(uri: str) -> str:
    """The URI without its credentials, in a form that means the same from any folder."""
    if found := re.fullmatch(r"(sqlite:///|file:(?!//))(.+)", uri):
        return found[1] + os.path.abspath(found[2])
    if not re.match(r"databricks|[\w+-]+:", uri):  # SageMaker's is `arn:aws:...`.
        return os.path.abspath(uri)
    return re.sub(r"(?<=://).*@", "", uri).partition("?")[0] if has_credentials(uri) else uri


def has_credentials(uri: str) -> bool:
    """A database's driver may take a password from the query, under any name."""
    return bool(re.match(r"(?!file:|sqlite:)[\w+-]+://.*[@?]", uri))


def _with_credentials(uri: str) -> str:
    given = os.environ.get("MLFLOW_TRACKING_URI", "")
    return given if has_credentials(given) and storable(given) == uri else uri


def _key(name: str) -> str:
    """MLflow allows few signs in a name, and takes it for a path."""
    parts = re.sub(r"[^/\w.\- :]", "_", name)[:MAX_KEY].split("/")
    return "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)[:MAX_KEY]
