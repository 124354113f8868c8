"""Batch jobs: a scheduler plugin's commands, run here or over SSH."""
