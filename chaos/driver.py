"""Sees one run to its end, killing its processes on the way.

The seed fixes the victims, the kinds of moment and the delays. Where the run has got to by then
depends on the machine, so one seed explores a little more each time.
"""

import time
from collections import Counter
from dataclasses import dataclass, field

from chaos.checks import TERMINAL, Violation, check_status, pending, require
from chaos.subject import kill

VICTIMS = {
    "rank": 40,
    "validation": 20,
    "fork server": 12,
    "agent": 12,
    "controller": 13,
    "everything": 3,
}
MOMENTS = {"in training": 55, "in a commit": 30, "in start-up": 15}
PATIENCE_S = 120
BLOWS_TO_A_VALIDATION = 2
"""One that is lost a third time fails, as it should, and retention then differs."""


@dataclass
class Tally:
    victims: Counter = field(default_factory=Counter)
    moments: Counter = field(default_factory=Counter)
    counts: Counter = field(default_factory=Counter)


class Driver:
    def __init__(self, subject, reference, random, tally):
        self._subject, self._reference = subject, reference
        self._random, self._tally = random, tally
        self._blows = Counter()
        self._export = subject.export()
        self._reopening = False
        """A new controller has been started, and the run still shows how the last one ended."""

    def run(self, faults):
        """Returns once the run has finished, which may be before all the faults are spent."""
        self._subject.fit()
        try:
            while self._tally.victims.total() < faults and not self._finished:
                self._strike(self._choose(VICTIMS), self._choose(MOMENTS))
            self._watch(lambda: False)
            code = self._subject.controller.wait(PATIENCE_S)
            require(code in (0, -9), f"the controller of a FINISHED run exited with {code}")
        finally:
            self._subject.clear_up()

    @property
    def _finished(self):
        return self._export["status"] == "FINISHED"

    def _choose(self, weights):
        return self._random.choices(list(weights), list(weights.values()))[0]

    def _strike(self, victim, moment):
        self._await(moment, victim)
        self._watch(lambda: self._kill(victim))
        if self._finished:
            return
        self._subject.note(f"killed: {victim}, {moment}")
        self._tally.victims[victim] += 1
        self._tally.moments[moment] += 1
        if victim in ("controller", "everything"):
            self._mourn(strays_remain=victim == "everything")
        self._tally.counts["checkpoints read"] += self._reference.check_whole(self._subject)

    def _await(self, moment, victim):
        if moment == "in start-up":  # Of whatever replaces the last victim.
            young = victim in ("rank", "validation")
            time.sleep(self._random.uniform(0, 0.01 if young else 0.3))
            return
        latest = self._latest()
        self._watch(lambda: self._latest() > latest or self._is_draining())
        if moment == "in training":
            time.sleep(self._random.uniform(0, 0.04))
            return
        until = time.monotonic() + 0.2
        while not any(self._subject.path.glob("staging/*/*")) and time.monotonic() < until:
            time.sleep(0.0005)

    def _latest(self):
        return max((c["report"] for c in self._export["checkpoints"]), default=0)

    def _is_draining(self):
        return self._export["detail"].startswith("workers done")

    def _kill(self, victim):
        controller, agent, server, workers = self._subject.generations()
        attempt = (self._export["attempts"] or [{"workers": []}])[-1]
        ranks = {worker["pid"] for worker in attempt["workers"]}
        doomed = {
            "rank": [worker for worker in workers if worker.pid in ranks or not ranks],
            "validation": [worker for worker in workers if ranks and worker.pid not in ranks],
            "fork server": server,
            "agent": agent,
            "controller": controller,
            "everything": [*controller, *agent, *server, *workers],
        }[victim]
        if victim in ("rank", "validation") and doomed:
            doomed = [doomed[self._tally.victims.total() % len(doomed)]]
        may_hit_validation = victim not in ("controller", "everything") and any(
            process.pid not in ranks for process in doomed
        )
        if not may_hit_validation:
            return kill(doomed)
        if any(self._blows[name] >= BLOWS_TO_A_VALIDATION for name in pending(self._export)):
            return False
        killed = kill(doomed)
        self._blows.update(pending(self._subject.export()) if killed else [])
        return killed

    def _mourn(self, *, strays_remain):
        """With all their ancestors killed at once, strays are left for the next controller."""
        subject, until = self._subject, time.monotonic() + PATIENCE_S
        subject.controller.wait()
        while not strays_remain and (alive := subject.others()):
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
            time.sleep(0.01)
            self._look()

    def _look(self):
        subject = self._subject
        code = subject.controller.poll()
        self._export = subject.export()
        status = self._export["status"]
        if status == "ERRORED" and code is None and self._reopening:
            return
        self._reopening = False
        check_status(subject, self._export)
        self._tally.counts["statuses read"] += 1
        if status == "PAUSED" and code is None:
            subject.wake()
        elif code is not None and not self._finished:
            require(code == -9 or status == "ERRORED", f"the controller exited with {code}")
            self._tally.counts["resumes"] += 1
            self._blows.clear()
            self._reopening = True
            if subject.exists and self._tally.counts["resumes"] % 2:
                subject.resume()
            else:
                subject.fit()
