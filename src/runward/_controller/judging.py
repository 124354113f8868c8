"""What a scheduler and a rule for stopping are shown of reports and validations."""

from collections.abc import Callable

from runward._core.history import Validation
from runward._core.ranking import hiding
from runward._core.verdicts import Stop, TrialVerdict
from runward._model.reports import Row


class Judging:
    """Passes results to the scheduler. A metric that validation returns counts only as validated.

    Until the first validation has returned, nobody knows those names. The scheduler can't take a
    verdict back, so it learns the ranked metric of the reports until then only afterwards.
    """

    def __init__(self, schedule: Callable[[str, Row], TrialVerdict], withheld: str | None) -> None:
        """`withheld` is the scheduler's metric, if a validation may yet return it."""
        self._schedule, self._withheld = schedule, withheld
        self._validated: set[str] = set()
        self._held: list[tuple[str, Row]] | None = [] if withheld else None
        self._verdicts: dict[str, TrialVerdict] = {}
        """The stops that held reports have earned. Each is given at its trial's next result."""

    def learn(self, validation: Validation) -> None:
        self._validated.update(validation.returned)

    def shown(self, row: Row, returned: tuple[str, ...] = ()) -> Row:
        return hiding(row, self._validated.difference(returned))

    def judge(self, run: str, shown: Row) -> TrialVerdict:
        if self._held is not None:
            self._held.append((run, shown))
            return self._schedule(run, hiding(shown, {self._withheld or ""}))
        verdict = self._schedule(run, shown)
        return verdict if isinstance(verdict, Stop) else self._verdicts.pop(run, verdict)

    def release(self) -> None:
        held, self._held = self._held or [], None
        for run, row in held:
            if isinstance(verdict := self._schedule(run, self.shown(row)), Stop):
                self._verdicts.setdefault(run, verdict)
