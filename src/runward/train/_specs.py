"""From the user's settings to a spec, and the code files that it names."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from runward._model.errors import UsageError
from runward._model.retry import RetryPolicy
from runward._model.spec import (
    Function,
    Objective,
    Origin,
    Resources,
    RetentionPolicy,
    Script,
    Torch,
    TrainSpec,
    ValidationSpec,
    WithWorkers,
)
from runward._store.checkpoints.remote import check_url
from runward._store.code.contents import with_inputs
from runward._store.code.pickles import Call, Code, Pickled
from runward._store.folder import Folder, is_url
from runward._store.intent import Intent
from runward._values.arguments import cpus_and_gpus, needs, texts
from runward._values.metrics import view
from runward._worker.process_state import ProcessState
from runward.runs._chains import references
from runward.runs._forking import starting_point
from runward.train import _process_state
from runward.train._backends import backend_spec, find_backend, origin_of, runs_here
from runward.train._config import (
    CheckpointConfig,
    FailureConfig,
    ValidationConfig,
    ValidationTaskConfig,
    retry_rules,
)
from runward.train._experiment import of_function, of_start
from runward.train._listeners import callbacks_code, check_detachable
from runward.train._run_config import RunConfig
from runward.train._scripts import with_script
from runward.train._shipping import main_sources, preloads, ship
from runward.train._stopping import rule_for


class Training(msgspec.Struct, frozen=True):
    """What a trainer, or a function given to a tuner, asks for."""

    function: Callable[..., Any] | Script
    config: Any
    """A mapping, or None."""
    resources: Resources
    validation: ValidationConfig | None = None
    torch: Torch | None = None
    trial_key: str | None = None
    candidates: dict[str, Any] = {}
    """What a sweep's space may put into a config: constants, options and functions, by name."""
    saves: bool = False
    """It is a trainable class that can save itself."""
    retry: RetryPolicy | None = None
    """A script's own, in place of the `FailureConfig`'s."""
    is_mapped: bool = False
    """The function takes an item, and may be a class or a built-in."""


def build(
    training: Training, run_config: RunConfig, folder: Folder
) -> tuple[TrainSpec, list[Code]]:
    backend, url = find_backend(run_config.backend), run_config.storage_path
    failures = run_config.failure_config or FailureConfig()
    kept = run_config.checkpoint_config or CheckpointConfig()
    rules, metric = retry_rules(failures), kept.checkpoint_score_attribute
    if not training.saves and (kept.checkpoint_frequency or kept.checkpoint_at_end):
        raise UsageError(
            "checkpoint_frequency and checkpoint_at_end are for a tune.Trainable that has "
            "save_checkpoint: anything else gives its checkpoints to report()"
        )
    on_error = tuple(rule for rule in rules if not isinstance(rule, int))
    retry = ship(on_error, {"retry_on": on_error}) if on_error else None
    stop = None
    if run_config.stop is not None:
        rule = rule_for(run_config.stop, validates=training.validation is not None)
        stop = ship(rule, {"stop": run_config.stop})
    callbacks, placed, name = callbacks_code(run_config), backend_spec(backend), folder.name
    if "site" in placed:
        check_detachable(run_config, "a run on another host")
        name = name.removeprefix(f"{placed['site']['name']}:")
    settings = TrainSpec(
        task=Function(code=""),
        origin=Origin("", (), "", ""),
        retry=training.retry
        or RetryPolicy(
            max_failures=int(failures.max_failures),
            max_preemptions=int(failures.max_preemption_failures),
            exit_codes=tuple(int(rule) for rule in rules if isinstance(rule, int)),
            out_of_memory=any(isinstance(r, type) and issubclass(MemoryError, r) for r in rules),
        ),
        hang_timeout_s=limit(failures.hang_timeout_s),
        retention=RetentionPolicy(
            kept.num_to_keep and int(kept.num_to_keep),
            Objective(metric, kept.checkpoint_score_order) if metric else None,
            frequency=int(kept.checkpoint_frequency),
        ),
        backend=placed,
        storage_url=f"{check_url(str(url))}/{name}" if is_url(url) else None,
        judged=stop is not None,
        saves_on_stop=bool(training.saves) and kept.checkpoint_at_end is not False,
        after=references(run_config.after, folder, placed),
        tags=tuple(run_config.tags),
        is_quiet=run_config.verbose == 0,
        retry_code=retry.name if retry else None,
        stop_code=stop.name if stop else None,
        callbacks_code=callbacks.name if callbacks else None,
    )
    asked = None if run_config.start_from is None else str(run_config.start_from)
    start, held = starting_point(asked, folder, settings, fresh=run_config.fresh)
    spec, code = build_code(
        training, replace(settings, start_from=start), snapshot=backend.snapshot
    )
    return spec, [*code, *held, *filter(None, (retry, stop, callbacks))]


