"""Writes to MLflow and to W&B. Each client is imported only when a run of its tracker is opened."""
