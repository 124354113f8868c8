"""The lead agent's decisions: what a requeued job takes up, when to vacate, and when to exit."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar

from runward._core import instructions as i
from runward._core.events import FromGroup, GroupEnded, Reported, TasksWanted, ValidationGone
from runward._core.group.messages import Vacate
from runward._core.pool.faults import VACATED
from runward._model.data import Data
from runward._model.spec import TrainSpec

SAVING_SHARE = 0.75
"""Workers get this share of the time limit's warning to save. The rest is for stopping them."""

_FOR_THE_MOMENT = i.WarnGroup | i.Proceed | i.ListCheckpoints | i.GiveTasks | i.JoinGroup


class Addressed(Protocol):
    """An order with the ticket of its group or validation."""

    @property
    def ticket(self) -> int: ...
    @property
    def order(self) -> object: ...


Sent = TypeVar("Sent", bound=Addressed)


def orders_to_replay(
    orders: Iterable[Sent], news: Iterable[tuple[int, object]]
) -> Iterator[tuple[Sent, list[FromGroup]]]:
    """Yield the orders that still hold when a job starts, given its earlier news by ticket.

    The start of a group that ran before the job was requeued comes with that group's news.
    Warnings and answers were meant for workers that are gone, and are left out.
    """
    earlier: dict[int, list[FromGroup]] = defaultdict(list)
    ended = set()
    for ticket, message in news:
        match message:
            case FromGroup(news=GroupEnded()) | ValidationGone():
                ended.add(ticket)
            case FromGroup():
                earlier[ticket].append(message)
    for sent in orders:
        is_stale = isinstance(sent.order, _FOR_THE_MOMENT)
        if sent.ticket not in ended and not is_stale:
            yield sent, earlier[sent.ticket] if isinstance(sent.order, i.StartGroup) else []


def answer_unasked(spec: TrainSpec, news: FromGroup) -> i.GroupOrder | None:
    """What ranks do that wait for an absent controller. One of a population must not run ahead."""
    match news.news:
        case Reported(row) if not row.is_printed:
            return i.SaveAndStop() if spec.takes_turns else i.Proceed(row.report)
        case TasksWanted():
            return i.GiveTasks(news.number)
    return None


class JobLimits(Data, frozen=True):
    """How a scheduler may take the nodes away. The defaults are for nodes with no scheduler."""

    is_evictable: bool = False
    """True if SIGTERM means that the scheduler is ending the job, and is not only a warning."""
    warning_s: float = 0.0
    warn_after_s: float | None = None
    warning_signal: str = "SIGUSR1"
    """What the workers are warned with."""
    outlasts_nodes: bool = False
    """The job goes on when it loses a node other than its first."""


class Notice(Data, frozen=True):
    """What a scheduler says of the time that a job has left."""

    kill_wait_s: float = 30.0
    """Between its SIGTERM and its SIGKILL. This default is Slurm's."""
    grace_s: float | None = None
    """If the job is being preempted, how long it may still run before that SIGTERM."""


class ExitPolicy:
    """Decides when the lead agent vacates its nodes, and when and with what status it exits."""

    def __init__(self, limits: JobLimits, now: float) -> None:
        self._limits = limits
        self._started_at = self._ready_at = now
        self.is_dismissed = self._has_suspended = self._was_terminated = False
        self.is_vacating = False
        """True once the nodes are being given up. No new work is started then."""
        self.is_evicted = False
        """True once the scheduler is killing the agents, so that losing one is no node failure."""

    def on_ready(self, now: float) -> None:
        """The agents of all nodes have connected."""
        self._ready_at = now

    def on_dismissed(self) -> None:
        """The controller will send no more work."""
        self.is_dismissed = True

    def on_suspended(self) -> None:
        """A group has vacated the nodes with its work unfinished."""
        self._has_suspended = True

    def on_signal(self, name: str, notice: Notice) -> Vacate | i.WarnGroup | None:
        """Return what a warning signal means for the groups. Each node's agent tells of its own."""
        if name != "SIGTERM" or not self._limits.is_evictable:
            return i.WarnGroup(name)
        is_first = not self._was_terminated
        self.is_vacating = self.is_evicted = self._was_terminated = True
        return Vacate(notice.kill_wait_s, name) if is_first else None

    def on_notice(self, notice: Notice) -> Vacate | None:
        """The scheduler has been asked about its SIGTERM, which may only begin a grace time."""
        return Vacate(notice.grace_s + notice.kill_wait_s, "SIGTERM") if notice.grace_s else None

    def on_tick(self, now: float, warning: Notice | None) -> Vacate | None:
        """Return a `Vacate`, once, when the job's time limit or its preemption is near."""
        limits = self._limits
        is_late = limits.warn_after_s is not None and now - self._started_at >= limits.warn_after_s
        if self.is_vacating or not (warning or is_late):
            return None
        self.is_vacating, sends = True, limits.warning_signal
        if warning and warning.grace_s is not None:
            self.is_evicted = True
            return Vacate(warning.grace_s + warning.kill_wait_s, sends, sends=sends)
        return Vacate(SAVING_SHARE * limits.warning_s, None, now - self._ready_at, sends)

    def exit_status(self, *, is_idle: bool, has_controller: bool) -> int | None:
        """Return the status to exit with now, or None if the agent should stay."""
        if is_idle and (self.is_dismissed or self.is_vacating or not has_controller):
            return VACATED if self._has_suspended else 0
        return None
