"""The loop behind `State.batches` and `State.steps`."""

import math
import os
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

from runward._core.group import messages as m
from runward._model.checkpoints import SaveKind, StateSave
from runward._model.errors import UsageError
from runward._os.frames import Closing, why_closed
from runward._values.metrics import freeze
from runward._worker.rendezvous import chosen_seed, is_deliberate
from runward.train._config import ValidationTaskConfig
from runward.train._state import files, parts, sharded
from runward.train._state.checkpointer import Checkpointer
from runward.train._state.feeds import Dealt
from runward.train._state.forking import nothing_trained, parts_named, take_parts, to_go_on_from
from runward.train._state.group import Group
from runward.train._state.progress import Limits, Progress
from runward.train._state.reading import LoaderState, Reading
from runward.train._state.resuming import Resumption, experiment_of
from runward.train._state.seeds import derive, reseed
from runward.train._state.stopwatch import Stopwatch
from runward.train._state.switches import Switches
from runward.train._state.updates import Updates
from runward.train._worker import end_if_done, get_checkpoint, validation_request


class Training:
    """Counts and seeds the steps, and has the parts held and saved between them."""

    def __init__(
        self,
        given: Mapping[str, Any],
        seed: int | None,
        save_every: float | None,
        start_parts: tuple[str, ...] | None = None,
    ) -> None:
        group = self._group = Group()
        session = group.session
        if session and session.state:
            raise UsageError("a run has one State: give it all the parts, and use it in every loop")
        found = sharded.adapted(dict(x for item in given.items() for x in parts.parts_of(*item)))
        seeds, names = zip(*group.gather((chosen_seed(), list(found))), strict=True)
        if odd := {name for own in names for name in own if any(name not in x for x in names)}:
            raise UsageError(f"only some ranks have the part {min(odd)!r}: give it to all")
        if group.is_elastic and any(
            isinstance(x, parts.PartitionedOptimizer) for x in found.values()
        ):
            raise UsageError(
                "a ZeroRedundancyOptimizer's state fits one number of workers, and this group is "
                "elastic. Use a plain optimizer, or shard the model with fully_shard()"
            )
        self._is_alike = None not in seeds and len(set(seeds)) == 1
        usual_seed = derive(self._token() if seeds[0] is None else seeds[0])
        self.progress = Progress(
            usual_seed if seed is None else seed,
            workers=group.size,
            experiment=experiment_of(session) if session else "",
            parts=list(found),
            settings={name: files.numbers_of(part.settings()) for name, part in found.items()},
        )
        self._updates, self._stream = Updates(found, group), LoaderState({})
        ours = Switches(found, self._updates.parameters), self._updates.gradients, self._stream
        found |= dict(zip(files.OURS, ours, strict=True))
        self._stopwatch = Stopwatch()
        self._reading: Reading | None = None
        self._step: Dealt | None = None
        """The step that the user's code is in, or in which the loop was cut short."""
        self._late_error: BaseException | None = None
        self._closing: Closing | None = None
        """How the last loop was closed, unless it ran to its end."""
        self._limits_met: Limits | None = None
        self._resumption: Resumption | None = None
        """Set until the code has come back to the loop that the run goes on in."""
        self._forked_from: str | None = None
        """Set until a fork that goes on from all the parts has begun a step of its own."""
        self._meant_to_train = False
        self._checkpointer: Checkpointer | None = None
        if session is None:
            group.tell("State saves nothing here. To have it saved, start with `runward run`")
        else:
            checkpoint, start = get_checkpoint(), session.launch.spec.start_from
            start = None if session.latest() else start
            if checkpoint and start and start_parts is not None:
                take_parts(checkpoint, start.asked, group, parts_named(found, start_parts))
            elif checkpoint:
                checkpoint = to_go_on_from(checkpoint, start, group) if start else checkpoint
                self._resumption = Resumption(checkpoint, group, found, self.progress.copy())
                self._forked_from = start.asked if start else None
                # Under the same config, another seed of torch's has come from the clock, say.
                is_meant = bool(start or self._resumption.is_changed) and is_deliberate(seeds[0])
                self._go_on_from(self._resumption, takes_seed=seed is not None or is_meant)
            self._checkpointer = Checkpointer(session, group, found, save_every, self._stopwatch)
            self._checkpointer.saved_step = self.progress.step
            self._checkpointer.is_replicated = self._updates.is_replicated
            self._updates.before_update = self._checkpointer.holder.before_update
            session.state = self
        if seed is not None:
            reseed(seed, "start", group.rank)

    def loop(self, loader: Any, micro_batches: int | None, limits: Limits) -> Iterator[Any]:
        progress = self.progress
        if not (reading := self._begin(loader, micro_batches, limits)):
            self._meant_to_train |= 0 not in limits
            return
        while not progress.is_at(limits):
            with closing(reading.epoch(progress, self._stream, self._stopwatch)) as steps:
                for dealt in steps:
                    if (step := self._open(dealt, reading)) is _DROPPED:
                        continue
                    self._stopwatch.opened(dealt.total)
                    try:
                        yield step
                    except GeneratorExit:
                        self._closing = why_closed(sys._getframe())
                        if self._closing is Closing.BREAK:
                            self._leave()
                        raise
                    self._complete(dealt)
                    self._stopwatch.end_step(len(dealt.numbers))
                    self._between_steps()
                    if progress.is_at(limits):
                        break
                else:
                    if progress.epoch + 1 == limits[0]:  # A restart must come back to this loop.
                        self._between_steps(has_left=True)
                    progress.epoch, progress.batch, progress.order = progress.epoch + 1, 0, None
                    continue
            self._between_steps(has_left=True)
        self._limits_met = limits
        self._meant_to_train |= 0 not in limits
        self._end_loop()

    def epoch(self) -> int:
        """With a loop for each epoch, this count is what leaves a fork no loop to enter."""
        self._meant_to_train = True
        return self.progress.epoch

    def report(self, metrics: Mapping[str, Any], validation: bool | ValidationTaskConfig) -> None:
        self._raise_late_error()
        session, frozen = self._group.session, freeze(metrics)
        if not (session and self._checkpointer) or self.is_repeat():
            return
        if self._updates.is_stepping:
            raise UsageError("the optimizer's step was cut short, so the state is not whole")
        request = validation_request(session, validation) if validation else None
        progress = self.progress.copy()
        if self._step and self._has_trained:
            self._advance(progress, self._step)
        else:
            progress.reports_end_steps = False
        self._updates.share_buffers()
        is_in_step = self._step is not None and self._closing is None
        with self._stopwatch.saving():
            self._checkpointer.report(progress, metrics, request, is_in_step)
        end_if_done(session, frozen)

    # For the session.

    @property
    def holds_steps(self) -> bool:
        return bool(self._checkpointer and self._checkpointer.holder.held)

    @property
    def own_files(self) -> StateSave:
        return StateSave(SaveKind.OWN, self.progress.step)

    def is_repeat(self) -> bool:
        return bool(self._resumption and self._resumption.is_repeat())

    def answer_rescue(self, order: m.AskOffer | m.WriteRescue) -> None:
        assert self._checkpointer is not None
        self._checkpointer.holder.answer(order)

    def note_end(self, *, is_clean: bool) -> None:
        assert self._checkpointer is not None
        self._checkpointer.holder.is_idle = True
        if not is_clean:
            return
        if self._forked_from and self._meant_to_train:
            raise nothing_trained(self._forked_from, self.progress.step)
        if self._resumption and not self._forked_from:
            self._resumption.check_not_lost()
        if self._closing is Closing.NEXT and not self._updates.is_accumulating:
            self._leave()
        self._raise_late_error()
        self._checkpointer.wait()

    # The loop's parts.

    def _begin(self, loader: Any, micro_batches: int | None, limits: Limits) -> Reading | None:
        """Returns None if the run has been through this loop before."""
        self._raise_late_error()
        if self._group.is_elastic and not micro_batches:
            raise UsageError(
                "with batches(), each size of an elastic group would train on another batch size. "
                "Use steps(loader, micro_batches=...), which gives the same steps at any size"
            )
        if self._checkpointer:
            self._checkpointer.micro_batches = micro_batches or 0
        progress, resumption, reading = self.progress, self._resumption, self._reading
        if self._step and self._has_trained:
            self._complete(self._step)
        self._step = self._closing = None
        if limits == self._limits_met:
            raise UsageError(
                "this loop would be empty, as epochs and max_steps count from the run's start. For "
                "one more epoch, pass epochs=state.epoch + 1"
            )
        if resumption is None:
            progress.enter_loop(limits, self._group.session.reports if self._group.session else 0)
        elif resumption.passes(limits):
            return None
        else:
            self._resumption = None
            if progress.is_left and limits == progress.limits and not resumption.is_changed:
                self._group.tell(
                    f"the loop was left at step {progress.step}, and stays left unless the config, "
                    "epochs or max_steps is changed"
                )
                self._end_loop()
                return None
            progress.limits, progress.is_left = limits, False
        if not (reading and reading.loader is loader and reading.micro_batches == micro_batches):
            reading = self._reading = Reading(loader, micro_batches, self._group, self._is_alike)
            if self._group.is_elastic and resumption and resumption.is_only_resized(limits):
                reading.check_same_steps(resumption.saved)
            reading.adopt(progress, self._stream)
        self._updates.begin_loop(is_resumed=progress.step > 0, accumulates=bool(micro_batches))
        is_timed = not (micro_batches or self._updates.is_sharded or self._group.size == 1)
        self._stopwatch.begin_loop(self._updates.parameters, ends_at_gradient=is_timed)
        if micro_batches and self._updates.is_sharded:
            self._is_dropped(micro_batches, drops_last=False)
            self._is_dropped((reading.batches or 0) % micro_batches, drops_last=reading.drops_last)
        self._between_steps()
        return reading

    def _open(self, dealt: Dealt, reading: Reading) -> Any:
        """What the loop yields for this step."""
        progress, updates = self.progress, self._updates
        if reading.micro_batches is None:
            step = next(dealt.batches)
            reseed(progress.seed, progress.step, self._group.rank)
        elif updates.is_sharded and self._is_dropped(dealt.total, drops_last=reading.drops_last):
            return _DROPPED
        else:
            step = Step(dealt, updates, self._stopwatch, progress.seed, progress.step)
            updates.is_accumulating = True
            reseed(progress.seed, progress.step, "before")
        self._step, updates.has_stepped, self._forked_from = dealt, False, None
        return step

    def _is_dropped(self, micro_batches: int, *, drops_last: bool) -> bool:
        """Every rank takes part in each forward pass of a sharded model."""
        sizes = self._group.sizes if self._group.is_elastic else [self._group.size]
        if (left_over := micro_batches % (multiple := math.lcm(*sizes))) and not drops_last:
            ranks = next(size for size in sizes if micro_batches % size)
            raise UsageError(
                f"{ranks} ranks can't share {micro_batches} batches in a sharded "
                f"step. Make micro_batches a multiple of {multiple}, and give the "
                "DataLoader drop_last=True to leave an epoch's short last step out"
            )
        return bool(left_over)

    def _complete(self, dealt: Dealt) -> None:
        deque(dealt.batches, maxlen=0)
        self._advance(self.progress, dealt)
        self._step, self._updates.is_accumulating = None, False

    def _advance(self, progress: Progress, dealt: Dealt) -> None:
        assert self._reading is not None
        progress.step, progress.batch = progress.step + 1, progress.batch + dealt.total
        self._reading.note_place(self._stream)

    def _between_steps(self, *, has_left: bool = False) -> None:
        self._updates.share_buffers()
        if self._checkpointer:
            self._checkpointer.between_steps(self.progress, has_left=has_left)
        self._stopwatch.start()

    def _leave(self) -> None:
        """Python would only print an error from a closing generator, so it is raised later."""
        try:
            if self._step and self._has_trained:
                self._complete(self._step)
            self._step, self._updates.is_accumulating = None, False
            self.progress.is_left = self._closing is Closing.BREAK
            self._between_steps(has_left=True)
            self._end_loop()
        except SystemExit as stop:
            os._exit(stop.code if isinstance(stop.code, int) else 1)
        except Exception as error:
            self._late_error = error

    def _end_loop(self) -> None:
        reseed(self.progress.seed, self.progress.step, "after", self._group.rank)

    def _raise_late_error(self) -> None:
        error, self._late_error = self._late_error, None
        if error:
            raise error

    @property
    def _has_trained(self) -> bool:
        """Whether the present step counts, if the user's code goes no further in it."""
        return self._updates.has_stepped or not self._updates.has_optimizer

    def _go_on_from(self, resumption: Resumption, *, takes_seed: bool) -> None:
        now, self.progress = self.progress, resumption.saved.copy()
        seed, is_taken = self._group.gather((now.seed, takes_seed))[0]
        if is_taken and seed != self.progress.seed:
            self._group.tell(f"going on with the new seed, from step {self.progress.step}")
            self.progress.change_seed(seed)
            resumption.follow_new_seed()
        if is_taken:  # Each rank may have given its own.
            self.progress.seed = now.seed
        self.progress.is_finite = True
        for name in ("workers", "experiment", "parts", "settings"):
            setattr(self.progress, name, getattr(now, name))

    def _token(self) -> object:
        """With no seed from the user, one that every rank and every attempt of the run has."""
        if session := self._group.session:
            return session.launch.spec.token, session.launch.run
        return self._group.gather(os.urandom(8))[0]


_DROPPED = object()


class Step:
    """This rank's micro-batches of one step. After the last, the gradient is the group's mean."""

    def __init__(self, dealt: Dealt, updates: Updates, stopwatch: Stopwatch, *keys: int) -> None:
        self._stopwatch = stopwatch
        self._dealt, self._updates, self._keys, self._is_used = dealt, updates, keys, False

    def __len__(self) -> int:
        return len(self._dealt.numbers)

    def __iter__(self) -> Iterator[Any]:
        if self._is_used:
            raise UsageError("a step's batches can be read only once")
        self._is_used = True
        with self._updates.accumulating(self._dealt.total):
            self._stopwatch.start()
            for number, batch in zip(self._dealt.numbers, self._dealt.batches, strict=True):
                reseed(*self._keys, number)
                self._stopwatch.fetched()
                yield batch
                if self._updates.is_sharded:  # Its ranks wait for each other in every layer.
                    self._stopwatch.start()
                self._stopwatch.computed()
        reseed(*self._keys, "after")