def build_code(
    training: Training, settings: TrainSpec, *, snapshot: bool
) -> tuple[TrainSpec, list[Code]]:
    """Put this training in place of the one in `settings`."""
    function, config = training.function, training.config
    if isinstance(function, Script):
        settings = replace(settings, resources=training.resources)
        spec, files = with_script(
            settings, function, snapshot=snapshot, named=[training.candidates]
        )
        return spec, [*files]
    state = _process_state.taken(is_mapped=training.is_mapped)
    call = Call(
        function,
        {} if config is None else config,
        main_sources(),
        training.is_mapped or takes_config(function),
        training.trial_key,
        tuple(sys.argv),
        state,
    )
    code = ship(call, {"the training function": function, "train_loop_config": config})
    validation, validation_code = _validation(training.validation, state)
    portable = not runs_here(settings.backend)
    named = [*sys.argv[1:], config, training.candidates]
    origin, source = origin_of(
        sys.path,
        portable=portable,
        snapshot=snapshot,
        arguments=named,
        is_sent="site" in settings.backend,
    )
    spec = replace(
        settings,
        task=Function(code.name, training.torch),
        origin=origin,
        resources=training.resources,
        validation=validation,
        preload=preloads(function, code, torch=training.torch is not None),
        config=None if config is None else view(config),
        experiment=of_function(function, config, training.candidates, source, training.is_mapped)
        | of_start(settings),
    )
    return spec, [code, *source, *filter(None, [validation_code])]


def intent_of(folder: Folder, spec: WithWorkers, run_config: RunConfig) -> Intent:
    allowed = run_config.allow_changes
    if not isinstance(allowed, bool):
        allowed = texts("allow_changes", allowed)
    spec = spec.with_training(with_inputs(spec.training, folder))
    return Intent(str(folder.root), spec, allowed=allowed, fresh=run_config.fresh)


def takes_config(function: Callable[..., Any]) -> bool:
    if not callable(function) or isinstance(function, type):
        raise UsageError(f"the training function must be a function, not {function!r:.80}")
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(is_lazy(function) for is_lazy in lazy):
        raise UsageError(
            "the training function can't be async or a generator, since calling it would run "
            "nothing: use asyncio.run() inside it, and report() in place of yield"
        )
    signature = inspect.signature(function)
    for arguments in (["config"], []):
        try:
            signature.bind(*arguments)
        except TypeError:
            continue
        return bool(arguments)
    raise UsageError(f"the training function must take a config or nothing, not {signature}")


def limit(seconds: float | None) -> float | None:
    return None if seconds is None else float(seconds)


def _validation(
    config: ValidationConfig | None, state: ProcessState
) -> tuple[ValidationSpec | None, Pickled | None]:
    if config is None:
        return None, None
    task = config.task_config or ValidationTaskConfig()
    call = Call(
        config.fn,
        task.fn_kwargs or {},
        sources=main_sources(),
        argv=tuple(sys.argv),
        process_state=state,
    )
    code = ship(call, {"the validation function": config.fn, "fn_kwargs": task.fn_kwargs})
    resources = needs(1, cpus_and_gpus("resources", config.resources))
    spec = ValidationSpec(code.name, int(config.max_in_flight), limit(task.timeout_s), resources)
    return spec, code
