"""Callbacks that report for a trial: from a nested run, or from Lightning."""
