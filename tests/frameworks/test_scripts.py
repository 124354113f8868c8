"""Scripts that were written for torchrun, under `runward run`."""

import json
from pathlib import Path

from runward import runs

# Each rank gets one of the two samples, whose gradients are 1 and 3. A step with their average
# takes 2 off the weight.
WITNESS = """
    import json, os, signal, psutil, torch.distributed as dist

    def step(number, model):
        attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), dist.get_rank()
        (weight,) = model.parameters()
        seen = [attempt, dist.get_world_size(), weight.item(), len(psutil.Process().children())]
        with open(f"steps-{rank}.jsonl", "a") as file:
            print(json.dumps(seen), file=file)
        dist.barrier()
        if (attempt, rank, number) == (0, 1, 2):
            os.kill(os.getpid(), signal.SIGKILL)
        if (attempt, rank, number) == (1, 0, 2) and "WARN" in os.environ:
            signal.raise_signal(signal.SIGTERM)
    """
ACCELERATE = """
    import os, torch, witness
    from accelerate import Accelerator
    from torch.utils.data import DataLoader

    accelerator = Accelerator()
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    loader = DataLoader(torch.tensor([[1.0], [3.0]]))
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    saved = os.listdir("saved") if os.path.isdir("saved") else []
    if done := max(map(int, saved), default=0):
        accelerator.load_state(f"saved/{done}")
    for epoch in range(done, 4):
        for batch in loader:
            witness.step(epoch, model)
            optimizer.zero_grad()
            accelerator.backward(model(batch).sum())
            optimizer.step()
        accelerator.save_state(f"saved/{epoch + 1}")
        accelerator.wait_for_everyone()
    accelerator.end_training()
    """
LIGHTNING = """
    import lightning as L, torch, witness
    from lightning.pytorch.callbacks import ModelCheckpoint
    from torch.utils.data import DataLoader

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1, bias=False)
            torch.nn.init.zeros_(self.layer.weight)

        def training_step(self, batch, batch_idx):
            witness.step(self.global_step, self)
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    if __name__ == "__main__":
        trainer = L.Trainer(max_epochs=4, callbacks=[ModelCheckpoint("saved", save_last=True)])
        trainer.fit(Model(), DataLoader(torch.tensor([[1.0], [3.0]])), ckpt_path="last")
    """
IN_SLURM = {"SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}


def run(lab, script, **env):
    """Returns the attempt and the weight at the start of each step, and the failures."""
    lab.write(WITNESS, "witness.py")
    lab.write(script, "train.py")
    options = ("--name", "r", "--nproc-per-node", 2, "--max-restarts", 1)
    output = lab.cli("run", *options, "train.py", **env).output
    assert "Traceback" not in output
    zero, one = (Path(f"steps-{rank}.jsonl").read_text().splitlines() for rank in (0, 1))
    assert zero == one
    attempts, sizes, weights, children = zip(*map(json.loads, zero), strict=True)
    assert (set(sizes), set(children)) == ({2}, {0})
    failures = [attempt["failure"] for attempt in runs.get("r").export()["attempts"][:-1]]
    return list(zip(attempts, weights, strict=True)), [failure["name"] for failure in failures]


def test_accelerate_trains_as_one_group_and_survives_a_killed_rank(lab):
    steps, failures = run(lab, ACCELERATE)
    assert steps == [(0, 0), (0, -2), (0, -4), (1, -4), (1, -6)]
    assert failures == ["WORKER_LOST"]


def test_so_does_lightning_inside_a_slurm_job_and_a_warning_does_not_finish_it(lab):
    steps, failures = run(lab, LIGHTNING, WARN="1", **IN_SLURM)
    assert steps == [(0, 0), (0, -2), (0, -4), (1, -4), (2, -6)]
    assert failures == ["WORKER_LOST", "PREEMPTED"]


def test_lightning_and_fabric_join_the_group_with_automatic_devices(lab):
    source = """
        import lightning as L

        assert L.Trainer(accelerator="cpu", devices="auto").world_size == 2
        assert L.Fabric().world_size == 2
        assert L.Trainer(devices=1).world_size == 1
        """
    lab.cli("run", "--nproc-per-node", 2, lab.write(source))
