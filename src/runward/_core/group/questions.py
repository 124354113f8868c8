"""The ranks of an attempt that wait for the controller, and so aren't hung."""

from collections.abc import Iterable

from runward._core import events as e
from runward._core import instructions as i
from runward._core.group import messages as m
from runward._core.group.outbox import Outbox

Question = e.Reported | e.CheckpointsWanted | e.TasksWanted


class Questions:
    """Sends the ranks' questions as news, and releases them when the right answer comes.

    The answer to an earlier attempt's question may still come, and a new controller may answer one
    again.
    """

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._numbers: dict[int, int] = {}
        """By waiting rank, the number of the news that asked."""
        self._report: int | None = None
        """The report whose verdict they wait for, if that is what they wait for."""

    @property
    def are_open(self) -> bool:
        return bool(self._numbers)

    def ask(self, ranks: Iterable[int], question: Question) -> None:
        self._outbox.tell(question)
        self._numbers |= dict.fromkeys(ranks, self._outbox.sent)
        self._report = question.row.report if isinstance(question, e.Reported) else None

    def take(self, order: i.Proceed | i.ListCheckpoints | i.GiveTasks) -> bool:
        """Returns whether any rank was released."""
        if isinstance(order, i.Proceed):
            return order.report == self._report and self.give_verdict(m.Answer())
        if isinstance(order, i.GiveTasks):
            is_wanted = self._numbers.get(0) == order.question
            return is_wanted and self._release([0], m.Answer(tasks=order.ranges))
        is_wanted = self._numbers.get(order.rank) == order.question
        return is_wanted and self._release([order.rank], m.Answer(checkpoints=order.checkpoints))

    def give_verdict(self, answer: m.Answer) -> bool:
        return self._report is not None and self._release(sorted(self._numbers), answer)

    def _release(self, ranks: list[int], answer: m.Answer) -> bool:
        for rank in ranks:
            del self._numbers[rank]
        if ranks:
            self._outbox.do(m.Reply(tuple(ranks), answer))
        return bool(ranks)
