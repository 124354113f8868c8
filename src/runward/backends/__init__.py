"""Where a run's attempts execute: on this machine, on a batch scheduler's nodes, or on Ray."""

from runward.backends._cluster import Cluster
from runward.backends._local import Local
from runward.backends._ray import Ray

__all__ = ["Cluster", "Local", "Ray"]
