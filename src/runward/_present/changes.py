"""A run that is started again with changes: which are refused, and what a person should know."""

import re
import shlex
from collections.abc import Iterator, Sequence

from runward._core.experiment import (
    GRID,
    Allowed,
    Difference,
    Part,
    differences,
    is_allowed,
    is_edited,
    setting_of,
)
from runward._core.keys import text_without_keys
from runward._core.ownership import Conflict, Refusal
from runward._core.tree import RunTree
from runward._model.errors import UsageError
from runward._model.records import ROOT
from runward._model.spec import RootSpec, Spec, TrainSpec, WithWorkers
from runward._model.states import State
from runward._present.next_step import anew, resume_sees_fix
from runward._store.checkpoints import marker
from runward._store.code.source import has_edited_module, mirror_of
from runward._store.format_1.experiments import comparable
from runward._store.intent import Intent
from runward._values.words import counted

MAX_CHANGES = 5
_DIGEST = re.compile(r" ?#[0-9a-f]{12}")


def changes_of(intent: Intent, tree: RunTree) -> list[Difference]:
    """How the experiment that is asked for differs from the one that has the name."""
    old, new = tree.root.spec if tree else None, intent.spec
    if not isinstance(new, WithWorkers) or not isinstance(old, type(new)):
        return []
    return differences(*comparable(old, new))


def check_changes(intent: Intent, tree: RunTree) -> None:
    found, folder = changes_of(intent, tree), intent.folder
    if intent.spec and tree.live_allocations and intent.spec.awaits != tree.root.spec.awaits:
        raise UsageError(
            f"{folder.name} may still have a batch job, so it can't wait for other runs. First end "
            f"that with: runward abort {folder.handle}"
        )
    if found and tree.live_allocations:
        raise UsageError(
            f"{folder.name} may still have a batch job, which runs another experiment: "
            f"{listed(found)}. Choose another name, or first end it with: "
            f"runward abort {folder.handle}"
        )
    refused = [each for each in found if not is_allowed(each, intent.allowed)]
    if not refused or not tree.has_results:
        return
    assert intent.spec is not None
    assert intent.spec.training is not None
    name, allow, fresh = _options(intent.spec.training, refused, intent.allowed)
    if intent.is_resume and intent.spec.training.starter != "python":
        name, allow, fresh = (
            f"runward {intent.spec.training.starter} {way} ..." for way in (name, allow, fresh)
        )
    raise _choose_one(
        f"{folder.name} has the results of another experiment: {listed(refused)}",
        f"to start a new run, give it another name: {name}",
        f"to carry this run on with the change: {allow}",
        f"to move this run aside, and start anew under its name: {fresh}",
    )


def url_refused(url: str, refusal: Refusal, spec: TrainSpec) -> UsageError:
    name, allow, fresh = _options(spec, refusal.changes)
    return _choose_one(
        marker.told(url, refusal, listed(refusal.changes)),
        f"to start a new run, give it another name or storage_path: {name}",
        f"to start anew under this name, and leave those checkpoints as they are: {fresh}",
        f"if that run's folder is lost, to carry it on with the change: {allow}"
        if refusal.why is Conflict.OTHER_EXPERIMENT
        else f"to carry that run on: runward resume {shlex.quote(refusal.owner.folder)}",
    )


def _options(spec: TrainSpec, refused: Sequence[Difference], allowed: Allowed = False) -> list[str]:
    """Spell the three ways past a refusal: another name, allowing the changes, a fresh start."""
    keys = list(dict.fromkeys(map(setting_of, refused)))
    keys = [*allowed, *keys] if isinstance(allowed, tuple) else keys
    if spec.starter == "hydra":
        allow = "allow_changes=" + (f"[{','.join(keys)}]" if len(keys) <= MAX_CHANGES else "true")
        return [shlex.quote(f"hydra.launcher.{way}") for way in ("name=NEW", allow, "fresh=true")]
    if spec.starter == "map":
        return ["--name NEW", "--allow-change", "--fresh"]
    if spec.starter not in ("python", "Map"):
        allow = " ".join(shlex.quote(f"--allow-change={key}") for key in keys)
        return ["--name NEW", allow if len(keys) <= MAX_CHANGES else "--allow-change", "--fresh"]
    allow = f"allow_changes={keys if len(keys) <= MAX_CHANGES else True}"
    return [
        f"{'Map' if spec.tasks else 'RunConfig'}({way})"
        for way in ("name=...", allow, "fresh=True")
    ]


