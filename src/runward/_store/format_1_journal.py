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


def entries(line: bytes) -> list[r.Entry]:
    """A line of a format 1 journal. Its reasons are sentences, which are kept as they are."""
    entry = _ENTRY.decode(line)
    records = [record := entry.record]
    match record:
        case r.Opened(spec, outcome=outcome):
            records = [replace(record, outcome=outcome and _outcome(outcome))]
            if entry.run != r.ROOT:  # A child's kind was all that told its role.
                role = r.Role.TRIAL if isinstance(spec, TrialSpec) else r.Role.ALLOCATION
                records = [replace(records[0], parent=r.ROOT, role=role)]
        case r.Concluded(outcome):
            records = [r.Concluded(_outcome(outcome))]
        case r.AttemptStarted():  # An attempt was taken to read the latest checkpoint.
            if checkpoint := msgspec.json.decode(line)["record"].get("checkpoint"):
                records.append(r.CheckpointRead(checkpoint))
    return [replace(entry, record=each) for each in records]


def _outcome(outcome: Outcome) -> Outcome:
    found = isinstance(outcome.message, str) and _VALIDATIONS_FAILED.fullmatch(outcome.message)
    if found and outcome.status == Exit.SUCCESS:
        return replace(outcome, message=Why.VALIDATIONS_FAILED(found[1], count=int(found[2])))
    return outcome
