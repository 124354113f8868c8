"""The view of a batch job."""

from typing import Any

from runward._core.job.arrays import exit_statuses
from runward._core.task_queue import ranges_of
from runward._model.jobs import status_of
from runward._model.spec import ClusterSpec, JobSpec
from runward._model.states import State
from runward._present.reasons import headline, say, spans
from runward._present.views.base import Fact, View


class JobView(View):
    """Words a batch job: where it stands in the queue, and where its outputs are."""

    def export_fields(self) -> dict[str, Any]:
        cluster, polled_at = self._cluster, self.snapshot.polled_at
        fields: dict[str, Any] = {
            "scheduler": cluster.scheduler,
            "host": cluster.host,
            "polled_at": polled_at,
        }
        if statuses := exit_statuses(self.run.attempts):
            fields["array"] = [{"task": task, "exit_status": x} for task, x in statuses.items()]
        return fields

    @property
    def _cluster(self) -> ClusterSpec:
        assert isinstance(self.run.spec, JobSpec)
        return self.run.spec.cluster

    def _activity(self) -> str:
        return "; ".join(filter(None, [self._job_activity(), say(self.run.reason)]))

    def _job_activity(self) -> str:
        run = self.run
        attempt, failed = run.open_attempt, run.last_failed
        job = attempt.job if attempt else None
        if run.outcome is not None:
            if job and run.success:
                return f"job {job.id} succeeded, cancelling any duplicates"
            return (
                f"cancelling job {job.id or ''}".strip() if job else "job ended, retrieving outputs"
            )
        if failed and failed.failure and (failed is attempt or run.state is State.RESTARTING):
            return f"submitting it again: {headline(failed.failure)}"
        if job is None or job.id is None:
            return "being submitted" if job and job.sent else "not yet submitted"
        return say(status_of(job))

    def _starting(self) -> str:
        cluster, job = self._cluster, self.run.open_attempt and self.run.job
        where = cluster.scheduler + (f" on {cluster.host}" if cluster.host else "")
        if job and job.sent:
            return f"adopting {self.folder.name}, which was submitted to {where} before"
        return f"submitting {self.folder.name} to {where}"

    def _own_facts(self) -> list[Fact]:
        folder, found = self.folder, self._restarts()
        ids = [attempt.job.id for attempt in self.run.attempts if attempt.job and attempt.job.id]
        found += [("job", ", ".join(ids[-5:]))] if ids else []
        found += self._array()
        found += [("outputs", str(folder.outputs))] if folder.outputs.exists() else []
        return found + ([("log", f"runward logs {folder.handle}")] if folder.logs.exists() else [])

    def _array(self) -> list[Fact]:
        statuses, found = exit_statuses(self.run.attempts), list[Fact]()
        for status in sorted({*statuses.values()}, key=lambda each: (each is None, each)):
            tasks = spans(ranges_of(task for task in statuses if statuses[task] == status))
            unended = "running or cut short" if self.run.open_attempt else "cut short"
            how = (
                unended
                if status is None
                else f"exited with status {status}"
                if status
                else "succeeded"
            )
            found.append(("" if found else "tasks", f"{how}: {tasks}"))
        return found
