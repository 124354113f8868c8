"""Checkpoints, in the run's folder or at a URL."""
