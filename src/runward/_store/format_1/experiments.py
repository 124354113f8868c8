"""Format 1 stored no experiment, so its runs are compared by what they did store."""

import json
import re

from runward._core.experiment import SEED, Experiment, Part, of_arguments
from runward._model.spec import Script, Spec, SweepSpec, TrainSpec
from runward._values.fingerprint import fingerprint, settings
from runward._values.metrics import thaw

_CAPTURED = re.compile(r' \(with \w+=[^()"]*\)')
"""What follows a function's name in a config as it is shown. Format 1 had only the name."""


def comparable(earlier: Spec, later: Spec) -> tuple[Experiment, Experiment]:
    old, new = earlier.training, later.training
    assert old is not None
    assert new is not None
    if old.experiment and new.experiment:
        return old.experiment, new.experiment
    # Format 1 showed an OmegaConf config, and a long section, as a short text.
    sections = {key for key, value in (new.config or {}).items() if isinstance(value, dict)}
    unknown = {key for key in sections if isinstance((old.config or {}).get(key), str)}
    before, after = _as_shown(old, unknown), _as_shown(new, unknown)
    if isinstance(earlier, SweepSpec) and SEED in new.experiment:
        before[SEED], after[SEED] = str(earlier.seed), new.experiment[SEED]
    return before, after


def _as_shown(spec: TrainSpec, left_out: set[str]) -> Experiment:
    if isinstance(spec.task, Script):
        script = spec.task.argv[0].rpartition("/")[2]
        return {Part.CODE.key("script"): script} | of_arguments(spec.task.argv[1:])
    config = {key: value for key, value in (spec.config or {}).items() if key not in left_out}
    shown = settings(thaw(json.loads(_CAPTURED.sub("", json.dumps(config)))))
    return {Part.CODE.key("function"): "a function"} | {
        Part.CONFIG.key(name): "an object" if " at 0x" in str(value) else fingerprint(value)
        for name, value in shown
    }
