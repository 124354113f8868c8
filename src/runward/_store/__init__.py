"""A run's folder: its journal, lease, checkpoints, metrics and requests. See docs/storage.md."""
