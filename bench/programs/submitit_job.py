"""A trivial job through submitit."""

import submitit

executor = submitit.AutoExecutor(folder="logs", cluster="slurm")
executor.update_parameters(timeout_min=5)
executor.submit(int).result()
