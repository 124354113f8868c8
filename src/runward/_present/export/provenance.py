"""The export's account of what made a run's attempts."""

from typing import Any

from runward._model.provenance import Checkout, Environment
from runward._present.provenance import Provenance, provenance_of
from runward._store.snapshot import Snapshot


def export_provenance(snapshot: Snapshot) -> list[dict[str, Any]]:
    return [_made(each) for each in provenance_of(snapshot) if each.attempts]


def _made(made: Provenance) -> dict[str, Any]:
    invocation = made.invocation
    known = (node.environment for node in made.nodes if node.environment)
    environments = list({id(each): each for each in known}.values())
    return {
        "attempts": [attempt.number for attempt in made.attempts],
        "invocation": made.attempts[0].invocation or None,
        "started_by": {
            "command": list(invocation.command),
            "host": invocation.host,
            "cwd": invocation.cwd,
        }
        if invocation and invocation.command
        else None,
        "recorded_at": invocation and invocation.at,
        "snapshot": bool(made.source),
        "git": made.checkout and _git(made.checkout),
        "nodes": [
            {
                "host": node.host,
                "gpus": list(node.gpus),
                "gpu_models": list(node.models),
                "environment": node.environment and environments.index(node.environment),
            }
            for node in made.nodes
        ],
        "environments": list(map(_environment, environments)),
    }


def _git(checkout: Checkout) -> dict[str, Any]:
    is_unsure = checkout.changed_count is None or checkout.filtered
    return {
        "root": checkout.root or None,
        "commit": checkout.commit or None,
        "branch": checkout.branch or None,
        "remote": checkout.remote or None,
        "dirty": bool(checkout.changed_count) or (None if is_unsure else False),
        "changed": list(checkout.changed),
        "untracked": list(checkout.untracked),
        "problem": checkout.problem and checkout.problem.value,
    }


def _environment(environment: Environment) -> dict[str, Any]:
    packages = environment.packages
    return {
        "python": environment.python or None,
        "executable": environment.executable or None,
        "packages": {name: x.version for name, x in packages.items()}
        if environment.python
        else None,
        "package_commits": {name: x.commit for name, x in packages.items() if x.commit},
        "system": environment.system,
        "gpu_driver": environment.gpu_driver or None,
        "variables": environment.variables,
    }
