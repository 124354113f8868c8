import functools
import math
import os
import re
import threading

import pytest

from runward import train
from runward.backends import Local
from runward.train import (
    CheckpointConfig,
    DataParallelTrainer,
    FailureConfig,
    RunConfig,
    ScalingConfig,
    ValidationConfig,
    ValidationTaskConfig,
)
from runward.train.torch import TorchConfig, TorchTrainer
from tests.train.kit import fit


async def asynchronous(argument):
    pass


def trainer(**keywords):
    return DataParallelTrainer(lambda: None, **keywords)


BAD = {
    "num_workers must be a whole number of at least 1, not 0": lambda: ScalingConfig(0),
    "num_workers must be a whole number of at least 1, not 1.5": lambda: ScalingConfig(1.5),
    "is backwards": lambda: ScalingConfig((4, 2)),
    "did you mean 'num_workers'?": lambda: ScalingConfig(num_worker=2),
    "use_gpu must be True or False": lambda: ScalingConfig(use_gpu="yes"),
    "use_gpu is False, but": lambda: ScalingConfig(resources_per_worker={"GPU": 1}),
    "not 'TPU'": lambda: ScalingConfig(resources_per_worker={"TPU": 1}),
    "whole GPUs or part of one": lambda: ScalingConfig(1, True, {"GPU": 1.5}),
    "CUDA_VISIBLE_DEVICES": lambda: ScalingConfig(accelerator_type="A100"),
    "num_to_keep must be": lambda: CheckpointConfig(num_to_keep=0),
    "must be 'max' or 'min'": lambda: CheckpointConfig(checkpoint_score_order="best"),
    "checkpoint_frequency must be": lambda: CheckpointConfig(checkpoint_frequency=-1),
    "max_failures must be": lambda: FailureConfig(max_failures=-2),
    "retry_on takes exception types": lambda: FailureConfig(retry_on=["OSError"]),
    "hang_timeout_s must be": lambda: FailureConfig(hang_timeout_s=math.nan),
    "fn must be a function": lambda: ValidationConfig("validate"),
    "too many positional arguments": lambda: ValidationConfig(lambda: None),
    "unexpected keyword argument 'split'": lambda: ValidationConfig(
        lambda checkpoint: {}, ValidationTaskConfig({"split": "test"})
    ),
    "validation function can't be async": lambda: ValidationConfig(asynchronous),
    "max_in_flight must be": lambda: ValidationConfig(print, max_in_flight=0),
    "timeout_s must be": lambda: ValidationTaskConfig(timeout_s=0),
    "must be a plain URL": lambda: RunConfig(storage_path="s3://key:secret@bucket/runs"),
    "Protocol not known: s4": lambda: RunConfig(storage_path="s4://bucket/runs"),
    "storage_path must be a path": lambda: RunConfig(storage_path=3),
    "failure_config must be a FailureConfig": lambda: RunConfig(failure_config={"a": 1}),
    "there is no scheduler 'moon'": lambda: trainer(run_config=RunConfig(backend="moon")).fit(),
    "backend must be a name": lambda: RunConfig(backend=3),
    "grace_period_s must be": lambda: Local(grace_period_s=-1),
    "start_method must be": lambda: Local(start_method="forkserver"),
    "must be a function, not None": lambda: DataParallelTrainer(None),
    "must take a config or nothing": lambda: DataParallelTrainer(lambda a, b: None),
    "training function can't be async": lambda: DataParallelTrainer(asynchronous),
    "or a generator": lambda: DataParallelTrainer(lambda: (yield)),
    "train_loop_config must be a dict": lambda: trainer(train_loop_config=[1]),
    "scaling_config must be a ScalingConfig": lambda: trainer(scaling_config=2),
    "load the data in the training function": lambda: trainer(datasets={}),
    "reuse the run's name": lambda: TorchTrainer(print, resume_from_checkpoint=None),
    "has no argument 'init_method'": lambda: TorchConfig(init_method="tcp"),
    "give a local folder": lambda: train.Result.from_path("run", storage_filesystem="s3"),
    "path can't be empty": lambda: train.Checkpoint(""),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_argument_gets_one_clear_error_and_starts_nothing(lab, message):
    with pytest.raises(ValueError, match=re.escape(message)) as caught:
        BAD[message]()
    assert "\n" not in str(caught.value)
    assert caught.value.__context__ is None or caught.value.__suppress_context__
    assert list(lab.storage.glob("*")) == []


@pytest.mark.parametrize(
    "name", ["", ".", "..", "a/b", "../up", "/abs", "a\nb", " a", "x" * 201, 7]
)
def test_a_name_is_one_path_component(name):
    with pytest.raises(ValueError, match="a run's name can't be"):
        RunConfig(name=name)


def test_an_unusual_name_works_everywhere(lab):
    name = "-é [red] $x"
    assert fit(lambda: None, name=name).path == str(lab.storage / name)
    assert name in lab.cli("status", "--", name).output


def test_what_cannot_be_pickled_is_named_before_anything_starts(lab):
    lock = threading.Lock()

    class Model:
        def __init__(self):
            self.parts = {"guard": lock}

        def loop(self):
            pass

    model = Model()

    def uses_model():
        return model

    def too_early():
        return lock, later

    for name, function, settings in (
        ("`lock`, used by <lambda>(),", lambda: lock, {}),
        ("`model.parts['guard']`, used by uses_model(),", lambda: uses_model(), {}),
        ("`lock`, used by too_early(),", too_early, {}),
        ("argument 0 of the training function", functools.partial(lambda _: None, lock), {}),
        ("train_loop_config['a'][1]", lambda _: None, {"config": {"a": [0, lock]}}),
        ("`lock`, used by <lambda>(),", lambda: None, {"validate": lambda _: lock}),
    ):
        with pytest.raises(ValueError, match=re.escape(f"{name} is a lock, which can't be pick")):
            fit(function, **settings)
    later = None
    assert not lab.storage.exists()


def test_a_global_that_cannot_be_pickled_is_named(lab):
    program = lab.python(
        """
        from runward import train

        log = open("log.txt", "w")
        train.DataParallelTrainer(lambda: [log.write(x) for x in "ab"]).fit()
        """,
        expect=1,
    )
    assert "`log`, used by <lambda>(), is a TextIOWrapper" in program.output.splitlines()[-1]
    assert program.output.count("Traceback") == 1


def test_a_run_that_could_never_be_placed_leaves_no_folder(lab):
    with pytest.raises(ValueError, match="256 workers at most"):
        fit(lambda: None, 257)
    assert list(lab.storage.glob("*")) == []


def test_storage_that_cannot_be_written_is_one_error(lab):
    lab.write("", "file")
    with pytest.raises(RuntimeError, match="can't write the run's folder"):
        fit(lambda: None, storage_path="file")


def test_a_folder_of_the_users_own_checkpoints_is_not_taken_for_a_run(lab):
    (lab.storage / "run" / "checkpoints" / "precious").mkdir(parents=True)
    with pytest.raises(ValueError, match="choose another name"):
        fit(lambda: None)
    assert os.listdir(lab.storage / "run" / "checkpoints") == ["precious"]
