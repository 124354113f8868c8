"""The callbacks for MLflow and W&B."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from runward._controller.callbacks import news as n
from runward._model.errors import UsageError
from runward._model.records import ROOT
from runward._values.arguments import instance, optional
from runward._values.words import needs_extra
from runward.train._listeners import NewsCallback

if TYPE_CHECKING:
    from runward._model.trackers import Tracker
    from runward.train._tracking import Tracking


class _TrackerCallback(NewsCallback):
    """Holds a tracker's settings. A run that has no tracker is spared the import of the rest."""

    _tracker: ClassVar["Tracker"]

    def __init__(self, **given: str | None) -> None:
        found = importlib.util.find_spec(self._tracker)
        if not (found and found.origin):  # A project's `wandb` folder passes for a package.
            raise UsageError(needs_extra(type(self).__name__, self._tracker))
        self._given = {key: value for key, value in given.items() if value}
        self._trackings: dict[Path, Tracking] = {}

    def __getstate__(self) -> dict[str, Any]:
        added = {key: x for key, x in vars(self).items() if key not in ("_given", "_trackings")}
        return {"given": self._given, "subclass_attributes": added}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["subclass_attributes"], _given=state["given"], _trackings={})

    def _hear(self, news: n.News) -> None:
        from runward.train._tracking import Tracking

        if (root := news.folder.root) not in self._trackings:
            self._trackings[root] = Tracking(self._tracker, self._given, news.folder.of(ROOT))
        self._trackings[root].hear(news)

    def _leave(self, root: Path) -> None:
        if tracking := self._trackings.pop(root, None):
            tracking.leave()


class MLflowCallback(_TrackerCallback):
    """Keeps one MLflow run for each run or trial, with its config, numbers and final status.

    Args:
        tracking_uri: By default, MLflow's own choice, such as `MLFLOW_TRACKING_URI`.
        experiment_name: By default `MLFLOW_EXPERIMENT_NAME`, or else MLflow's default experiment.
    """

    _tracker = "mlflow"

    def __init__(self, tracking_uri: str | None = None, experiment_name: str | None = None) -> None:
        from runward._trackers.mlflow import has_credentials, make_local_store, storable

        optional(instance, "tracking_uri", tracking_uri, str)
        optional(instance, "experiment_name", experiment_name, str)
        if tracking_uri and has_credentials(tracking_uri):
            raise UsageError(
                "tracking_uri is stored in the run's folder, so it can't have a user, a password "
                "or a query: put such a URI in the variable MLFLOW_TRACKING_URI"
            )
        uri = tracking_uri and storable(tracking_uri)
        super().__init__(uri=uri, experiment_name=experiment_name)
        make_local_store(uri)


class WandbCallback(_TrackerCallback):
    """Keeps one W&B run for each run or trial, with its config, numbers and final status.

    Args:
        project: By default, W&B's own choice, such as `WANDB_PROJECT`.
        entity: Likewise, `WANDB_ENTITY`.
        group: By default `WANDB_RUN_GROUP`, or else for a trial its sweep's name.
    """

    _tracker = "wandb"

    def __init__(
        self, project: str | None = None, *, entity: str | None = None, group: str | None = None
    ) -> None:
        for name, value in {"project": project, "entity": entity, "group": group}.items():
            optional(instance, name, value, str)
        super().__init__(project=project, entity=entity, run_group=group)
