"""Sees one run to its end, killing its processes on the way.

The seed fixes the faults, the kinds of moment and the delays. Where the run has got to by then
depends on the machine, so one seed explores a little more each time.
"""

import time
from collections import Counter
from dataclasses import dataclass, field

from chaos.checks import TERMINAL, Violation, check_status, pending, require
from chaos.subject import kill, stop_for

MOMENTS = {"in training": 55, "in a commit": 30, "in start-up": 15}
PATIENCE_S = 120
BLOWS_TO_A_VALIDATION = 2
"""One that is lost a third time fails, as it should, and retention then differs."""
WHOLESALE = {"everything", "every process"}
RACE, STOPPED = "racing commands", "stopped "
UPSETS_FOR_VALIDATIONS = {"node down", "preemption"}


@dataclass
class Tally:
    faults: Counter = field(default_factory=Counter)
    moments: Counter = field(default_factory=Counter)
    counts: Counter = field(default_factory=Counter)


class Driver:
    def __init__(self, subject, reference, random, tally):
        self._subject, self._reference = subject, reference
        self._site, self._random, self._tally = subject.site, random, tally
        self._blows = Counter()
        self._strays = []
        self._export = subject.export()
        self._reopening = False
        """A new controller has been started, and the run still shows how the last one ended."""
        self._has_raced = False
        """Commands have raced since the driver last started a controller."""

    def run(self, faults):
        """Takes faults from the queue until the run has finished."""
        self._subject.fit()
        try:
            while faults and not self._finished:
                if self._strike(faults[0], self._choose(MOMENTS)):
                    faults.popleft()
            self._watch(lambda: False)
            code = self._subject.controller.wait(PATIENCE_S)
            require(
                code in (0, -9) or self._has_raced,
                f"the controller of a FINISHED run exited with {code}",
            )
        finally:
            self._subject.clear_up()

    @property
    def _finished(self):
        return self._export["status"] == "FINISHED"

    def _choose(self, weights):
        return self._random.choices(list(weights), list(weights.values()))[0]

    def _strike(self, fault, moment):
        """Returns whether it landed before the run finished."""
        before, blows = self._tally.faults.total(), fault.split(" + ")
        self._await(moment, fault)
        self._watch(lambda: self._land(blows, in_commit=moment == "in a commit"))
        if self._tally.faults.total() == before:
            return False
        if _ends_controller(blows):
            self._mourn(strays_remain="everything" in blows)
        self._tally.counts["checkpoints read"] += self._reference.check_whole(self._subject)
        return True

    def _await(self, moment, fault):
        if moment == "in start-up":  # Of whatever replaces the last victim.
            young = fault in ("rank", "validation") or fault.startswith(STOPPED)
            time.sleep(self._random.uniform(0, 0.01 if young else self._site.start_up_s))
            self._look()
            return
        latest = self._latest()
        self._watch(lambda: self._latest() > latest or self._is_draining())
        time.sleep(self._random.uniform(0, 0.04))

    def _latest(self):
        return max((c["report"] for c in self._export["checkpoints"]), default=0)

    def _is_draining(self):
        return self._export["detail"].startswith("workers done")

    def _land(self, blows, *, in_commit):
        attempt = (self._export["attempts"] or [{"workers": []}])[-1]
        ranks = {worker["rank"]: worker["pid"] for worker in attempt["workers"]}
        cast = self._subject.cast(ranks)
        known = self._site.upsets | {RACE: self._race}
        upsets = [known[blow] for blow in blows if blow in known]
        victims = [self._pick(cast, blow) for blow in blows if blow in cast]
        sleepers = [self._pick(cast, b.removeprefix(STOPPED)) for b in blows if STOPPED in b]
        doomed = [process for victim in victims for process in victim]
        may_hit_validation = self._may_hit_validation(blows, doomed, cast, ranks)
        worn = any(self._blows[name] >= BLOWS_TO_A_VALIDATION for name in pending(self._export))
        if not all(victims + sleepers) or (may_hit_validation and worn):
            return False
        until = time.monotonic() + 0.1 * in_commit
        while not (committing := self._subject.is_committing) and time.monotonic() < until:
            time.sleep(0.0005)

        def strike():
            return (not doomed or kill(doomed)) and all(upset(self._random) for upset in upsets)

        # Mostly for a few steps, and now and then for longer than a heartbeat.
        stop_s = self._random.uniform(0, 3.0 if self._random.random() < 0.02 else 0.1)
        if not stop_for([each for [each] in sleepers], stop_s, strike):
            return False
        if may_hit_validation:
            self._blows.update(pending(self._subject.export()))
        self._count(" + ".join(blows), committing)
        return True

    def _race(self, random):
        """Whichever process then holds the run is the controller."""
        subject, until = self._subject, time.monotonic() + PATIENCE_S
        if not subject.exists:
            return False
        verbs = random.sample(["pause", "abort", "resume", "resume"], 3)
        racers = {subject.command(verb): verb for verb in verbs}
        holders = [subject.controller, *(racer for racer in racers if racers[racer] == "resume")]
        while True:
            alive = [each for each in {*holders, *racers} if each.poll() is None]
            if len(alive) <= 1 and {*alive} <= {*holders}:
                break
            require(time.monotonic() < until, f"of {verbs}, these never settled: {alive}")
            time.sleep(0.01)
        subject.controller = alive[0] if alive else subject.controller
        self._has_raced = self._reopening = True
        return True

    def _pick(self, cast, blow):
        if blow in WHOLESALE or not cast[blow]:
            return cast[blow]
        return [cast[blow][self._tally.faults.total() % len(cast[blow])]]

    def _may_hit_validation(self, blows, doomed, cast, ranks):
        """In a way that counts against it: one that ends with its controller just starts anew."""
        if _ends_controller(blows) and not self._site.outlives_controller:
            return False
        apart = cast["group"] if self._site.is_cluster else []
        harmless = {*ranks.values(), *(process.pid for process in apart + cast["controller"])}
        is_wide = not UPSETS_FOR_VALIDATIONS.isdisjoint(blows)
        return is_wide or any(process.pid not in harmless for process in doomed)

    def _count(self, fault, committing):
        """By what the run was seen to be doing, which isn't always what was aimed for."""
        if self._export["status"] != "RUNNING":
            moment = "in start-up or backoff"
        elif self._is_draining():
            moment = "in the last validations"
        else:
            moment = "in a commit" if committing else "in training"
        self._subject.note(f"{fault}, {moment}")
        self._tally.faults[fault] += 1
        self._tally.moments[moment] += 1

    def _mourn(self, *, strays_remain):
        """With all their ancestors killed at once, strays are left for the next controller."""
        subject, until = self._subject, time.monotonic() + PATIENCE_S
        subject.controller.wait()
        if self._site.outlives_controller:  # Its jobs go on alone for a while.
            time.sleep(self._random.uniform(0, self._site.start_up_s))
        else:
            self._strays = subject.others() if strays_remain else self._strays
            while alive := [each for each in subject.others() if each not in self._strays]:
                require(time.monotonic() < until, f"these outlived their controller: {alive}")
                time.sleep(0.005)
        status = subject.export()["status"]
        require(status in (None, "UNATTENDED", "PAUSED", *TERMINAL), f"{status} with no controller")
        self._look()

    def _watch(self, condition):
        """Look at the run, and keep it going, until the condition holds or it has finished."""
        until = time.monotonic() + PATIENCE_S
        while not self._finished and not condition():
            if time.monotonic() > until:
                raise Violation(f"the run is stuck: {self._export['detail']}")
            time.sleep(0.02)
            self._look()

    def _look(self):
        subject = self._subject
        code = subject.controller.poll()
        self._export = subject.export()
        status = self._export["status"]
        is_aborted = status == "ABORTED" and (self._has_raced or self._reopening)
        if code is None and (is_aborted or (status == "ERRORED" and self._reopening)):
            return
        self._reopening = False
        alive = subject.others() if status in TERMINAL else []
        if is_aborted and alive:  # A next controller starts its agent before it takes the run over.
            return
        check_status(subject, self._export, alive, may_be_aborted=is_aborted)
        self._tally.counts["statuses read"] += 1
        if status == "PAUSED" and code is None:
            subject.wake()
        elif code is not None and not self._finished:
            is_expected = code == -9 or status == "ERRORED" or self._has_raced
            require(is_expected, f"the controller exited with {code}")
            self._has_raced = False
            self._tally.counts["resumes"] += 1
            if not self._site.outlives_controller:
                self._blows.clear()
            self._reopening = True
            if subject.exists and self._tally.counts["resumes"] % 2:
                subject.resume()
            else:
                subject.fit()


def _ends_controller(blows):
    return "controller" in blows or not WHOLESALE.isdisjoint(blows)
