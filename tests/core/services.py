"""A controller's services in memory: its lease, reporter, search driver and checkpoint store."""

from collections import deque

import msgspec

from runward._core import events as e
from runward._core import instructions as i
from runward._core.children.members import Member
from runward._core.group.messages import Shard
from runward._core.tree import RunTree
from runward._core.verdicts import Pause
from runward._model import records as r
from runward._model.reports import Row
from runward._model.spec import Objective, TrialSpec
from runward._store.checkpoints.folder_store import commit_of_copy
from runward._store.code.pickling import dumps
from runward.tune.schedulers import PopulationBasedTraining
from tests.core.kit import word

_CONFIG = dumps({"x": 1})
_ENTRY = msgspec.json.Decoder(r.Entry)


class Killed(Exception):
    """The controller's process has died in the middle of a write."""


class Journal:
    """The lines that controllers have written, and how many of them are safe."""

    def __init__(self):
        self.lines = []
        self.segments = 0
        self.written = 0
        """These outlast a kill."""
        self.flushed = 0
        """These outlast a power cut."""

    def replay(self):
        tree = RunTree()
        for line in self.lines:
            tree.apply(_ENTRY.decode(line))
        return tree

    def lose_tail(self, random):
        safe = random.choice([self.written, self.flushed])
        del self.lines[random.randint(safe, len(self.lines)) :]


class Lease:
    """Takes a `Journal` over, given its tree and the records that open the runs again."""

    standing_aborts = ()

    def __init__(self, journal, tree, openings, now):
        journal.segments += 1
        self._journal, self.segment, self.tree = journal, journal.segments, tree
        self.dies_in_next_write = False
        entries = [r.Entry(run, now, opened) for run, opened in openings]
        self.append(entries)
        self.flush()
        for entry in entries:
            self.tree.apply(entry)

    def check(self):
        pass

    def append(self, entries):
        self._journal.lines += map(msgspec.json.encode, entries)
        if self.dies_in_next_write:
            raise Killed
        self._journal.written = len(self._journal.lines)

    def flush(self):
        self._journal.flushed = self._journal.written


class Reporter:
    """Puts every record's reasons into words, and shows nothing."""

    def write_errors(self, entries):
        pass

    def report(self, entries):
        for entry in entries:
            word(entry.record)

    def show(self, run, display):
        raise AssertionError("no simulated worker prints")


class Search:
    """Runs out after `configs`, and answers in order, and late.

    If trials take turns, each checkpoint ends one, and the real population decides what follows.
    """

    def __init__(self, world, configs):
        self._world, self._configs, self._answers = world, configs, deque()

    def moves(self):
        return [self._answer] if self._answers else []

    def load(self):
        return self._promise()

    def perform(self, run, instruction):
        match instruction:
            case i.ProposeChild(index) if index >= self._configs:
                return self._promise(i.Post(run, e.ChildProposed(None)))
            case i.ProposeChild(index):
                need = msgspec.structs.replace(self._world.spec.training.resources, cpus=1.0)
                return self._promise(
                    i.Post(run, e.ChildProposed(TrialSpec(index, {}, _CONFIG, need)))
                )
            case i.TellResult(name):
                assert self._world.tree[name].is_terminal
                return self._promise(i.Post(run, e.ResultTold()))
            case i.Judge(e.Reported(row, is_saved=True)) if self._world.spec.training.takes_turns:
                return self._promise(i.Post(run, e.Judged(Pause(row.report), row.attempt, row)))
            case i.ChooseTurns(can_grow):
                return self._promise(i.Post(run, e.TurnsChosen(self._turns(can_grow))))
            case i.Judge(e.Reported(Row(attempt))):
                return self._promise(i.Post(run, e.Judged(attempt=attempt)))
            case i.Judge():
                return self._promise()

    def _turns(self, can_grow):
        members = {name: Member.of(name, run) for name, run in self._world.trials.items()}
        population = PopulationBasedTraining(
            quantile_fraction=0.5, hyperparam_mutations={"x": [1, 2]}, synch=self._world.is_synch
        )
        population._plan(Objective("training_iteration", "max"), len(members))
        population._start(0)
        turns = {}
        for turn in population._choose(members, can_grow=can_grow):
            own, donor = members[turn.trial].spec, turn.donor
            turns[turn.trial] = donor and r.CloneStarted(
                donor.name, donor.checkpoint, donor.turns[-1], own, own
            )
        return turns

    def _promise(self, *posts):
        self._answers.append((future := self._world.loop.create_future(), list(posts)))
        return future

    def _answer(self):
        future, posts = self._answers.popleft()
        if not future.cancelled():
            future.set_result(posts)


class Store:
    """One run's checkpoints, on its `Disk`."""

    def __init__(self, world, run):
        self._world, self._run, self._disk = world, run, world.disks[run]

    def in_folder(self, *, is_live):
        assert is_live or (self._run, None) not in self._world.alive, "live files were cleared"
        return self._disk.survey()

    async def gone(self, manifests):
        gone = {manifest.index for manifest in manifests} - self._disk.manifests.keys()
        await self._world.delay()
        return gone

    async def delete(self, manifest):
        assert manifest.index != self._disk.commits[-1].index, "the latest is deleted"
        assert (self._run, manifest.index) not in self._world.alive, "deleted while it is validated"
        self._disk.manifests.pop(manifest.index, None)

    async def copy(self, clone, check_lease):
        await self._world.delay()
        assert clone.manifest.index in self._world.disks[clone.donor].manifests, "deleted too soon"
        self._disk.is_full = False
        manifest = self._disk.commit(commit_of_copy(clone, Shard("copy")))
        await self._world.delay()
        return manifest

    async def forget(self, manifest):
        raise AssertionError(f"{manifest.name} is taken for deleted, and nobody has deleted it")

    async def clear_debris(self, history):
        await self._world.delay()
