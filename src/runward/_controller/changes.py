"""What a person should know when a run is carried on with more or less change than they expect."""

from collections.abc import Iterator

from runward._controller.next_step import anew, resume_sees_fix
from runward._core.history import Histories, live_jobs
from runward._core.metrics import Metrics, brief_value, differs, flatten
from runward._core.records import ROOT
from runward._core.spec import RootSpec, TrainSpec
from runward._store.intent import Intent

MAX_CHANGES = 5


def warnings(intent: Intent, spec: RootSpec, histories: Histories) -> Iterator[str]:
    if (run := histories.get(ROOT)) is None or intent.abort:
        return
    if live_jobs(histories) and spec != run.spec:
        yield (
            "what was submitted before goes on with the earlier code and settings. "
            "To change them, abort the run and start it again"
        )
    if not (isinstance(spec, TrainSpec) and isinstance(run.spec, TrainSpec)):
        return
    if intent.spec is None and run.fatal and not resume_sees_fix(run, run.fatal.cause):
        yield (
            "resume uses the settings and the copy of your program that were saved with the run. "
            f"If you have changed either, {anew(intent.folder, run)}"
        )
    if run.latest and (changes := list(_changes(run.spec.config or {}, spec.config or {}))):
        shown = ", ".join(changes[:MAX_CHANGES] + ["..."] * (len(changes) > MAX_CHANGES))
        yield f"the config has changed since {run.latest.name} was made: {shown}"


def _changes(before: Metrics, after: Metrics) -> Iterator[str]:
    old, new = flatten(before), flatten(after)
    for key, value in old.items():
        if key in new and differs(value, new[key]):
            yield f"{key} from {brief_value(value)} to {brief_value(new[key])}"
