"""The records of a format 1 journal, in today's form."""

import re

import msgspec
from msgspec.structs import replace

from runward._model import records as r
from runward._model.exit_codes import Exit, Outcome
from runward._model.reasons import Why
from runward._model.spec import TrialSpec

_ENTRY = msgspec.json.Decoder(r.Entry)
_VALIDATIONS_FAILED = re.compile(r"(.*), but (\d+) validations? failed", re.DOTALL)


def old_entry(line: bytes) -> r.Entry:
    """Reasons were sentences, and stay so. A child's kind was all that told its role."""
    old = _ENTRY.decode(line)
    match record := old.record:
        case r.Opened(spec, outcome=outcome):
            record = replace(record, outcome=outcome and _outcome(outcome))
            if old.run != r.ROOT:
                role = r.Role.TRIAL if isinstance(spec, TrialSpec) else r.Role.ALLOCATION
                record = replace(record, parent=r.ROOT, role=role)
        case r.Concluded(outcome):
            record = r.Concluded(_outcome(outcome))
    return replace(old, record=record)


def _outcome(outcome: Outcome) -> Outcome:
    found = isinstance(outcome.message, str) and _VALIDATIONS_FAILED.fullmatch(outcome.message)
    if found and outcome.status == Exit.SUCCESS:
        return replace(outcome, message=Why.VALIDATIONS_FAILED(found[1], count=int(found[2])))
    return outcome
