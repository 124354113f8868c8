"""Values that the core's tests share, and drivers that step one machine under a fake clock."""

import math
from functools import cache
from pathlib import Path
from random import Random

import msgspec

from runward._core import events as e
from runward._core import instructions as i
from runward._core.group import messages as m
from runward._core.group.lockstep import decode_row
from runward._core.group.machine import GroupMachine
from runward._core.opening import open_run
from runward._core.retry import decide
from runward._core.training.machine import TrainingMachine
from runward._core.tree import RunTree
from runward._model import records as r
from runward._model.checkpoints import Manifest, ValidationRequest
from runward._model.exit_codes import Exit
from runward._model.faults import Failure, Fault, Kind
from runward._model.reports import Row
from runward._model.retry import Spent
from runward._model.spec import Function, Origin, Resources, SweepSpec, TrainSpec, ValidationSpec
from runward._present.reasons import headline, say
from runward._present.views import view_of
from runward._store.folder import Folder
from runward._store.snapshot import Snapshot
from runward._values.metrics import freeze

BUG = Fault(Kind.USER, Exit.EXCEPTION, "bad shape", exception="ValueError")
EXITED = Fault(Kind.USER, Exit.NONZERO_EXIT, "exited with code 1", exit_code=1)
KILLED = Fault(Kind.LOST, Exit.WORKER_LOST, "was killed by SIGKILL", signal="SIGKILL")
ECC = Fault(Kind.LOST, Exit.WORKER_LOST, "uncorrectable ECC error", is_hardware=True)
ECHO = Fault(Kind.TRANSPORT, Exit.WORKER_LOST, "Connection closed", exception="RuntimeError")
PREEMPTED = Fault(Kind.PREEMPTED, Exit.PREEMPTED, "was preempted (SIGTERM)")
AGENT_LOST = Fault(Kind.LOST, Exit.WORKER_LOST, "the agent was killed by signal 9")
DISK_FULL = Fault(Kind.USER, Exit.STORAGE_FULL, "could not write a checkpoint")

ABORT = e.AbortRequested("aborted on request")
VALIDATION = ValidationSpec("validate.pickle")
SLOW_SHARD = m.Shard("still being copied")
GRACE_S = 5.0
_folder_of = cache(Folder(Path("/nonexistent/run")).of)


def training(workers=1, gpus=0.0, **settings):
    settings.setdefault("task", Function("train.pickle"))
    origin = Origin("/project", (), "python", "3.11")
    return TrainSpec(origin=origin, resources=Resources(workers, gpus=gpus), **settings)


def sweep(planned, trial=None, **settings):
    return SweepSpec(trial or training(), "plan.pickle", planned or -1, planned, 0, **settings)


def row(report, attempt=1, **metrics):
    return Row(attempt, report, 0.0, 0.0, freeze(metrics))


def manifest(index, *, validate=False, **metrics):
    request = ValidationRequest() if validate else None
    return Manifest(index, f"c{index}", f"checkpoints/c{index}", row(index + 1, **metrics), request)


def manifest_for(commit):
    name = f"c{commit.index}"
    location = f"checkpoints/{name}"
    return Manifest(commit.index, name, location, commit.row, commit.validation, state=commit.state)


def report(rank, number, *, attempt=1, shard=None, validate=False, **metrics):
    line = msgspec.json.encode(row(number, attempt, **metrics))
    return m.Report(rank, line, shard, ValidationRequest() if validate else None)


def only(kind, things):
    return [thing for thing in things if isinstance(thing, kind)]


class _Unpolled(Snapshot):
    """Leaves out the age of a job's status, which goes by the real clock."""

    polled_at = None


def detail_of(tree, run=r.ROOT):
    return view_of(_Unpolled.of_tree(_folder_of(run), tree)).detail()


def word(record):
    """Put a record's reasons into words, which raises if a sentence doesn't fit its facts."""
    match record:
        case r.Moved(_, text) | r.Delayed(text) | r.Waiting(text) | r.Noted(text):
            say(text)
        case r.Concluded(outcome):
            say(outcome.message)
        case r.AttemptFailed(failure) | r.ValidationEnded(fault=Fault() as failure):
            headline(failure)


