"""What a sweep produced."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, overload

from runward._core.children.search import Config
from runward._model.errors import RunwardError, UsageError
from runward._model.reports import Mode
from runward._model.spec import Objective, TrialSpec
from runward._model.states import State
from runward._present.reasons import headline
from runward._present.trial_failures import failure_groups, parameters
from runward._present.views import view_of
from runward._store.code.pickling import loads
from runward._store.ranking import Ranking
from runward._store.snapshot import Snapshot
from runward._values.arguments import one_of
from runward._values.metrics import flatten, kinds, thaw
from runward._values.unsupported import unsupported_members
from runward.runs import _html as html
from runward.runs._result import Result, TrainingFailedError, dataframe, error_of, result_of

if TYPE_CHECKING:
    import pandas


@unsupported_members(filesystem="its experiment_path is always a local folder")
class ResultGrid:
    """The `Result` of each of a sweep's trials, in the order in which they were created."""

    def __init__(self, snapshot: Snapshot, *, unpickle: bool = False) -> None:
        """Only a `Tuner`, which runs the sweep's code anyway, has configs unpickled.

        Not even then are those that have come from another host.
        """
        self._folder, self._unpickle = snapshot.folder, unpickle and not snapshot.folder.mirror
        vars(self)["_snapshot"] = snapshot

    def __getstate__(self) -> dict[str, Any]:
        return {"_folder": self._folder, "_unpickle": self._unpickle}

    @cached_property
    def _snapshot(self) -> Snapshot:
        """Only a grid that was unpickled reads its folder again."""
        return Snapshot.read(self._folder)

    @cached_property
    def _ranking(self) -> Ranking:
        return Ranking(self._snapshot)

    @cached_property
    def _names(self) -> list[str]:
        return list(self._snapshot.trials)

    def __len__(self) -> int:
        return len(self._names)

    @overload
    def __getitem__(self, index: int) -> Result: ...

    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...

    def __getitem__(self, index: int | slice) -> Result | list[Result]:
        if isinstance(index, slice):
            return [self._result(name, self._ranking) for name in self._names[index]]
        return self._result(self._names[index], self._ranking)

    def __iter__(self) -> Iterator[Result]:
        return (self._result(name, self._ranking) for name in self._names)

    def __repr__(self) -> str:
        return f"<ResultGrid {self.experiment_path}: {view_of(self._snapshot).detail()}>"

    def _repr_html_(self) -> str:
        snapshot, groups = self._snapshot, failure_groups(self._snapshot.trials)
        ranked_by = ", ".join(f"{x.metric} ({x.mode})" for x in self._ranking.objectives) or None
        failures = ([len(g.trials), g.trials[0], headline(g.failure)] for g in groups)
        return html.page(
            f"{snapshot.folder.name} {snapshot.status}",
            html.facts(
                {
                    "detail": view_of(snapshot).detail(),
                    "ranked by": ranked_by,
                    "path": self.experiment_path,
                }
            ),
            self._trials_html(),
            html.table(["failed", "first", "cause"], failures, len(groups)),
        )

    def _trials_html(self) -> str:
        """The best trials, with the parameters that tell them apart before those they share."""
        ranked = self._ranking.best_first(self._names) or self._ranking.front(self._names)
        best = [name for name, _ in ranked]
        shown = list(dict.fromkeys([*best, *self._names]))[: html.MAX_ROWS]
        rows = [self._ranking.row(name) for name in shown]
        metrics = [flatten(row.trial_metrics if row else {}) for row in rows]
        configs = [parameters(self._snapshot.trials[name]) for name in shown]
        varied = (key for c in configs for key in c if c[key] != configs[0].get(key))
        first = [objective.metric for objective in self._ranking.objectives]
        measured = html.columns((flatten(row.metrics) for row in rows if row), first)
        searched = html.columns(configs, varied)
        table = (
            [
                name,
                self._snapshot.of(name).status,
                *html.cells(m, measured),
                *html.cells(c, searched),
            ]
            for name, m, c in zip(shown, metrics, configs, strict=True)
        )
        header = ["trial", "status", *measured, *(f"config/{key}" for key in searched)]
        return html.table(header, table, len(self))

    @property
    def experiment_path(self) -> str:
        return str(self._snapshot.folder.path)

    @property
    def errors(self) -> list[TrainingFailedError]:
        """Those of the ERRORED trials."""
        return [
            error
            for name in self._in(State.ERRORED)
            if (error := error_of(self._snapshot.of(name)))
        ]

    @property
    def num_errors(self) -> int:
        return len(self._in(State.ERRORED))

    @property
    def num_terminated(self) -> int:
        """The number of FINISHED trials, including those that were stopped early."""
        return len(self._in(State.FINISHED))

    def get_best_result(
        self,
        metric: str | None = None,
        mode: Mode | None = None,
        scope: Literal["last", "all"] = "last",
        filter_nan_and_inf: Literal[True] = True,
    ) -> Result:
        """The best trial, by default by the sweep's own metric. NaN and ERRORED ones never win.

        Args:
            metric: A reported metric, or one that validation produces.
            mode: "max" or "min".
            scope: "last" compares trials by their last report that has the metric, and "all" by
                their best. For a metric that validation returns, both take the best validation.
            filter_nan_and_inf: Only True is supported. An infinity is ranked as a number.
        """
        if not filter_nan_and_inf:
            raise UsageError("NaN never wins; to see such trials, use get_dataframe()")
        objective = self._objective_of(metric, mode)
        ranking = Ranking(self._snapshot, objective)
        by_best = one_of("scope", scope, "last", "all") == "all"
        if not (ranked := ranking.best_first(self._names, by_best=by_best)):
            rows = map(ranking.row, self._snapshot.trials.keys() - self._in(State.ERRORED))
            known = {k: v for row in rows if row for k, v in row.metrics.items()}
            why = f"they reported {kinds(known)}" if known else view_of(self._snapshot).detail()
            raise RunwardError(f"no trial has a number for {objective.metric!r}; {why}")
        return self._result(ranked[0][0], ranking)

    def pareto_front(self) -> list[Result]:
        """The trials that no other beats by all of the sweep's metrics, best first by the first."""
        if not self._ranking.objectives:
            raise UsageError("give TuneConfig the metrics and their modes")
        return [self._result(name, self._ranking) for name, _ in self._ranking.front(self._names)]

    def get_dataframe(
        self, filter_metric: str | None = None, filter_mode: Mode | None = None
    ) -> "pandas.DataFrame":
        """A row for each trial: its metrics, `config/...` columns, `trial_id` and `status`.

        With a filter, the metrics are those of the trial's best report by it. Needs pandas.
        """
        filtered = bool(filter_metric or filter_mode)
        objective = (
            self._objective_of(filter_metric, filter_mode) if filtered else self._ranking.objective
        )
        ranking, table = Ranking(self._snapshot, objective), []
        for name in self._names:
            row = ranking.best_row(name) if filtered else ranking.row(name)
            metrics = thaw(row.trial_metrics) if row else {}
            status = self._snapshot.of(name).status
            table.append(
                metrics | {"config": self._config(name), "trial_id": name, "status": status}
            )
        return dataframe(table)

    def _in(self, state: State) -> list[str]:
        return [name for name, trial in self._snapshot.trials.items() if trial.state is state]

    def _objective_of(self, metric: str | None, mode: Mode | None) -> Objective:
        several = self._ranking.objectives
        own = self._ranking.objective or next((x for x in several if x.metric == metric), None)
        if several[1:] and metric is None:
            raise UsageError("the sweep has several metrics: name one, or use pareto_front()")
        metric, mode = metric or (own.metric if own else None), mode or (own.mode if own else None)
        if metric is None or mode is None:
            raise UsageError("give a metric and a mode, here or in TuneConfig")
        return Objective(metric, one_of("mode", mode, "max", "min"))

    def _config(self, name: str) -> Config:
        spec = self._snapshot.trials[name].spec
        assert isinstance(spec, TrialSpec)
        config: Config = loads(spec.pickled) if self._unpickle else thaw(spec.config)
        return config

    def _result(self, name: str, ranking: Ranking) -> Result:
        return result_of(self._snapshot.of(name), ranking, self._config(name))
