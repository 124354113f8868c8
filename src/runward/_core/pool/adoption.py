"""Which of a surviving allocation's workloads a new controller has yet to hear the end of."""

from runward._core import events as e
from runward._core.pool import messages as m
from runward._core.tree import RunTree
from runward._model.records import AttemptStarted


def still_owed(
    tree: RunTree, survivor: m.Survivor
) -> tuple[list[m.Workload], list[m.WorkloadNews]]:
    """The workloads whose end the journal lacks, and the news that is to be heard again."""
    news = [event for event in survivor.events if isinstance(event, m.WorkloadNews)]
    attempts: dict[int, int] = {}
    ended: set[int] = set()
    questions: dict[tuple[int, int | None], m.WorkloadNews] = {}
    answered: set[int] = set()
    for item in news:
        match item.news:
            case e.FromGroup(news=AttemptStarted(attempt)):
                attempts[item.ticket] = attempt
            case e.FromGroup(news=e.GroupEnded()):
                ended.add(item.ticket)
            case e.FromGroup(
                news=e.Reported() | e.CheckpointsWanted() | e.TasksWanted() as question
            ):
                asker = item.ticket, getattr(question, "rank", None)
                answered.add(id(questions.get(asker)))
                questions[asker] = item

    def is_owed(workload: m.Workload) -> bool:
        if (run := tree.get(workload.run)) is None or run.is_terminal:
            return False
        if not workload.is_group:
            return any(manifest.index == workload.index for manifest in run.pending)
        last = attempts.get(workload.ticket, 0)
        is_open = run.open_attempt is not None and run.open_attempt.number == last
        return workload.ticket not in ended or is_open or last >= run.next_attempt

    return list(filter(is_owed, survivor.workloads)), [x for x in news if id(x) not in answered]
