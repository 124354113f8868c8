"""A run's folder: its journal, lease, checkpoints, metrics and requests.

See docs/reference/storage.md.
"""
