"""Finding a cluster by its name, and reading the settings that jobs and training share."""

import os
import re
from collections.abc import Sequence
from typing import Any

from runward._batch.runner import scheduler_for
from runward._model.errors import UsageError
from runward._values.arguments import closest, texts
from runward.backends import Cluster, Local
from runward.backends._cluster import cluster_spec, seconds
from runward.backends._named import named_clusters, where_named
from runward.schedulers import Request
from runward.schedulers._registry import UnknownSchedulerError

_OPENS = re.compile(r"(?:^|[;&|])\s*(?:if|for|while|until|case)\s|\{$|<<-? *['\"]?\w", re.MULTILINE)
_CLOSES = re.compile(r"(?:^|;)\s*(?:(?:fi|done|esac)\b|\})", re.MULTILINE)


def find_cluster(backend: Cluster | Local | str) -> Cluster:
    if isinstance(backend, Cluster):
        return backend
    if not isinstance(backend, str | Local):
        raise UsageError(f"backend must be a Cluster or a name, not {type(backend).__name__}")
    name, named = backend if isinstance(backend, str) else "local", named_clusters()
    if name not in named and (alike := [other for other in named if other.lower() == name.lower()]):
        raise UsageError(f"{where_named()} names {alike[0]!r}, not {name!r}: spell the two alike")
    cluster = named.get(name) or Cluster("direct" if name == "local" else name)
    try:
        scheduler_for(cluster_spec(cluster))
    except UsageError as error:
        if name in named:
            is_unset = isinstance(error, UnknownSchedulerError) and cluster.scheduler == name
            advice = '. Set one, as in scheduler = "slurm"' if is_unset else ""
            raise UsageError(f"runward.toml, [clusters.{name}]: {error}{advice}") from None
        close = closest(name, list(named))
        hint = f"did you mean {close!r}?" if close else ", ".join(named)
        where = where_named() + (f" ({hint})" if hint else "")
        raise UsageError(f"{name!r} is no cluster in {where}, and {error}") from None
    return cluster


def lines_of(name: str, value: str | Sequence[str]) -> tuple[str, ...]:
    """Split one string into its lines. The items of a list stay whole."""
    items = value.split("\n") if isinstance(value, str) else value
    lines = (line.replace("\r\n", "\n").strip() for line in texts(name, items))
    return tuple(line for line in lines if line)


def setup_lines(value: str | Sequence[str]) -> tuple[str, ...]:
    """Split set-up text into commands. Each is run by itself, so its lines must stay together."""
    if not isinstance(value, str):
        return lines_of("setup", value)
    commands = [""]
    for line in value.replace("\r\n", "\n").split("\n"):
        command = commands[-1] = f"{commands[-1]}{line}\n"
        is_open = len(_OPENS.findall(command)) > len(_CLOSES.findall(command))
        if not (is_open or line.rstrip().endswith(("\\", "&&", "|"))):
            commands.append("")
    return lines_of("setup", commands)


def stated(cluster: Cluster, script: bytes | None, raw: tuple[str, ...]) -> Request:
    """Return the settings that the script's directives and the raw ones state."""
    scheduler = scheduler_for(cluster_spec(cluster))
    header = scheduler.header(Request(directives=raw), os.fsdecode(script or b""))
    return scheduler.read_request(header)


def with_inherited(
    cluster: Cluster, settings: dict[str, Any], raw: tuple[str, ...]
) -> tuple[str, ...]:
    """Add to the raw directives what this shell's variables, such as SBATCH_PARTITION, ask for."""
    if cluster.host:
        return raw
    request = Request(**settings, directives=raw)
    return scheduler_for(cluster_spec(cluster))._inherited(os.environ, request) + raw


def as_typed(cluster: Cluster, options: dict[str, Any]) -> dict[str, Any]:
    """Read a command line's `time_limit` and `memory` as the cluster's own commands would."""
    spell = scheduler_for(cluster_spec(cluster))._own_units
    options = options | {k: spell(k, options[k]) for k in ("time_limit", "memory") if options[k]}
    if (options["memory"] or "").startswith("--"):
        return options | {"memory": None, "directives": (*options["directives"], options["memory"])}
    return options


def defaults(cluster: Cluster, own: Request) -> dict[str, Any]:
    """Return the cluster's settings, where the job's own directives leave them open."""
    given = {
        "queue": cluster.queue,
        "account": cluster.account,
        "qos": cluster.qos,
        "time_limit_s": cluster.time_limit and seconds(cluster.time_limit),
    }
    return {key: value for key, value in given.items() if value and not getattr(own, key)}
