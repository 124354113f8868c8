"""The follow-up job, which takes a run over if all its other jobs end with no controller left."""

import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress

from runward._backends.batch.script import standby_command
from runward._backends.batch.settings import settings_of, token_of
from runward._backends.batch.small_jobs import Environment, cancel_small, submit_small
from runward._model.exit_codes import ExitCode
from runward._model.spec import Spec
from runward._store import files
from runward._store.folder import Folder
from runward._store.standby import StandbyFolder
from runward.schedulers._registry import allocations_of

_changing = threading.Lock()
"""A run may end while a thread still submits its follow-up job."""


class FollowUp:
    """Keeps one such job in the queue."""

    def __init__(self, folder: Folder, spec: Spec, environment: Environment = None) -> None:
        settings = settings_of(spec)
        assert settings is not None
        self._standby, self._settings = StandbyFolder(folder), settings
        self._command = standby_command(settings, folder, token_of(spec))
        self._environment = environment

    def renew(self, after: Sequence[str]) -> ExitCode | None:
        """Have it wait for these jobs. After a refusal, which is returned, the earlier one stays.

        Raises `SchedulerError` or `OSError` for an outage.
        """
        if not allocations_of(self._settings.cluster.scheduler).has_dependencies:
            return None
        with _changing:
            earlier = self._standby.marked("follow-up")
            answer = submit_small(
                self._settings,
                files.make_folder(self._standby.path) / "runward-follow.sh",
                self._command,
                after=after,
                environment=self._environment,
            )
            if not isinstance(answer, str):
                return answer
            self._standby.put("follow-up", answer)
            self._cancel(earlier)
        return None

    def cancel(self) -> None:
        with _changing, suppress(OSError):
            self._cancel(self._standby.marked("follow-up"))

    def _cancel(self, ids: Iterable[str]) -> None:
        if ids := list(ids):
            cancel_small(self._settings, ids, self._environment)
        for id_ in ids:
            self._standby.mark("follow-up", id_).unlink(missing_ok=True)
