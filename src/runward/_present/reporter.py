"""Tells what the journal records: all of it in the controller's log, and what matters on screen.

This is the only place where a traceback is printed, and it prints each distinct one once.
"""

import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress

from runward._backends.base import Backend
from runward._core.ranking import has, merit
from runward._model import records as r
from runward._model.checkpoints import CheckpointStatus
from runward._model.exit_codes import Exit
from runward._model.faults import Failure, Fault
from runward._model.jobs import Phase, status_of
from runward._model.reasons import Reason, Text, Why
from runward._model.records import ROOT, Role
from runward._model.reports import Row
from runward._model.spec import TrialSpec
from runward._model.states import State
from runward._model.tasks import TaskFailure
from runward._os import hardware
from runward._present import failures
from runward._present.console import Console
from runward._present.next_step import next_step
from runward._present.reasons import headline, say
from runward._present.views import view_of
from runward._present.views.base import View, progress_of
from runward._present.views.sweep import scored_with
from runward._protocol.controller import Lines, Progress
from runward._store import files
from runward._store.ranking import Ranking
from runward._store.snapshot import Snapshot
from runward._values.keys import config_without_keys
from runward._values.metrics import brief, kinds
from runward._values.words import counted, duration

REDRAW_S = 1.0
PLAIN_PROGRESS_S = 30.0

_ASK_FOR_GPUS = {
    "python": 'tune.with_resources(function, {"gpu": 1}), or a trainer\'s '
    "ScalingConfig(use_gpu=True)",
    "sweep": "--gpus 1",
    "hydra": "hydra.launcher.gpus=1",
    "map": "--gpus 1",
    "Map": "Map(gpus=1)",
}


