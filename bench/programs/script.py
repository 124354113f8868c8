"""A workload as a plain script, for torchrun and `runward run`."""

import probe
import workloads

config = probe.config()
getattr(workloads, config["workload"])(config)
