"""The backend for batch jobs: a scheduler plugin's commands, run here or over SSH."""
