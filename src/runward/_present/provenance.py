"""What made a run's attempts, gathered from its journal and its `provenance` folder."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial

from runward._core.history import Attempt
from runward._model.errors import UsageError
from runward._model.provenance import Checkout, Environment, Invocation
from runward._model.records import ROOT, Role
from runward._model.reports import Metrics
from runward._model.spec import JobSpec, RootSpec, Script, Spec, TrialSpec, invocation_of
from runward._store import provenance
from runward._store.snapshot import Snapshot
from runward._values import placeholders
from runward._values.keys import config_without_keys, without_keys
from runward._values.metrics import thaw


@dataclass
class Node:
    """A host that had workers, with one environment. What is None or empty is unknown."""

    host: str
    environment: Environment | None = None
    gpus: dict[str, None] = field(default_factory=dict)
    """The ids of those that its workers were given."""
    models: tuple[str, ...] = ()
    """Of the GPUs that they could see."""


@dataclass
class Provenance:
    """What made some attempts in a row. With no `attempts`, what would make the first."""

    attempts: list[Attempt] = field(compare=False)
    spec: RootSpec | None
    """The root's spec at the time, with the names of the code."""
    command: list[str] | None
    config: Metrics | None
    checkout: Checkout | None
    nodes: list[Node]

    @property
    def invocation(self) -> Invocation | None:
        return invocation_of(self.spec) if self.spec else None

    @property
    def source(self) -> str | None:
        return self.spec.training.origin.source if self.spec and self.spec.training else None


def provenance_of(snapshot: Snapshot) -> list[Provenance]:
    """In order. A sweep's or a map's attempt has the nodes of all its trials or workers."""
    environment = cache(partial(provenance.read, snapshot.folder, kind=Environment))
    checkout = cache(partial(provenance.read, snapshot.folder, kind=Checkout))
    found: list[Provenance] = []
    for attempt, parts in _with_parts(snapshot):
        nodes: dict[tuple[str, str], Node] = {}
        for part in parts:
            for host, name, gpus, models in _hosts_of(part):
                node = nodes.setdefault(
                    (host, name), Node(host, environment(name) if name else None)
                )
                node.gpus |= dict.fromkeys(gpus)
                node.models = max(node.models, models, key=len)
        root, own = specs_of(snapshot, attempt)
        invocation = invocation_of(root) if root else None
        made = Provenance(
            [attempt] if attempt else [],
            root,
            command_of(snapshot, attempt),
            config_without_keys(own.config),
            checkout(invocation.id) if invocation else None,
            [nodes[key] for key in sorted(nodes) if key[1] or _is_alone(key, nodes)],
        )
        if found and found[-1] == made:
            found[-1].attempts += made.attempts
        else:
            found.append(made)
    return found


def of_attempt(snapshot: Snapshot, number: int | None) -> Provenance:
    """By default, of the last."""
    found = provenance_of(snapshot)
    for each in found:
        if any(attempt.number == number for attempt in each.attempts):
            return each
    if number is not None:
        last = snapshot.run.next_attempt - 1
        has = f"its last is {last}" if last else "none has started"
        raise UsageError(f"{snapshot.folder.name} has no attempt {number}: {has}")
    return found[-1]


def specs_of(snapshot: Snapshot, attempt: Attempt | None) -> tuple[RootSpec | None, Spec]:
    """The root's spec and the run's own, as an attempt had them. With no attempt, as they are."""
    run, root = snapshot.run, snapshot.tree.root
    own = (attempt and attempt.ran_with) or run.spec
    given = root.spec_at(attempt.invocation) if attempt else root.spec
    assert not isinstance(given, TrialSpec)
    is_exact = snapshot.folder.run == ROOT and given and invocation_of(given)
    return given, given if given and is_exact else own


def command_of(snapshot: Snapshot, attempt: Attempt | None = None) -> list[str] | None:
    """A script's or a program's command line, with a trial's values filled in and keys hidden."""
    words = _command_as_typed(snapshot, attempt)
    return words and without_keys(words)


def _command_as_typed(snapshot: Snapshot, attempt: Attempt | None) -> list[str] | None:
    root, spec = specs_of(snapshot, attempt)
    if isinstance(spec, JobSpec):
        is_own = snapshot.run.role is not Role.ALLOCATION
        return [*["./script"] * (spec.script is not None), *spec.argv] if is_own else None
    training = (spec.training or (root and root.training)) or snapshot.training
    if not isinstance(task := training.task, Script):
        return None
    if snapshot.run.role is Role.TRIAL:
        own = placeholders.own_values(snapshot.folder.run, snapshot.folder.outputs)
        with suppress(UsageError):  # The trial has failed for the same reason.
            return placeholders.filled(task.argv, thaw(spec.config) | own, task.spellings)
    return list(task.argv)


def _with_parts(snapshot: Snapshot) -> list[tuple[Attempt | None, list[Attempt]]]:
    """Each attempt with itself, and with those of the children that ran its code."""
    own = snapshot.run.attempts
    parts = {attempt.number: [attempt] for attempt in own}
    workers = snapshot.tree.children(snapshot.folder.run, Role.WORKER)
    for child in (*snapshot.trials.values(), *workers.values()):
        for attempt in child.attempts:
            if alike := [each for each in own if each.invocation == attempt.invocation]:
                before = [each for each in alike if each.started_at <= attempt.started_at]
                parts[(before or alike[:1])[-1].number].append(attempt)
    return [(attempt, parts[attempt.number]) for attempt in own] or [(None, [])]


def _hosts_of(
    attempt: Attempt,
) -> Iterator[tuple[str, str, list[str], tuple[str, ...]]]:
    """Each with the name of its environment, and its GPUs' ids and models."""
    gpus: dict[str, list[str]] = {host: [] for host in attempt.nodes}
    for worker in attempt.workers:
        gpus.setdefault(worker.host, []).extend(worker.gpus)
    for host in attempt.job.nodes if attempt.job else ():
        gpus[host] = []
    for host, ids in gpus.items():
        node = attempt.nodes.get(host)
        yield host, node.environment if node else "", ids, node.gpus if node else ()


def _is_alone(key: tuple[str, str], nodes: dict[tuple[str, str], Node]) -> bool:
    """A trial that has only just started is yet to describe a host that others have."""
    return all(other == key or other[0] != key[0] for other in nodes)
