"""From the launcher's settings and a multirun's first batch to a sweep's spec."""

import dataclasses
import itertools
import re
import sys
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from msgspec.structs import replace
from omegaconf import OmegaConf

from runward import tune
from runward._cli.script_layout import Layout
from runward._core.children.search import Config
from runward._core.events import RetryRequested
from runward._core.opening import is_done
from runward._hydra.app import RETURNED, App
from runward._hydra.jobs import Job, JobList
from runward._model.errors import UsageError
from runward._store.code.contents import digest_of
from runward._store.code.frozen import copies
from runward._store.code.pickles import Code
from runward._store.folder import Folder, is_run
from runward._store.intent import Intent
from runward._store.snapshot import Snapshot
from runward._values import omega
from runward._values.fingerprint import digest
from runward._values.metrics import flatten
from runward.backends import Cluster
from runward.runs._elsewhere import see_earlier
from runward.train._backends import (
    Backend,
    backend_spec,
    find_backend,
    origin_of,
    run_folder,
)
from runward.train._experiment import digests_of_variables
from runward.tune._planning import planned_sweep

_PRELOAD = ("runward._hydra.app", "hydra._internal.hydra")


def jobs_of(batch: Sequence[Sequence[str]], context: Any) -> list[Job]:
    parser, jobs = OverridesParser.create(config_loader=context.config_loader), []
    for overrides in batch:
        parsed = parser.parse_overrides(list(overrides))
        jobs.append(Job({each.get_key_element().lstrip("+"): each.value() for each in parsed}))
        jobs[-1].overrides = list(overrides)
    return jobs


def planned(
    app: App, jobs: list[Job], token: str | None, settings: Any, *, is_extension: bool
) -> tuple[Intent, list[Code]]:
    """An extension is a later batch of one multirun, which has heard of earlier failures."""
    [source] = origin_of(sys.path, portable=False, snapshot=True)[1]
    configs = [path for path in source.configs if path.endswith((".yaml", ".yml"))]
    sweeper = app.config.hydra.sweeper
    constants = _constants(app.config, jobs)
    constants |= _variables([repr(constants), repr(jobs), *map(_text_of, configs)])
    backend, resources = _placed(settings)
    metrics, modes = _objectives(sweeper)
    limit = settings.max_concurrent
    config = tune.TuneConfig(
        metric=metrics or None,
        mode=modes or None,
        search_alg=JobList(jobs, constants, token),
        # No more run at once than a batch has, so a cluster is asked for no more.
        max_concurrent_trials=len(jobs) if token and limit is None else limit,
    )
    given = settings.allow_changes, settings.after or (), settings.tags or ()
    allowed, after, tags = (list(each) if omega.is_config(each) else each for each in given)
    run_config = tune.RunConfig(
        backend=backend,
        failure_config=tune.FailureConfig(
            settings.max_restarts, hang_timeout_s=settings.hang_timeout
        ),
        allow_changes=allowed,
        fresh=settings.fresh,
        after=after,
        tags=tags,
    )
    if settings.name is None:
        folder = _unnamed(app.config, constants, [*source.modules, *configs], backend)
    else:
        folder = run_folder(settings.name, None, "", backend)
    trainable = tune.with_resources(app, resources)
    intent, code = planned_sweep(trainable, {}, config, run_config, folder, "hydra", _PRELOAD)
    return replace(intent, errored="keep") if is_extension else intent, code


def is_on_host(settings: Any) -> bool:
    return isinstance(backend := find_backend(settings.backend), Cluster) and bool(backend.host)


def _placed(settings: Any) -> tuple[Backend, dict[str, float]]:
    backend = find_backend(settings.backend)
    layout = Layout(
        nnodes="1",
        memory=settings.memory,
        time_limit=settings.time,
        queue=settings.queue,
        account=settings.account,
        qos=settings.qos,
        directives=tuple(settings.directives),
        setup=tuple(settings.setup),
    )
    if not isinstance(backend, Cluster) and (given := _for_scheduler(settings)):
        raise UsageError(
            f"hydra.launcher.{given} needs a cluster: add hydra.launcher.backend=slurm"
        )
    need, changes = layout.fitted_to(backend)
    changes.pop("workers_per_node", None)
    changes |= {"max_jobs": settings.max_jobs} if settings.max_jobs is not None else {}
    resources = {
        "cpu": settings.cpus,
        "gpu": settings.gpus,
        "memory": (need.memory_mb or 0) * 2**20,
    }
    return dataclasses.replace(backend, **changes), resources


def _for_scheduler(settings: Any) -> str | None:
    names = ("time", "queue", "account", "qos", "max_jobs", "directives", "setup")
    names += ("memory",) * (settings.backend == "local")
    return next((name for name in names if getattr(settings, name)), None)


def _objectives(sweeper: Any) -> tuple[list[str], list[Any]]:
    """Optuna's sweeper says what is better. The basic one doesn't."""
    direction = sweeper.get("direction") if "direction" in sweeper else []
    directions = (
        direction
        if isinstance(direction, Sequence) and not isinstance(direction, str)
        else [direction]
    )
    modes = [str(getattr(each, "name", each))[:3] for each in directions]
    return [RETURNED] if len(modes) == 1 else [
        f"{RETURNED}/{at}" for at in range(len(modes))
    ], modes


def _constants(config: Any, jobs: list[Job]) -> Config:
    """A change in these makes another experiment, as one in a search space does."""
    swept = {
        key.lstrip("~").rpartition("@")[2].replace(".", "/") + "/" for job in jobs for key in job
    }
    written: Any = OmegaConf.to_container(config, enum_to_str=True)
    return {
        name: value
        for name, value in flatten(written).items()
        if not f"{name}/".startswith(("hydra/", *swept))
    }


def _variables(texts: Sequence[str]) -> Config:
    """The environment variables that configs read, which are part of them."""
    names = {name for text in texts for name in re.findall(r"\$\{\s*oc\.env:\s*(\w+)", text)}
    return {f"${name}": text.lstrip("#")[:8] for name, text in digests_of_variables(names).items()}


def _text_of(path: str) -> str:
    return (copies.read(path) or b"").decode(errors="replace")


def _unnamed(config: Any, constants: Config, files: Sequence[str], backend: Backend) -> Folder:
    """The same command goes on with a sweep that it left unfinished, if its files are the same."""
    code = sorted((path, digest_of(path) or "") for path in files)
    search = OmegaConf.to_container(config.hydra.sweeper, enum_to_str=True)
    mark = digest(repr([code, constants, search, list(config.hydra.overrides.task)]))[-6:]
    stem = f"{config.hydra.job.name}-{mark}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    folders = (run_folder(name, None, "", backend) for name in names)
    return next(folder for folder in folders if not _has_ended_well(folder, backend))


def _has_ended_well(folder: Folder, backend: Backend) -> bool:
    see_earlier(folder, backend_spec(backend))
    return is_run(folder.path) and is_done(Snapshot.read(folder).tree, RetryRequested(True))
