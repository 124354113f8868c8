"""What a scheduler and a stop rule are shown of reports and validations."""

from runward._controller.search.history import passed
from runward._core.history import Validation
from runward._core.ranking import hiding
from runward._core.tree import Runs
from runward._model.reports import Row


class ValidatedMetrics:
    """The metrics that validations have returned. Such a metric counts only as validated."""

    def __init__(self, runs: Runs) -> None:
        self.names = {
            name for run in runs.values() for done in passed(run) for name in done.returned
        }

    def shown(self, result: Row | Validation) -> Row:
        if isinstance(result, Row):
            return hiding(result, self.names)
        self.names.update(result.returned)
        return hiding(result.row, self.names.difference(result.returned))
