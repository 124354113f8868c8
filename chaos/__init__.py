"""Trains a deterministic model while its processes are killed, and checks that nothing is lost."""
