"""Code that calls a tracker itself continues its runs, and none is left with a false status."""

from support import eventually
from tests.callbacks.test_stored import kill_controller
from tests.trackers.kit import PRELUDE, sync, written
from tests.trackers.wandb_server import KEY
from tests.train.kit import is_open, open_gate

BOTH = """
import time, mlflow, wandb

first = 1 if train.get_checkpoint() else 0
name = f"rank {rank()} at {time.time()}"
mlflow.start_run(run_name=name)
wandb.init(project="p", name=name)
mlflow.log_param("first", first)
mlflow.log_params({"first": first, "lr": 0.1})
wandb.config.update({"first": first})
mlflow.log_metric("loss", 2 - first, step=first)
wandb.log({"loss": 2 - first})
train.report({}, saved(**{f"rank{rank()}": 1}))
if not first:
    die() if rank() else pass_gate("never")
"""


def test_each_rank_continues_its_own_runs(lab, store, server):
    script = lab.write(PRELUDE + BOTH)
    lab.cli("run", "--name=run", "--nproc-per-node=2", script, **server.env)
    assert sorted(run.name[:6] for run in store.runs) == ["rank 0", "rank 1"]
    for run in store.runs:
        assert (run.status, run.curves) == ("FINISHED", {"loss": [(0, 2), (1, 1)]})
        assert run.params == {"first": "0", "lr": "0.1"}
        assert run.tags["runward.changed.first"] == "1"
    assert sorted(run.name[:6] for run in server.runs.values()) == ["rank 0", "rank 1"]
    for run in server.runs.values():
        assert (run.state, run.settings, run.summary["loss"]) == ("finished", {"first": 1}, 1)
    assert KEY.encode() not in written(lab)


FOLDS = """
import mlflow, wandb

for fold in range(2):
    if not is_open(f"done-{fold}"):
        with mlflow.start_run(run_name=f"fold {fold}"), wandb.init(config={"fold": fold}) as run:
            mlflow.log_metric("fold", fold, step=int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
            run.log({"fold": fold})
            if fold == 1 and not is_open("died"):
                open_gate("died")
                die()
        open_gate(f"done-{fold}")
"""


def test_runs_in_turn_are_not_mixed_when_a_restart_skips_one(lab, store, server):
    lab.cli("run", "--name=run", "--max-restarts=1", lab.write(PRELUDE + FOLDS))
    assert [(run.name, run.status, run.curves["fold"]) for run in store.runs] == [
        ("fold 0", "FINISHED", [(0, 0)]),
        ("fold 1", "FINISHED", [(0, 1), (1, 1)]),
    ]
    found = [(run.settings, run.state, run.summary["fold"]) for run in sync(lab, server)]
    assert sorted(found, key=repr) == [({"fold": 0}, "finished", 0), ({"fold": 1}, "finished", 1)]


TRIALS = """
def work(config):
    import mlflow, wandb

    wandb.init(config=config)
    with mlflow.start_run():
        try:
            mlflow.log_params(config)
            wandb.log({"loss": 1})
            if config["end"] == "error":
                raise ValueError("diverged")
            train.report({"loss": 1})
            pass_gate("never")
        finally:
            wandb.finish()

tune.Tuner(
    work,
    param_space={"end": tune.grid_search(["error", "stop"])},
    run_config=tune.RunConfig(name="grid", stop={"loss": 1}),
).fit()
"""


def test_a_trial_that_fails_or_is_stopped_early_gets_its_true_status(lab, store, server):
    lab.python(PRELUDE + TRIALS, **server.env)
    assert {run.params["end"]: (run.status, run.tags["runward.sweep"]) for run in store.runs} == {
        "error": ("FAILED", "grid"),
        "stop": ("FINISHED", "grid"),
    }
    assert {
        run.settings["end"]: (run.state, run.group, run.curve("loss"))
        for run in server.runs.values()
    } == {"error": ("failed", "grid", [(0, 1)]), "stop": ("finished", "grid", [(0, 1)])}


WAITING = """
import mlflow, wandb

mlflow.log_param("lr", 0.1)
wandb.init(project="p", name="mine")
open_gate("open")
pass_gate("go")
"""


