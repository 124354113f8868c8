"""The local backend: one agent, and this machine's cores and GPUs shared among the runs."""

from collections.abc import Callable

from runward._agent.protocol import Aside, AskStacks, FromAgent, Stacks, ToAgent
from runward._core import events as e
from runward._core import instructions as i
from runward._core.exit_codes import Exit
from runward._core.faults import Fault, Kind
from runward._core.job.steps import Step
from runward._core.placement import Grant, Pool
from runward._core.records import ROOT
from runward._core.spec import TrainSpec
from runward._launch import machine
from runward._launch.agent_process import AgentProcess
from runward._store import commits
from runward._store.lease import Lease


class LocalLauncher:
    def __init__(
        self,
        lease: Lease,
        post: Callable[[str, e.Event], None],
        show: Callable[[str, Aside], None],
    ) -> None:
        self._lease, self._post, self._show = lease, post, show
        self._pool = Pool(machine.cores(), machine.gpus() if _may_use_gpus(lease) else [])
        self._agent: AgentProcess | None = None
        self._waiting: dict[str, i.StartGroup] = {}
        self._groups: dict[str, Grant] = {}
        self._validations: dict[tuple[str, int], Grant] = {}

    @property
    def has_room(self) -> bool:
        return not self._waiting and self._pool.has_room

    def perform(self, run: str, order: i.Order | Step) -> None:
        assert not isinstance(order, Step)
        match order:
            case i.StartGroup():
                self._waiting[run] = order
                self._place()
            case i.StopGroup() | i.HoldRestarts(hold=True) if run in self._waiting:
                del self._waiting[run]
                self._post(run, e.FromGroup(1, e.GroupEnded()))
                self._place()
            case i.StartValidation(spec, manifest):
                assert spec.validation is not None
                grant = self._pool.take_for_validation(spec.validation.resources, spec.resources)
                self._validations[run, manifest.index] = grant
                self._start(ToAgent(run, order, grant))
            case _ if self._agent is not None:
                self._agent.channel.send(ToAgent(run, order))

    def ask_stacks(self, run: str) -> None:
        if self._agent is None:
            self._show(run, Stacks(""))
        else:
            self._agent.channel.send(ToAgent(run, AskStacks()))

    def close(self) -> None:
        """Returns once no process of ours is left."""
        if self._agent is not None:
            self._agent.close()
            self._agent = None

    def _place(self) -> None:
        """In order, so that a stream of small groups can't starve a large one."""
        while self._waiting:
            run, order = next(iter(self._waiting.items()))
            if (grant := self._pool.take_for_group(order.spec.resources)) is None:
                return
            del self._waiting[run]
            self._groups[run] = grant
            self._start(ToAgent(run, order, grant))

    def _start(self, message: ToAgent) -> None:
        try:
            self._agent = self._agent or AgentProcess(self._lease, self._hear, self._lose)
        except OSError as error:
            self._lose(Fault(Kind.LOST, Exit.WORKER_LOST, f"the agent could not start: {error}"))
        else:
            self._agent.channel.send(message)

    def _hear(self, messages: list[FromAgent]) -> None:
        for received in messages:
            run, message = received.run, received.message
            match message:
                case e.FromGroup(news=e.GroupEnded()):
                    self._pool.give_back(self._groups.pop(run), group=True)
                case e.ValidationGone(index):
                    self._pool.give_back(self._validations.pop((run, index)), group=False)
            if isinstance(message, e.FromGroup | e.ValidationGone):
                self._post(run, message)
            else:
                self._show(run, message)
        self._place()

    def _lose(self, fault: Fault) -> None:
        self._agent = None
        self._lease.check()  # Or the survey would clear a successor's files away as debris.
        for run, grant in self._groups.items():
            self._pool.give_back(grant, group=True)
            self._post(run, e.GroupLost(fault, commits.survey(self._lease.folder.of(run))))
        for (run, index), grant in self._validations.items():
            self._pool.give_back(grant, group=False)
            self._post(run, e.ValidationGone(index, fault=fault))
        self._groups, self._validations = {}, {}
        self._place()


def _may_use_gpus(lease: Lease) -> bool:
    """Listing them can take seconds."""
    spec = lease.histories[ROOT].spec
    if not isinstance(spec, TrainSpec):
        return True
    return bool(spec.resources.gpus or (spec.validation and spec.validation.resources.gpus))
