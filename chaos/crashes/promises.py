"""What a run's folder must hold, given what its program and the scheduler had been told."""

import json
import pickle
from pathlib import Path
from unittest import mock

from chaos.checks import Violation, require
from chaos.crashes.power import OUTSIDE
from chaos.crashes.subjects import STEPS, VALUE, files_of
from runward import runs
from runward._core.task_queue import positions
from runward._model.errors import RunwardError
from runward._model.tasks import Given
from runward._protocol.mailbox import Mailbox
from runward._store.checkpoints import views
from runward._store.folder import Folder, is_run
from runward._store.metrics import read_rows
from runward._store.snapshot import Snapshot
from runward._store.tasks import results
from runward._store.tasks.log import LogReader
from runward.runs._values import results_of

RUN = "runs/r"


def notes_in(root: Path):
    path = root / OUTSIDE / "notes"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def check(root: Path, code):
    """`code` has the right bytes of each file that the run's `code` folder has ever had."""
    notes, jobs = notes_in(root), list(root.glob(f"{OUTSIDE}/jobs/[0-9]"))
    for claim in root.glob(f"{RUN}/journal/*.claim"):
        segment = claim.with_suffix(".jsonl")
        is_won = segment.exists() or (claim / segment.name).exists()
        is_sound = any(claim.iterdir()) == is_won
        require(is_sound, f"{claim.name} is taken and holds no segment, or could be taken again")
    if not is_run(root / RUN):
        require(not notes and not jobs, "work has begun, but there is no run")
        return
    try:
        snapshot = Snapshot.read(Folder(root / RUN))
        _check_code(snapshot, code)
        _check_jobs(snapshot, jobs, has_begun=bool(notes))
        for name in {words[1] for words in notes if words[0] in ("began", "confirmed")}:
            require(name in snapshot.tree, f"{name} has begun, but is not on record")
            confirmed = [int(words[2]) for words in notes if words[:2] == ["confirmed", name]]
            if snapshot.kind != "job":
                _check_checkpoints(snapshot.of(name), max(confirmed, default=0))
        require(snapshot.status == "FINISHED" or ["finished"] not in notes, "FINISHED was lost")
        if snapshot.kind == "map":
            _check_tasks(snapshot, {int(words[1]) for words in notes if words[0] == "task"})
            return
        for each in snapshot.with_trials():
            if each.status == "FINISHED" and not each.trials:
                _check_results(each)
    except (RunwardError, OSError, ValueError) as error:
        raise Violation(f"the run can't be read: {error!r}") from None


def check_done_once(root: Path):
    """No step that was confirmed is done again, and no attempt of a job runs twice."""
    confirmed, began = {}, []
    for what, *rest in notes_in(root):
        if what == "confirmed":
            confirmed[rest[0]] = int(rest[1])
        elif what == "began":
            began.append(tuple(rest))
            require(int(rest[1]) >= confirmed.get(rest[0], 0), f"{rest[0]} went back to {rest[1]}")
    if Snapshot.read(Folder(root / RUN)).kind == "job":
        require(len(set(began)) == len(began), f"an attempt ran twice: {began}")
        exits = [path.read_text() for path in root.glob(f"{OUTSIDE}/jobs/*.exit")]
        require(exits.count("0\n") <= 1, "a job that had succeeded ran again")


def _check_code(snapshot, code):
    wanted = snapshot.run.spec.code_files - {None}
    for name, data in code.items():
        if name.split("/")[0] in wanted:
            require((snapshot.folder.code / name).read_bytes() == data, f"code/{name} is not whole")


def _check_jobs(snapshot, jobs, has_begun):
    attempts = [attempt for run in snapshot.tree.values() for attempt in run.attempts]
    sent = {attempt.job.token for attempt in attempts if attempt.job and attempt.job.sent}
    for name in (name for job in jobs for name in job.read_text().split()[:1]):
        require(name.rpartition(".")[2] in sent, f"{name} was submitted, but is not on record")
    for name, run in snapshot.tree.live_allocations.items():
        folder = snapshot.folder.of(name)
        require(Mailbox(folder.mailbox).brief, f"{name} can't be adopted")
        if has_begun and len(snapshot.allocations) == 1:
            require(Mailbox(folder.mailbox).news.read(), f"{name}'s agents seem never to have run")
        if run.job and run.job.sent:
            scripts = (folder.job / file for file in ("script", f"attempt-{run.job.attempt}.sh"))
            require(all(path.read_text().endswith("status\n") for path in scripts), "no script")


def _check_checkpoints(snapshot, confirmed):
    """Those that the journal has dropped may be half deleted."""
    run, folder, steps = snapshot.run, snapshot.folder, [0]
    workers = snapshot.training.resources.workers
    for path in folder.manifests.glob("checkpoint_*.json"):
        manifest = json.loads(path.read_bytes())
        if manifest["index"] in run.checkpoints or manifest["index"] >= run.next_index:
            steps.append(step := manifest["row"]["metrics"]["step"])
            whole = Path(folder.locate(manifest["location"]))
            index = views._index(folder, manifest["location"])
            for rank in range(workers):
                for name, text in files_of(rank, step).items():
                    is_own = index and name in index.own.get(rank, {})
                    file = whole / (f".runward-ranks/{rank}/{name}" if is_own else name)
                    require(file.read_text() == text, f"{file} is committed, but isn't whole")
                    if (view := folder.views / f"rank-{rank}" / manifest["name"]).exists():
                        require((view / name).read_text() == text, f"{view} isn't whole")
    require(max(steps) >= confirmed, f"step {confirmed} was confirmed, and is lost")
    reported = {row.metrics["step"] for row in read_rows(folder.metrics(0))}
    require(reported >= {*steps[1:]}, f"the metrics are only those of {reported}")


def _check_tasks(snapshot, begun):
    """Workers may outlast their controller, so its successor must know which tasks they have."""
    lines = (line for _, line in LogReader(snapshot.folder, snapshot.run).read())
    given = {at for line in lines if isinstance(line, Given) for at in positions(line.ranges)}
    require(begun <= given, f"the tasks {begun - given} have begun, but are not on record")
    with mock.patch.object(results, "LAG_S", 0):
        found = results_of(snapshot)
        done = {at for at in found.order if at not in found.failed}
        is_whole = all(pickle.loads(found[at].value) == [at] * 100 for at in done)
    require(is_whole, "a value is recorded, but isn't whole")
    require(snapshot.status != "FINISHED" or len(done) == STEPS, "FINISHED with values missing")


def _check_results(snapshot):
    if snapshot.kind == "job":
        require((snapshot.folder.outputs / "out/a").read_text() == "result\n", "outputs are lost")
        return
    result = runs.get(snapshot.folder.path).result()
    require(result.checkpoint and result.metrics["step"] == STEPS, "FINISHED with no result")
    require(result.return_value == VALUE, "the return value is lost")
    steps = [row.metrics["step"] for row in snapshot.rows()]
    require(steps == list(range(1, STEPS + 1)), f"the metrics are those of {steps}")
