"""runward looks after long computations. Start from `runward.train` or `runward.tune`."""

__version__ = "0.1.0"
