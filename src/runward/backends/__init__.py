"""Where a run's attempts execute: `Local` for training and sweeps, `Cluster` for batch jobs."""

from runward.backends._cluster import Cluster
from runward.backends._local import Local

__all__ = ["Cluster", "Local"]
