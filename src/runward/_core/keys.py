"""The keys among an experiment's values, and whether a run's spec has any."""

from runward._core.experiment import GRID, Experiment, Part
from runward._model.spec import JobSpec, RootSpec
from runward._values.fingerprint import digest
from runward._values.keys import config_without_keys, script_without_keys

_RUNWARDS_OWN = (Part.CODE, Part.CONTENT, Part.CONTEXT)


def experiment_without_keys(experiment: Experiment, *, digests: bool = True) -> Experiment:
    return {key: text_without_keys(key, text, digests=digests) for key, text in experiment.items()}


def text_without_keys(key: str, text: str, *, digests: bool = True) -> str:
    """With `digests`, a change of what is hidden still makes another text."""
    part, _, name = key.partition(":")
    if part in _RUNWARDS_OWN or not ("'" in text or '"' in text):
        return text

    def hidden(line: str) -> str:
        shown = line if line in (GRID, "''") else config_without_keys(line, name)
        return f"{shown} {digest(line)}" if digests and shown != line else shown

    return "\n".join(map(hidden, text.split("\n")))


def holds_key(spec: RootSpec) -> bool:
    if isinstance(spec, JobSpec):
        values: list[object] = [[*spec.argv]]
        lines = [(spec.script or b"").decode(errors="replace"), *spec.setup]
    else:
        training = spec.training
        if experiment_without_keys(training.experiment) != training.experiment:
            return True
        values = [[*(training.command or ())], [training.config]]
        lines = training.backend.get("setup", [])
    return config_without_keys(values) != values or any(x != script_without_keys(x) for x in lines)
