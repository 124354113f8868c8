"""How long to wait after a step has failed. All of a job's steps share one count."""

import math
from random import Random

from runward._core.job_steps import Failed, Trouble, Verb
from runward._model.data import Data
from runward._model.reasons import Text, Why, is_for
from runward._model.retry import Backoff


class Wait(Data, frozen=True):
    reason: Text
    delay_s: float
    pauses: bool = False
    """The run is PAUSED meanwhile, and a probe comes before the next try."""


class StepBackoff:
    """Counts the steps that have failed since the job last got any further."""

    def __init__(self, backoff: Backoff, random: Random) -> None:
        self._backoff, self._random = backoff, random
        self.failures = self._full_replies = 0
        self._problem: Text = ""
        self._fullness: Text = ""

    def add(self, verb: Verb, failed: Failed) -> Wait:
        """A wait with no end keeps its first reason, so the journal doesn't grow all the while."""
        backoff, problem = self._backoff, Why.STEP_FAILED(failed.reason, verb=verb.value)
        if failed.trouble is Trouble.LOCKED_OUT:
            return Wait(problem, math.inf, pauses=True)
        if failed.trouble is Trouble.QUEUE_FULL:
            self.failures, self._full_replies = 0, self._full_replies + 1
            is_told = is_for(failed.reason, Why.NO_SUBMITS)
            reason = failed.reason if is_told else Why.QUEUE_FULL(failed.reason)
            self._fullness = self._fullness or reason
            return Wait(self._fullness, backoff.delay_s(self._full_replies, self._random))
        if not backoff.is_spent(self.failures):
            self.failures, self._problem = self.failures + 1, problem
        delay_s = backoff.delay_s(self.failures, self._random)
        if backoff.is_spent(self.failures):
            return Wait(self._problem, delay_s, pauses=True)
        reason = Why.STEP_DELAYED(
            problem, tried=self.failures, tries=backoff.tries, delay_s=delay_s
        )
        return Wait(reason, delay_s)
