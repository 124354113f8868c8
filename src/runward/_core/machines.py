"""Which machine drives which kind of run."""

from functools import partial
from random import Random

from runward._core.chain import ChainMachine
from runward._core.children.map import MapMachine, WorkerMachine
from runward._core.children.supervisor import Supervisor
from runward._core.job.machine import JobMachine
from runward._core.machine import Machine
from runward._core.training.machine import TrainingMachine
from runward._core.tree import RunTree
from runward._model.records import Role
from runward._model.spec import JobSpec, MapSpec, SweepSpec, TrainSpec, TrialSpec


def machine_for(tree: RunTree, name: str, random: Random) -> Machine:
    run = tree[name]
    if run.awaits_runs:
        return ChainMachine(run)
    match run.spec:
        case SweepSpec():
            return Supervisor(tree, name, Role.TRIAL, run.spec)
        case MapSpec():
            return MapMachine(tree, run.spec)
        case JobSpec():
            return JobMachine(run, run.spec, random)
        case TrainSpec() | TrialSpec():
            training = tree.training_of(name)
            assert training is not None
            if run.role is Role.WORKER:
                return WorkerMachine(name, run, training, random)
            return TrainingMachine(run, training, random, partial(tree.being_cloned, name))
