"""Cuts the power at every file operation of a run, or fails that operation, and recovers."""
