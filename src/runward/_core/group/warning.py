"""A warning of preemption, and how far an attempt's code has acted on it."""

from runward._core.group.messages import Preemption
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.reasons import Text, Why

TIME_LIMIT = Why.TIME_LIMIT_WARNING()
_KILLED_BY_IT = (138, 143)
"""A shell's exit codes for a command that SIGUSR1 or SIGTERM killed."""


class PreemptionWarning:
    """The warning that an attempt has had, if any."""

    def __init__(self) -> None:
        self.signal: Text | None = None
        """Set once the workers have only a while left."""
        self.ranks: set[int] = set()
        self.heard: Text | None = None
        """Set once the code knows of a signal. If it then ends, it may not have done its work."""
        self._is_told = self.is_saved = False

    @property
    def has_come(self) -> bool:
        return bool(self.signal or self.heard)

    def answer(self, left_s: float) -> Preemption | None:
        """For `get_preemption_info()`, which gives a warning until it has led to a checkpoint."""
        if self.signal is None or self.is_saved:
            return None
        self.heard, self._is_told = self.signal, True
        signal = self.signal if isinstance(self.signal, str) else "SIGUSR1"
        return Preemption(signal, tuple(sorted(self.ranks)), left_s)

    def note_checkpoint(self) -> None:
        self.is_saved = self._is_told

    def was_handled_by_program(self, fault: Fault | None) -> bool:
        """For a program that isn't Python and has ended. With no handler, the signal kills it."""
        is_own_exit = fault is None or fault.exit_code not in (None, *_KILLED_BY_IT)
        return self.signal is not None and is_own_exit

    def fault(self, *, has_left: bool) -> Fault:
        why = Why.ENDED_AFTER_WARNING if has_left else Why.PREEMPTED
        return Fault(Kind.PREEMPTED, Exit.PREEMPTED, why(self.signal or self.heard or ""))
