"""Which of a job's tenants a new controller has yet to hear out."""

from collections.abc import Sequence

from runward._core import events as e
from runward._core import instructions as i
from runward._core.history import Histories, History
from runward._model.records import AttemptStarted
from runward._protocol.controller import FromAgent, ToAgent


def survivors(
    histories: Histories, orders: Sequence[ToAgent], news: Sequence[FromAgent]
) -> tuple[list[ToAgent], list[FromAgent]]:
    """The orders that started them, and the news to be told again."""
    attempts: dict[int, int] = {}
    ended: set[int] = set()
    questions: dict[tuple[int, int | None], FromAgent] = {}
    for item in news:
        match item.message:
            case e.FromGroup(news=AttemptStarted(attempt)):
                attempts[item.ticket] = attempt
            case e.FromGroup(news=e.GroupEnded()):
                ended.add(item.ticket)
            case e.FromGroup(news=e.Reported() | e.CheckpointsWanted() as question):
                questions[item.ticket, getattr(question, "rank", None)] = item

    def is_owed(order: ToAgent, history: History) -> bool:
        if isinstance(order.order, i.StartValidation):
            return order.order.manifest.index in (manifest.index for manifest in history.pending)
        if order.ticket not in ended:
            return True
        is_open = history.open_attempt and history.open_attempt.number == attempts.get(order.ticket)
        return bool(is_open) or attempts.get(order.ticket, 0) >= history.next_attempt

    starts = [
        order
        for order in orders
        if isinstance(order.order, i.Start)
        and (history := histories.get(order.run))
        and not history.is_terminal
        and is_owed(order, history)
    ]
    last_asked = set(map(id, questions.values()))  # The others have had their answers.
    return starts, [item for item in news if id(item) in last_asked or not _is_question(item)]


def _is_question(item: FromAgent) -> bool:
    word = item.message
    return isinstance(word, e.FromGroup) and isinstance(word.news, e.Reported | e.CheckpointsWanted)