def _choose_one(cause: str, *ways: str) -> UsageError:
    return UsageError("\n  ".join([f"{cause}. Nothing was changed. Choose one:", *ways]))


def listed(found: Sequence[Difference]) -> str:
    """'lr was 0.1 and is now 0.2; seed is new'."""
    more = [f"and {len(found) - MAX_CHANGES} more"] * (len(found) > MAX_CHANGES)
    return "; ".join([*map(_told, found[:MAX_CHANGES]), *more])


def _told(difference: Difference) -> str:
    subject = {
        Part.CODE: "the {}",
        Part.CONFIG: "the config's {}",
        Part.SPACE: "the search space's {}",
        Part.SEARCH: "the search's {}",
        Part.ARGUMENT: "the argument {}",
        Part.CONTENT: "the file {}",
        Part.CONTEXT: "the {} that starts it",
    }.get(difference.part, "the variable {}")
    subject = subject.format(difference.name)
    key = difference.part.key(difference.name)
    old, new = (_shown(text_without_keys(key, x or "")) for x in (difference.old, difference.new))
    if difference.old is None or difference.new is None:
        value = old or new
        return f"{subject} {'is new' if difference.old is None else 'is gone'} ({value})"
    return f"{subject} was {old} and is now {new}" if old != new else f"{subject} has changed"


def _shown(text: str) -> str:
    first, *values = _DIGEST.sub("", text).split("\n")
    whole = f"{GRID}([{', '.join(values)}])" if values else first
    return whole if len(whole) <= 200 else f"{whole[:100]} ... {whole[-100:]}"


def warnings(intent: Intent, spec: RootSpec, tree: RunTree) -> Iterator[str]:
    if intent.moved_to:
        there = ", on its cluster" * bool(spec.training and spec.training.origin.is_copy)
        yield f"the earlier run of this name is now {intent.moved_to}{there}"
    if (run := tree.get(ROOT)) is None or intent.abort:
        return
    if tree.live_allocations and intent.spec and spec != run.spec:
        yield (
            "what was submitted before goes on with the earlier code and settings. "
            "To change them, abort the run and start it again"
        )
    is_stale = run.fatal and not resume_sees_fix(run, run.fatal.cause)
    if isinstance(spec, TrainSpec) and intent.spec is None and is_stale:
        yield (
            "resume uses the settings and the copy of your program that were saved with the run. "
            f"If you have changed either, {anew(intent.folder, run)}"
        )
    found = changes_of(intent, tree)
    finished = sum(trial.state is State.FINISHED for trial in tree.trials.values())
    done = run.tasks.done if run.tasks else 0
    if found and run.latest:
        yield f"the experiment has changed since {run.latest.name} was made: {listed(found)}"
    elif found and finished:
        yield f"{counted(finished, 'trial')} finished before this change: {listed(found)}"
    elif found and done:
        yield f"{counted(done, 'task')} ended before this change: {listed(found)}"
    elif done and _has_other_code(intent, run.spec, spec):
        yield f"{counted(done, 'task')} ended before the code was edited, and still count"
    elif finished and _has_other_code(intent, run.spec, spec):
        yield f"{counted(finished, 'trial')} finished before the code was edited, and still count"
    elif run.latest and run.state is State.FINISHED and _has_other_code(intent, run.spec, spec):
        assert spec.training is not None
        yield (
            f"{run.latest.name} is from before the code was edited, and the run had finished. "
            f"To train anew with this code: {_options(spec.training, ())[-1]}"
        )


def _has_other_code(intent: Intent, old: Spec, new: RootSpec) -> bool:
    if not (old.training and new.training):
        return False
    if is_edited(*comparable(old, new)):
        return True
    before, now = (mirror_of(x.origin, intent.folder) for x in (old.training, new.training))
    return before is not None and before != now and has_edited_module(before)
