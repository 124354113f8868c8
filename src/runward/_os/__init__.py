"""Processes, signals, hardware and the event loop. Nothing here knows of runs."""
