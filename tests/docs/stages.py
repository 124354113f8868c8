"""What a page takes for granted, and what must hold once its blocks have run.

A page that has no entry here runs as it is, in an empty folder.
"""

from typing import NamedTuple


class Stage(NamedTuple):
    before: str = ""
    after: str = ""
    finished: int | None = None
    """How many runs there are in the end. All of them must finish."""
    site: dict[str, str] = {}
    """The reader's own queues, limits and folders, and ours in their place."""
    in_a_worker: bool = False
    """Whether its Python is a script for `runward run`."""


FILES = {
    "train.py": "import os; os.makedirs('model', exist_ok=True); open('model/weights', 'w')",
    "fit.py": "import sys; print('val_loss:', float(sys.argv[2]) / int(sys.argv[4]))",
    "app.py": """
        import hydra

        @hydra.main(version_base=None, config_path=".", config_name="app")
        def main(cfg):
            return cfg.lr

        main()
        """,
    "app.yaml": "{lr: 1, model: small}",
    "job.sh": '#!/bin/bash\n#SBATCH --time=5\necho "$@"',
    "main.py": """
        from runward import train

        train.DataParallelTrainer(
            lambda: None,
            scaling_config=train.ScalingConfig(num_workers=4, use_gpu=True),
            run_config=train.RunConfig("inside", backend="slurm"),
        ).fit()
        """,
    "resnet.py": """
        import os, sys
        from runward import train, tune

        def loop(*_):
            if not os.path.exists("crashed"):
                open("crashed", "w")
                os.kill(os.getpid(), 9)
            train.report({"loss": 0.5})

        callbacks = [train.TensorBoardCallback()] if "--tensorboard" in sys.argv else []
        config = train.RunConfig("resnet", callbacks=callbacks)
        train.DataParallelTrainer(loop, run_config=config).fit()
        if "--sweep" in sys.argv:
            tune.Tuner(loop, run_config=train.RunConfig("my-sweep")).fit()
        """,
    "runward.toml": """
        [clusters.lab]
        scheduler = "slurm"
        host = "cluster"
        """,
    "bin/module": "#!/bin/sh",
    "bin/mail": '#!/bin/sh\necho "$@" >>mailed',
}

SERVERS = {
    "runward dashboard": "curl -fs -o /dev/null http://127.0.0.1:8740/static/style.css",
    "runward export --follow": 'grep -q \'"name": "my-sweep"\' served',
    "tensorboard": "curl -fs http://127.0.0.1:6006/data/runs | grep -q train",
}
"""Commands that never end, and how to tell that each works. What it prints is in `served`."""

_SLURM_SITE = {'queue="gpu"': 'queue="main"', '"4h"': '"1h"', "/scratch/ada/runs": "runs"}

STAGES = {
    ("README.md", "python"): Stage(finished=1),
    ("README.md", "sh"): Stage(before="touch data; echo data > files.txt", finished=5),
    ("callbacks.md", "python"): Stage(
        after='assert open("mailed").read().endswith(" is FINISHED me@example.org\\n")', finished=1
    ),
    ("clusters.md", "python"): Stage(finished=1, site=_SLURM_SITE),
    ("clusters.md", "sh"): Stage(finished=1),
    ("commands.md", "sh"): Stage(finished=1),
    ("errors.md", "python"): Stage(after="assert failure_config.max_failures == 10"),
    ("export.md", "sh"): Stage(
        before="python resnet.py --sweep", after="grep -q ',0.5' resnet.csv", finished=2
    ),
    ("frameworks.md", "sh"): Stage(finished=1),
    ("hydra.md", "sh"): Stage(finished=2),
    ("install.md", "sh"): Stage(after="complete -p runward"),
    ("jobs.md", "python"): Stage(finished=1),
    ("jobs.md", "sh"): Stage(
        after="ls runs/*/outputs/model/weights", finished=2, site={"90m": "30m"}
    ),
    ("monitoring.md", "sh"): Stage(
        before="echo secret >token",
        after="""
            curl -fs -H 'Authorization: Bearer secret' http://127.0.0.1:8740/metrics
            ls alerts.yml grafana.json
            """,
        site={"~/.runward-token": "token"},
    ),
    ("ray.md", "python"): Stage(finished=1),
    ("ray.md", "sh"): Stage(finished=1),
    ("scripts.md", "sh"): Stage(finished=2, site={"4 --gpus-per-proc": "2 --gpus-per-proc"}),
    ("ssh.md", "sh"): Stage(after="ls model/weights"),
    ("state.md", "python"): Stage(
        after="assert (state.epoch, state.step) == (30, 80)", finished=1, in_a_worker=True
    ),
    ("time.md", "sh"): Stage(finished=1),
    ("training.md", "python"): Stage(
        after="assert result.best_checkpoints[-1][1] == {'epoch': 2, 'score': 2}", finished=1
    ),
    ("trackers.md", "sh"): Stage(
        before="python resnet.py --tensorboard", site={"~/runward_results": "runs"}
    ),
    ("tutorial.md", "sh"): Stage(
        after="""
            ls far/model.pt
            runward status safe --json | jq -e '.attempts[1].checkpoint'
            """
    ),
    ("reference/dashboard.md", "sh"): Stage(before="export RUNWARD_DASHBOARD_TOKEN=secret"),
    ("reference/lifecycle.md", "python"): Stage(
        after="""
            import os, signal, tempfile

            def save(_):
                return train.Checkpoint(tempfile.mkdtemp(dir="."))

            def train_step():
                while not (train.get_checkpoint() or train.get_preemption_info()):
                    os.kill(os.getpid(), signal.SIGUSR1)

            assert train.DataParallelTrainer(lambda: train_from(0, 2)).fit().checkpoint
            """,
        finished=1,
    ),
    ("reference/schedulers.md", "python"): Stage(after="assert answer == '42'"),
}
