"""The trainer."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from msgspec.structs import replace

from runward._backends.spawning import early_agent
from runward._model.spec import Torch
from runward._model.states import State
from runward._store.code.pickles import Code
from runward._store.folder import Folder
from runward._store.intent import Intent
from runward._values.arguments import instance, mapping, optional
from runward._values.unsupported import unsupported, unsupported_members
from runward.backends._local import Local
from runward.runs import Run
from runward.runs._result import Result, result_of
from runward.train._backends import find_backend, run_folder
from runward.train._config import ScalingConfig, ValidationConfig, resources_of
from runward.train._listeners import check_detachable, listeners
from runward.train._run_config import RunConfig
from runward.train._specs import Training, build, intent_of, takes_config

LOAD_DATA = "load the data in the training function, and shard it by get_world_rank()"
NOT_IN_TRAINERS = {
    "datasets": LOAD_DATA,
    "dataset_config": LOAD_DATA,
    "backend_config": "use train.torch.TorchTrainer for a process group",
    "metadata": "pass it in train_loop_config",
    "resume_from_checkpoint": "reuse the run's name, or pass the checkpoint in train_loop_config",
}
_SAME_NAME = "call fit() again with the same name and storage_path, which carries the run on"


@unsupported(**NOT_IN_TRAINERS)
@unsupported_members(restore=_SAME_NAME, can_restore=_SAME_NAME)
class DataParallelTrainer:
    """Runs a function on a group of worker processes, and looks after them.

    Args:
        train_loop_per_worker: Takes nothing, or the config. Closures and lambdas work.
        train_loop_config: Given to the function.
        scaling_config: How many workers there are, and what each gets.
        run_config: Where the run lives, and how it is looked after.
        validation_config: How checkpoints are validated.
    """

    _torch: Torch | None = None

    def __init__(
        self,
        train_loop_per_worker: Callable[[], Any] | Callable[[Any], Any],
        *,
        train_loop_config: Mapping[str, Any] | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        validation_config: ValidationConfig | None = None,
    ) -> None:
        takes_config(train_loop_per_worker)
        optional(mapping, "train_loop_config", train_loop_config)
        optional(instance, "validation_config", validation_config, ValidationConfig)
        self._function, self._config = train_loop_per_worker, train_loop_config
        self._scaling = instance("scaling_config", scaling_config or ScalingConfig(), ScalingConfig)
        self._run_config = instance("run_config", run_config or RunConfig(), RunConfig)
        self._validation = validation_config
        self._unfinished: Folder | None = None

    def fit(self) -> Result:
        """Train, and return once every validation has settled.

        If a run of this name exists, it is carried on from its last checkpoint with this code.
        So is one that this trainer left unfinished. Another experiment's run is refused.

        Raises:
            TrainingFailedError: If the run ends ERRORED, or is aborted from elsewhere.
            KeyboardInterrupt: After Ctrl-C, once everything has been stopped.
        """
        with (
            early_agent()
            if type(find_backend(self._run_config.backend)) is Local
            else nullcontext() as token
        ):
            from runward._controller.main import run_controller

            intent, code = self._prepare()
            ending = run_controller(replace(intent, token=token), code, listeners(self._run_config))
        if ending.snapshot.run.state is State.FINISHED:
            self._unfinished = None
        if ending.interrupted:
            raise KeyboardInterrupt
        result = result_of(ending.snapshot)
        if result.error is not None:
            raise result.error
        return result

    def start(self) -> Run:
        """Like `fit`, with the controller in the background, where it outlives this process."""
        from runward._controller.main import detach

        check_detachable(self._run_config)
        intent, code = self._prepare()
        detach(intent, code)
        self._unfinished = None
        return Run(intent.folder)

    def _training(self) -> Training:
        resources = resources_of(self._scaling)
        return Training(self._function, self._config, resources, self._validation, self._torch)

    def _prepare(self) -> tuple[Intent, list[Code]]:
        config = self._run_config
        folder = self._unfinished or run_folder(
            config.name, config.storage_path, "train", config.backend
        )
        self._unfinished = folder
        spec, code = build(self._training(), self._run_config, folder)
        return intent_of(folder, spec, config), code
