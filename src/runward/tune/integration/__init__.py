"""Callbacks that pass a nested run's results on to the trial that started it."""