def test_an_abort_with_no_controller_ends_them_and_a_fresh_run_has_new_ones(lab, store, server):
    script, env = lab.write(PRELUDE + WAITING), server.env | {"WANDB_RUN_ID": "chosen"}
    lab.cli("run", "--name=run", "--detach", script, **env)
    eventually(lambda: is_open("open"))
    kill_controller(lab)
    assert (store.statuses, server.runs["chosen"].state) == (["RUNNING"], "running")
    lab.cli("abort", "run", WANDB_NAME="another", **server.env)
    eventually(lambda: not lab.processes())
    assert (store.statuses, server.runs["chosen"].state) == (["KILLED"], "killed")
    assert server.runs["chosen"].name == "mine"

    open_gate("go")
    track = ["--track=mlflow", "--track=wandb"]
    lab.cli("run", "--name=run", "--fresh", *track, script, **server.env)
    assert store.statuses == ["KILLED", "FINISHED", "FINISHED"]
    assert sorted((run.name, run.state) for run in server.runs.values()) == [
        ("mine", "finished"),
        ("mine", "killed"),
        ("run", "finished"),
    ]
    lab.cli("rm", "run", "--yes")
    assert not (lab.storage / "run").exists()


LIGHTNING = """
import lightning, torch
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger

class Model(lightning.LightningModule):
    def __init__(self, is_restart):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.layer(batch).sum() if self.hparams.is_restart else die()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

model = Model(os.environ["TORCHELASTIC_RESTART_COUNT"] == "1")
trainer = lightning.Trainer(max_steps=1, logger=[MLFlowLogger(), WandbLogger()])
trainer.fit(model, torch.utils.data.DataLoader(torch.ones(1, 1)))
"""


def test_lightnings_loggers_continue_their_runs(lab, store, server):
    lab.cli("run", "--max-restarts=1", lab.write(PRELUDE + LIGHTNING), **server.env)
    (run,) = store.runs
    assert (run.status, run.tags["runward.changed.is_restart"]) == ("FINISHED", "True")
    (run,) = server.runs.values()
    assert (run.state, run.settings) == ("finished", {"is_restart": True})


UNDER_A_DRIVER = """
import mlflow, wandb

chosen = mlflow.MlflowClient().create_run("0", run_name="chosen").info.run_id
wandb.init(name="driver")

def work():
    mlflow.start_run(run_name="own")
    mlflow.end_run()
    mlflow.start_run(chosen)
    wandb.init(name="worker")
    if not train.get_checkpoint():
        train.report({}, saved(step=1))
        open_gate("opened")
        pass_gate("deleted")
    die()

try:
    fit(work, max_failures=1)
except train.TrainingFailedError:
    wandb.finish()
"""


def test_deleted_runs_are_replaced_and_only_the_workers_runs_are_failed(lab, store, server):
    program = lab.start_python(PRELUDE + UNDER_A_DRIVER, **server.env)
    eventually(lambda: is_open("opened"))
    store.ask("update runs set lifecycle_stage = 'deleted' where name = 'own'")
    server.deleted.add(server.runs.popitem()[0])
    open_gate("deleted")
    assert "wrong status" not in program.wait(0).output
    assert [(run.name, run.status) for run in store.runs] == [
        ("chosen", "FAILED"),
        ("own", "FINISHED"),
        ("own", "FINISHED"),
    ]
    states = {run.name: run.state for run in server.runs.values()}
    assert states == {"driver": "finished", "worker": "failed"}


def test_a_fresh_run_ends_those_of_the_unattended_run_that_it_moves_aside(lab, store):
    source = "import mlflow; mlflow.start_run(); open_gate('open'); pass_gate('never')"
    lab.cli("run", "--name=run", "--detach", "--track=mlflow", lab.write(PRELUDE + source))
    eventually(lambda: is_open("open") and list(lab.storage.glob("run/trackers/mlflow*.json")))
    kill_controller(lab)
    assert store.statuses == ["RUNNING", "RUNNING"]
    lab.cli("run", "--name=run", "--fresh", lab.write("", "empty.py"))
    assert store.statuses == ["KILLED", "KILLED"]