class Run:
    """A run machine whose group is played by the test. Steps return what the machine put out."""

    def __init__(self, *, admitted=True, **settings):
        self.now, self._tree = 0.0, RunTree()
        self.spec = training(**settings)
        self.reopen(admitted=admitted)

    @property
    def history(self):
        return self._tree.root

    @property
    def detail(self):
        return detail_of(self._tree)

    def reopen(self, found=None, *, new_spec=None, admitted=True):
        """A new controller takes over. By default the folder holds what the journal says."""
        self.spec = new_spec or self.spec
        opened = open_run(self._tree.get(r.ROOT), self.spec, has_new_code=new_spec is not None)
        self._tree.apply(r.Entry(r.ROOT, self.now, opened))
        self.machine = TrainingMachine(self.history, self.spec, Random(0))
        found = found or e.StoredState(tuple(k.manifest for k in self.history.checkpoints.values()))
        return self.send(e.Surveyed(found), *[e.Admitted()] * admitted)

    def send(self, *events):
        """The store answers at once: no checkpoint is missing, and all is tidy."""
        out = [output for event in events for output in self.machine.handle(event, self.now)]
        if only(i.StartGroup, out):
            self._told = 0
        if i.CheckCheckpoints() in out:
            return out + self.send(e.CheckpointsChecked())
        return out + self.send(e.Tidied()) if i.Tidy() in out else out

    def hear(self, *news):
        out = []
        for item in news:
            self._told += 1
            out += self.send(e.FromGroup(self._told, item))
        return out

    def wait(self, seconds=None):
        """By default, until the machine's deadline."""
        self.now = self.machine.deadline if seconds is None else self.now + seconds
        assert self.now < math.inf
        return self.send(e.Tick())

    def start(self):
        workers = (r.Worker(0, "node", 100),)
        return self.hear(r.AttemptStarted(self.history.next_attempt), r.WorkersReady(workers))

    def commit(self, **settings):
        return self.hear(r.CheckpointCommitted(manifest(self.history.next_index, **settings)))

    def fail(self, fault):
        decision = decide(self.spec.retry, self.history.spent, fault, Random(0))
        return self.hear(r.AttemptFailed(Failure((fault,)), decision))

    def end(self, *, returned=False):
        return self.hear(r.AttemptEnded(returned=returned), e.GroupEnded())


class Group:
    """A group machine whose workers are played by the test. `news` is all that it has told."""

    def __init__(self, workers=2, **settings):
        self.now, self.news, self._ranks = 0.0, [], range(workers)
        order = i.StartGroup(training(workers, **settings), 1, Spent(), None, 0)
        self.machine = GroupMachine(order, workers, Random(0))
        self._take(self.machine.start())
        self.start()

    @property
    def failures(self):
        return [failed.failure for failed in only(r.AttemptFailed, self.news)]

    @property
    def decisions(self):
        return [failed.decision for failed in only(r.AttemptFailed, self.news)]

    @property
    def warnings(self):
        return [say(noted.warning) for noted in only(r.Noted, self.news)]

    def send(self, *events):
        """Returns the instructions that aren't news. The storage does its part at once."""
        out = []
        for event in events:
            new = self._take(self.machine.handle(event, self.now))
            out += new + self.send(*(m.Committed(manifest_for(c)) for c in only(m.Commit, new)))
            if isinstance(event, m.Report) and event.shard not in (None, SLOW_SHARD):
                out += self.send(m.Staged(event.rank, decode_row(event.row).report))
        return out + self.send(e.Tick()) if self.machine.deadline <= self.now else out

    def wait(self, seconds):
        self.now += seconds
        return self.send(e.Tick())

    def start(self):
        self.send(*(m.Spawned(rank, "node", 100 + rank) for rank in self._ranks))
        return self.join(m.Op.START)

    def join(self, op):
        return self.send(*(m.Join(rank, op) for rank in self._ranks))

    def report(self, number, **settings):
        return self.send(*(report(rank, number, **settings) for rank in self._ranks))

    def reap(self):
        return self.send(*map(m.Gone, self._ranks))

    def _take(self, instructions):
        self.news += [told.news for told in only(e.FromGroup, instructions)]
        orders = [order for order in instructions if not isinstance(order, e.FromGroup | m.Survey)]
        return orders + self.send(m.Surveyed(None)) if only(m.Survey, instructions) else orders