class Reporter:
    """Words a controller's records for its console, its log and each run's `error.txt`."""

    def __init__(self, snapshot: Snapshot, console: Console, backend: Backend) -> None:
        """The snapshot's tree is the controller's own."""
        self._snapshot, self._console, self._backend = snapshot, console, backend
        self._folder, self._tree = snapshot.folder, snapshot.tree
        self._started_at = time.monotonic()
        self._redraw_at = self._started_at + REDRAW_S / 2
        self._progress_at = self._started_at + PLAIN_PROGRESS_S
        self._has_begun = self._has_checked_gpus = False
        self._earlier = len(self._tree.root.attempts)
        self._told: set[str] = set()
        self._rows: dict[str, Row] = {}
        self._validations: dict[tuple[str, int], tuple[str, float]] = {}
        self._best = _best_score(snapshot)
        self._job_news = ""
        training = self._tree.root.spec.training
        self._is_quiet = bool(training and training.is_quiet)
        self._routine = self._log if self._is_quiet else self._say
        self._first_warnings = list(self._tree.root.warnings)
        self._log_fd = files.open_to_append(self._folder.controller_log)

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, raised: object, *_: object) -> None:
        self._console.erase()
        # After an error the histories may be ahead of the journal.
        if raised is None and self._tree.root.is_terminal:
            took_s = time.monotonic() - self._started_at
            is_well = self._tree.root.state is State.FINISHED and not self._told
            (self._routine if is_well else self._say)(ROOT, self._current_view().closing(took_s))
        elif self._backend.outlives_controller:
            self._say(ROOT, self._current_view().parting())
        os.close(self._log_fd)
        self._console.close()

    def write_errors(self, entries: Sequence[r.Entry]) -> None:
        """Write `error.txt`, before the journal lets anyone know that there is one to read."""
        for entry in entries:
            match entry.record:
                case r.AttemptFailed(failure):
                    title = f"attempt {self._tree[entry.run].attempts[-1].number}"
                case r.ValidationEnded(index, fault=Fault() as fault):
                    failure, title = Failure((fault,)), f"validation {index}"
                case r.TaskFailed(TaskFailure(item=item, fault=Fault() as fault)):
                    failure, title = Failure((fault,)), f"task {item!r}"
                case _:
                    continue
            text = f"=== {title}, {_clock(entry.time)} ===\n{failures.in_full(failure)}\n\n"
            with suppress(OSError):
                files.append(self._folder.of(entry.run).errors, text.encode(errors="replace"))

    def report(self, entries: Sequence[r.Entry]) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._routine(ROOT, self._current_view().opening())
            for warning in self._first_warnings:
                self.warn(warning)
        for entry in entries:
            if self._tree[entry.run].role is Role.ALLOCATION:
                self._tell_of_job(entry.run, entry.record)
            else:
                self._tell(entry.run, entry.record, entry.time)

    def show(self, run: str, display: Lines | Progress) -> None:
        if self._is_quiet:
            return
        if isinstance(display, Lines):
            process = "" if self._tree[run].role is r.Role.WORKER else display.source
            source = f"{'' if run == ROOT else run} {process}".strip()
            label = f"[{source}] " if source else ""
            text = "\n".join(label + line for line in display.lines)
            self._console.echo(text, to_stderr=display.is_stderr)
            return
        self._rows[run] = display.row
        if run == ROOT and not self._console.is_live and time.monotonic() >= self._progress_at:
            self._progress_at = time.monotonic() + PLAIN_PROGRESS_S
            self._say(run, progress_of(display.row))

    def warn(self, text: Text) -> None:
        """Give a warning that is not recorded. Any thread may call this."""
        self._say(ROOT, f"warning: {say(text)}")

    def refresh(self) -> None:
        if (
            self._console.is_live
            and not self._is_quiet
            and (now := time.monotonic()) >= self._redraw_at
        ):
            lines = self._current_view().live(self._rows, now - self._started_at)
            # A sweep of thousands takes a while to sum up, and is redrawn less often.
            self._redraw_at = now + max(REDRAW_S, 50 * (time.monotonic() - now))
            self._console.draw(lines)

    def _tell(self, run: str, record: r.Record, at: float) -> None:
        routine = (
            self._routine if run == ROOT else self._log
        )  # Trials would drown a sweep's console.
        match record:
            case r.Moved(state, reason):
                self._log(run, f"{state}: {say(reason)}" if reason else state)
                self._tell_move(run, state, say(reason))
            case r.Concluded(outcome) if outcome.status == Exit.ABORTED:
                if self._tree[run].state is not State.PREEMPTING:
                    text = f"{say(outcome.message)}; stopping everything"
                    self._say_once(run, text, text) if run == ROOT else self._log(run, text)
            case r.PauseChanged(wanted):
                routine(run, "pause requested; no new attempt will start" if wanted else "resumed")
            case r.Noted(Reason(why=Why.AT_BREAKPOINT) as warning):
                self._redraw_at = math.inf  # The status would be drawn over the prompt.
                self._console.erase()
                self._say(run, say(warning))
            case r.Noted(warning):
                self._say_once(run, say(warning), f"warning: {say(warning)}")
            case r.AttemptStarted(attempt, size=size) if size:
                routine(run, f"attempt {attempt} starts with {counted(size, 'worker')}")
            case r.AttemptStarted(attempt):
                self._log(run, f"attempt {attempt} starts")
            case r.Resizing(reason):
                routine(run, f"resizing {say(reason)}")
            case r.CheckpointRead(checkpoint) if checkpoint:
                has_failed = any(
                    a.failure or a.resized for a in self._tree[run].attempts[self._earlier :]
                )
                known = (kept.manifest for kept in self._tree[run].checkpoints.values())
                found = (each for each in known if each.name == checkpoint)
                text = f"continuing {self._folder.of(run).name} from {checkpoint}"
                text += "".join(f" (report {m.row.report})" for m in found if not m.is_automatic)
                (self._log if has_failed else routine)(run, text)
            case r.WorkersReady() if not self._has_checked_gpus:
                self._has_checked_gpus = True
                self._tell_of_unused_gpus()
            case r.JobChanged(job) if job.id and job.phase is not Phase.ENDED:
                standing = say(status_of(job))
                news = f"job {job.id} {job.phase} {job.reason}"
                (self._log if news == self._job_news else self._say)(run, standing)
                self._job_news = news
            case r.Waiting(reason) if reason == self._tree[run].reason:
                pass  # It is why the run is PAUSED, and is told with that.
            case r.Delayed(reason) | r.Waiting(reason) if reason:
                self._say(run, say(reason))
            case r.AttemptFailed():
                self._tell_failure(run, record)
            case r.TaskFailed(TaskFailure(item=item, fault=Fault() as fault) as failure):
                subject = f"the task {item!r}"
                is_whole = failures.prints_errors()
                text = (
                    failures.told([fault], subject) if is_whole else f"{subject} {headline(fault)}"
                )
                self._say_once(run, failure.kind, text)
            case r.TasksCounted() if (
                not self._console.is_live and time.monotonic() >= self._progress_at
            ):
                self._progress_at, view = time.monotonic() + PLAIN_PROGRESS_S, self._current_view()
                routine(run, f"{view.detail()} {view.progress({})[0]}")
            case r.CheckpointCommitted(manifest):
                self._log(run, f"committed {manifest.name} at report {manifest.row.report}")
            case r.TurnEnded(_, row):
                self._log(run, f"paused by the scheduler at report {row.report}")
            case r.CloneStarted(donor, manifest, mutated=mutated):
                config = brief(config_without_keys(mutated.config), 20)
                self._log(run, f"cloning {donor}'s {manifest.name}, with {config}")
            case r.ValidationStarted(index):
                kept = self._tree[run].checkpoints.get(index)
                name = kept.manifest.name if kept else f"checkpoint {index}"
                self._validations[run, index] = name, at
                routine(run, f"validating {name}")
            case r.ValidationEnded(index, status, metrics, fault):
                name, started_at = self._validations.pop((run, index), (f"checkpoint {index}", at))
                if fault is not None:
                    again = status is CheckpointStatus.PENDING_VALIDATION
                    self._tell_validation_fault(run, f"validation of {name}", fault, again)
                elif status is CheckpointStatus.VALIDATED:
                    routine(
                        run, f"validated {name} in {duration(at - started_at)}: {brief(metrics)}"
                    )
                else:
                    routine(run, f"validation of {name} was cancelled, and stays pending")

    def _tell_of_job(self, run: str, record: r.Record) -> None:
        """What matters of a job that holds nodes is told by the run that waits for them."""
        match record:
            case r.JobChanged(job) if job.id and job.phase is not Phase.ENDED:
                self._log(run, say(status_of(job)))
            case r.Concluded(outcome):
                self._log(run, say(outcome.message))

    def _tell_of_unused_gpus(self) -> None:
        """When the first trial runs, all those that fit beside it have said what they need."""
        training = self._snapshot.training
        if (
            self._tree.root.spec.command and not training.tasks
        ):  # A script that is no trial sees them without asking.
            return
        if not self._backend.policy.is_fixed:
            return  # The workers run elsewhere, on no more than they asked for.
        trials = [trial.spec for trial in self._tree.trials.values()]
        needs = [spec.resources for spec in trials if isinstance(spec, TrialSpec)]
        needs = needs or [training.resources]
        needs += [training.validation.resources] if training.validation else []
        if not any(need.gpus for need in needs) and (found := len(hardware.gpus())):
            how = _ASK_FOR_GPUS.get(
                training.starter if trials or training.tasks else "", "ScalingConfig(use_gpu=True)"
            )
            self.warn(
                f"this machine has {counted(found, 'GPU')}, but the "
                f"{'trials' if trials else 'workers'} have asked for none, so they see none. "
                f"Ask with {how}"
            )

    def _tell_move(self, run: str, state: State, reason: str) -> None:
        if state is State.RESCHEDULING and reason:
            self._say(run, f"could not start: {reason}")
        elif state is State.PREEMPTING and run == ROOT:
            self._say(run, f"got {reason}; the workers may save before they are stopped")
        elif state is State.PAUSED and run == ROOT:
            step = next_step(self._snapshot.of(ROOT)) if self._tree.root.awaits_runs else ""
            self._say(
                run, f"PAUSED: {reason}. Next: {step or f'runward resume {self._folder.handle}'}"
            )
        elif state is State.FINISHED and self._tree[run].role is Role.TRIAL:
            self._tell_finish(run)
        if self._tree[run].is_terminal:
            self._rows.pop(run, None)

    def _tell_finish(self, trial: str) -> None:
        ranking = Ranking(self._snapshot)
        objective, row = ranking.objective, ranking.row(trial) if ranking.objectives else None
        if lacking := [x.metric for x in ranking.objectives if not (row and has(row, x.metric))]:
            given = f"it has {kinds(row.metrics)}" if row and row.metrics else "it has none"
            warning = f"warning: finished without a number for {lacking[0]!r}; {given}"
            self._say_once(trial, "no metric", warning)
        elif objective and row and ranking.repeat == 1 and not self._console.is_live:
            is_scored, value = merit(row, objective)
            if is_scored and value > self._best:
                self._best = value
                best = scored_with(trial, row, [objective], self._snapshot.of(ROOT).trials)
                self._routine(trial, f"best so far, {best}")

    def _tell_failure(self, run: str, failed: r.AttemptFailed) -> None:
        failure, spec = failed.failure, self._snapshot.settings
        is_paused = self._tree[run].pause_wanted
        decided = failures.decided(failed.decision, failure.cause, spec, is_paused=is_paused)
        if failed.decision.restarts and self._restarts_from_top(run):
            decided += " It runs from its top, with the same arguments."
        key = failure.cause.signature
        if not failures.prints_errors():
            text = f"{headline(failure)} (see {self._folder.of(run).errors})"
        elif key in self._told:
            text = f"{headline(failure)}, as before. {decided}"
        else:
            text = f"{failures.cause(failure)}\n{decided}"
        self._say_failure(run, key, text)

    def _say_failure(self, run: str, key: str, text: str) -> None:
        """Children may all fail alike, so only the root's failure is told each time."""
        if run == ROOT:
            self._told.add(key)
            self._say(run, text)
        else:
            self._say_once(run, key, text)

    def _restarts_from_top(self, run: str) -> bool:
        """Whether it is a script that has to find its own checkpoint."""
        history = self._tree[run]
        return bool(history.spec.command) and not history.reads_checkpoints

    def _tell_validation_fault(self, run: str, subject: str, fault: Fault, again: bool) -> None:
        key = f"validation {fault.signature}"
        if not failures.prints_errors():
            text = f"{subject} {headline(fault)} (see {self._folder.of(run).errors})"
        elif again or key in self._told:
            text = f"{subject} {headline(fault)}{'; trying it again' if again else ', as before'}"
        else:
            text = failures.told([fault], subject)
        if again:
            self._say(run, text)
        else:
            self._say_failure(run, key, text)

    def _current_view(self) -> View:
        return view_of(self._snapshot.of(ROOT))  # A snapshot remembers its last report.

    def _say_once(self, run: str, key: str, text: str) -> None:
        (self._log if key in self._told else self._say)(run, text)
        self._told.add(key)

    def _say(self, run: str, text: str) -> None:
        self._log(run, text)
        self._console.write(f"runward: {_about(run)}{text}")

    def _log(self, run: str, text: str) -> None:
        line = f"{_clock(time.time())} {_about(run)}{text}\n"
        with suppress(OSError):
            files.write_all(self._log_fd, line.encode(errors="backslashreplace"))


def _about(run: str) -> str:
    return "" if run == ROOT else f"{run}: "


def _clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def _best_score(sweep: Snapshot) -> float:
    """The best among the trials that have finished. It is greater for better."""
    ranking = Ranking(sweep)
    ranked = ranking.best_first(
        n for n, trial in sweep.trials.items() if trial.state is State.FINISHED
    )
    return merit(ranked[0][1], ranking.objective)[1] if ranked and ranking.objective else -math.inf
