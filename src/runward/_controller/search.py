"""The user's code that runs in the controller: a searcher, a scheduler and a rule for stopping.

It runs on a thread of its own, one call at a time and in order, so that a slow searcher doesn't
make the controller look dead. What that thread needs of the tree is copied for it.
"""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from functools import cache, cached_property, partial

from runward._controller.capacity import check_fits
from runward._controller.judging import Judging
from runward._core import events as e
from runward._core import instructions as i
from runward._core.children.search import Plan, StopRule, Warn
from runward._core.history import History, Validation
from runward._core.verdicts import Continue, Stop, TrialVerdict
from runward._failures.capture import capture
from runward._model.errors import UsageError
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.records import ROOT
from runward._model.reports import Row
from runward._model.spec import SweepSpec, TrialSpec
from runward._model.states import State
from runward._os.hardware import gpus
from runward._os.threads import DaemonThread
from runward._store import files
from runward._store.code import pickles
from runward._store.code.pickling import dumps, loads
from runward._store.ranking import Ranking
from runward._store.snapshot import Snapshot
from runward._values.metrics import thaw, view

MAX_CONFIG_BYTES = 1024 * 1024


class SearchDriver:
    """Asks for new trials and for verdicts. Each answer is a list of events to post."""

    def __init__(self, snapshot: Snapshot, warn: Warn) -> None:
        """The snapshot's tree is the controller's own, and so is always up to date."""
        self._snapshot, self._warn, self._gpus = snapshot, warn, cache(gpus)
        self._stop_rule = StopRule()
        self._plan: Plan | None = None
        self._is_usable = False
        """False until the user's code is loaded, and again once it has raised."""

    def load(self) -> Awaitable[list[i.Post]]:
        spec = self._snapshot.run.spec
        if not (spec.training and (spec.training.stop_code or spec is not spec.training)):
            return asyncio.sleep(0, [])
        self._is_usable = True
        tree = self._snapshot.tree.detached()
        return self._run(partial(self._load, Snapshot.of_tree(self._snapshot.folder, tree)), [])

    def perform(self, run: str, instruction: i.ForSearch) -> Awaitable[list[i.Post]]:
        match instruction:
            case i.ProposeChild(index):
                none_left = [i.Post(run, e.ChildProposed(None))]
                return self._run(partial(self._propose, run, index), none_left)
            case i.TellResult(name):
                tell = self._telling(self._snapshot, name)
                told = [i.Post(run, e.ResultTold())]
                return self._run(lambda: tell() or told, told)
            case i.Judge(result):
                go_on = (
                    [i.Post(run, e.Judged(attempt=result.attempt))]
                    if isinstance(result, Row)
                    else []
                )
                return self._run(partial(self._answer, run, result, go_on), go_on)

    def close(self) -> None:
        if "_thread" in vars(self):
            self._thread.shutdown()

    @cached_property
    def _thread(self) -> DaemonThread:
        return DaemonThread()

    def _run(
        self, call: Callable[[], list[i.Post]], otherwise: list[i.Post]
    ) -> Awaitable[list[i.Post]]:
        """Once the user's code raises, the run ends with its error, and it is called no more."""

        def guarded() -> list[i.Post]:
            try:
                return call() if self._is_usable else otherwise
            except BaseException as error:
                if isinstance(error, OSError) and error.errno in files.PASSING:
                    raise  # The storage has failed, and not the code. The run can be resumed.
                self._is_usable, is_plain = False, isinstance(error, UsageError)
                fault = Fault(Kind.USER, Exit.EXCEPTION, str(error)) if is_plain else capture(error)
                return [i.Post(ROOT, e.FailedOutright(fault))]

        return self._thread.run(guarded)

    def _load(self, snapshot: Snapshot) -> list[i.Post]:
        spec, training = snapshot.run.spec, snapshot.training
        sys.path += [entry for entry in training.origin.sys_path if entry not in sys.path]
        passed = [done for run in snapshot.tree.values() for done in _passed(run)]
        withheld = None
        if isinstance(spec, SweepSpec):
            self._plan = plan = pickles.load(snapshot.folder, spec.code)
            if plan.scheduler and training.validation and not passed:
                withheld = plan.scheduler._plan(spec.objective)
        self._judging = Judging(self._schedule, withheld.metric if withheld else None)
        for done in passed:
            self._judging.learn(done)
        if training.stop_code:
            self._stop_rule = pickles.load(snapshot.folder, training.stop_code)
        if isinstance(spec, SweepSpec):
            plan.searcher._start(spec.seed)
            self._replay(plan, snapshot)
        return []

    def _replay(self, plan: Plan, snapshot: Snapshot) -> None:
        """Show the searcher, the scheduler and the stop rule what earlier controllers saw."""
        remembers = plan.scheduler or self._stop_rule.has_memory
        for name, trial in snapshot.trials.items():
            assert isinstance(trial.spec, TrialSpec)
            plan.searcher._recall(trial.spec.index, loads(trial.spec.pickled))
            # A trial that starts over has no past, though its metrics file does.
            if remembers and (trial.last or trial.open_attempt):
                rows = [row for row in snapshot.of(name).rows() if row.attempt < trial.next_attempt]
                for result in list[Row | Validation]([*rows, *_passed(trial)]):
                    self._judge(name, result, is_replay=True)
        for name, trial in snapshot.trials.items():
            if trial.is_terminal:
                self._telling(snapshot, name)()

    def _propose(self, parent: str, index: int) -> list[i.Post]:
        assert self._plan is not None
        stop_all = self._stop_all()
        if stop_all or (config := self._plan.searcher._suggest(index)) is None:
            return [*stop_all, i.Post(parent, e.ChildProposed(None))]
        pickled = dumps(config)
        if len(pickled) > MAX_CONFIG_BYTES:
            raise UsageError(
                "a trial's config must fit in 1 MiB: pass data by tune.with_parameters"
            )
        resources = self._plan.resources_for(config)
        check_fits(f"trial {index}", resources, self._snapshot.training, self._gpus)
        return [i.Post(parent, e.ChildProposed(TrialSpec(index, view(config), pickled, resources)))]

    def _telling(self, snapshot: Snapshot, name: str) -> Callable[[], None]:
        """The call that tells the searcher of a trial that has ended. It reads no history."""
        trial = snapshot.tree[name]
        assert isinstance(trial.spec, TrialSpec)
        index, stopped_early, metrics = trial.spec.index, trial.stopped_early, None
        if trial.state is State.FINISHED:
            row = Ranking(snapshot).row(name)
            metrics = thaw(row.trial_metrics) if row else {}

        def tell() -> None:
            assert self._plan is not None
            if metrics is not None:
                self._judging.release()  # No validation has returned, and perhaps none ever will.
            self._plan.searcher._tell(index, metrics, stopped_early=stopped_early)

        return tell

    def _answer(self, run: str, result: Row | Validation, go_on: list[i.Post]) -> list[i.Post]:
        verdict = self._judge(run, result)
        stop = [i.Post(run, e.Judged(verdict))] if isinstance(verdict, Stop) else []
        return stop + self._stop_all() or go_on

    def _judge(
        self, run: str, result: Row | Validation, *, is_replay: bool = False
    ) -> TrialVerdict:
        name, judging = self._snapshot.folder.of(run).path.name, self._judging
        if isinstance(result, Validation):
            judging.learn(result)
            judging.release()
            row = judging.shown(result.row, result.returned)
        else:
            row = judging.shown(result)
        verdict = judging.judge(name, row)
        if is_replay and not self._stop_rule.has_memory:
            return verdict
        by_rule = self._stop_rule.judge(name, thaw(row.trial_metrics), self._warn)
        return by_rule if isinstance(by_rule, Stop) else verdict

    def _schedule(self, name: str, row: Row) -> TrialVerdict:
        scheduler = self._plan.scheduler if self._plan else None
        return scheduler._judge(name, thaw(row.trial_metrics)) if scheduler else Continue()

    def _stop_all(self) -> list[i.Post]:
        verdict = self._stop_rule.judge_sweep()
        return [i.Post(ROOT, e.StopRequested(verdict.reason))] if isinstance(verdict, Stop) else []


def _passed(run: History) -> list[Validation]:
    return [done for done in run.validations if not done.fault]
