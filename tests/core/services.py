"""A controller's services in memory: its lease, reporter, search driver and checkpoint store."""

from collections import deque

import msgspec

from runward._core import events as e
from runward._core import instructions as i
from runward._core.tree import RunTree
from runward._model import records as r
from runward._model.reports import Row
from runward._model.spec import TrialSpec
from tests.core.kit import word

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
    """Lets every trial go on, and runs out after `configs`. It answers in order, and late."""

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
                return self._promise(i.Post(run, e.ChildProposed(TrialSpec(index, {}, b"", need))))
            case i.TellResult(name):
                assert self._world.tree[name].is_terminal
                return self._promise(i.Post(run, e.ResultTold()))
            case i.Judge(Row(attempt)):
                return self._promise(i.Post(run, e.Judged(attempt=attempt)))
            case i.Judge():
                return self._promise()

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

    async def forget(self, manifest):
        raise AssertionError(f"{manifest.name} is taken for deleted, and nobody has deleted it")

    async def clear_debris(self, history):
        await self._world.delay()
