"""When a node is to blame for a failure, and whether the run then leaves it."""

from msgspec.structs import replace

from runward._model.faults import Fault, Kind
from runward._model.retry import Decision

MOVE_WAIT_S = 30.0
"""A group that is to move restarts where it is if no controller has moved it by then."""


def is_strike(cause: Fault) -> bool:
    """Whether the fault counts against its node. A crash or a hang may be the code's own."""
    return bool(cause.node) and cause.kind is Kind.LOST and (cause.is_hardware or cause.is_external)


def blame(decision: Decision, cause: Fault, *, may_move: bool) -> Decision:
    """A node is bad after one hardware fault, or after two losses."""
    spent = decision.spent
    if not is_strike(cause) or cause.node in spent.bad_nodes:
        return decision
    if not (cause.is_hardware or cause.node in spent.suspects):
        return replace(decision, spent=replace(spent, suspects=(*spent.suspects, cause.node)))
    decision = replace(decision, spent=replace(spent, bad_nodes=(*spent.bad_nodes, cause.node)))
    if may_move and decision.restarts:
        return replace(decision, moves=True, delay_s=MOVE_WAIT_S)
    return decision
